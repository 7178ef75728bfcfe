"""Immutable values that JAX can pass through its transformations."""

from typing import Any, ClassVar, Self

import jax


class Pytree:
    """Subclasses name their children in ``_fields``.

    JAX rebuilds pytrees around placeholders, so rebuilding bypasses ``__init__`` and its checks.
    """

    _fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        keys = [jax.tree_util.GetAttrKey(name) for name in cls._fields]
        jax.tree_util.register_pytree_with_keys(
            cls,
            lambda self: ([(key, getattr(self, key.name)) for key in keys], None),
            lambda _, children: cls._from_fields(*children),
        )

    @classmethod
    def _from_fields(cls, *children: Any) -> Self:
        self = object.__new__(cls)
        self._set_fields(*children)
        return self

    def _set_fields(self, *children: Any) -> None:
        vars(self).update(zip(self._fields, children, strict=True))

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable: make a new one instead of setting {name}.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self._fields)})"
