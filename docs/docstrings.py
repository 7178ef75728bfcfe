"""Prepares docstrings for the API reference."""

import re

import griffe

DOCTEST = re.compile(r"^>>> .*(\n.+)*", re.MULTILINE)
SEVERAL_ARGUMENTS = re.compile(r"^    (\w+(?:, \w+)+)(: .*)", re.MULTILINE)


class Prepare(griffe.Extension):
    """Markdown takes a bare doctest for a quotation, and griffe wants a line for each argument."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            text = DOCTEST.sub("```pycon\n\\g<0>\n```", obj.docstring.value)
            obj.docstring.value = SEVERAL_ARGUMENTS.sub(
                lambda line: "\n".join(f"    {name}{line[2]}" for name in line[1].split(", ")), text
            )
