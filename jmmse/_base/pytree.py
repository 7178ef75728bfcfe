"""Immutable values that JAX can pass through its transformations, and that pickle can store."""

import dataclasses
import inspect
import pickle
from typing import Any, ClassVar, Self

import jax

Labels = tuple[Any, ...]  # for each of a value's last axes, a sequence or None

_CLASSES: dict[str, type["Pytree"]] = {}


class Pytree:
    """Subclasses name their children in ``_fields``.

    JAX rebuilds pytrees around placeholders, so rebuilding bypasses ``__init__`` and its checks.

    ``_labels`` is no part of the pytree: a value that JAX rebuilds has none. So labels never change the structure
    of a scan's carry or cause a compilation, and a cached trace never hands back those of an earlier call.

    A pickle holds the fields and the class's ``_version``. To change the fields, raise that, and convert the
    older ones in `_from_stored`.
    """

    _fields: ClassVar[tuple[str, ...]] = ()
    _version: ClassVar[int] = 1
    _labels: Labels = ()

    def __init_subclass__(cls) -> None:
        keys = [jax.tree_util.GetAttrKey(name) for name in cls._fields]
        jax.tree_util.register_pytree_with_keys(
            cls,
            lambda self: ([(key, getattr(self, key.name)) for key in keys], None),
            lambda _, children: cls._from_fields(*children),
        )
        _CLASSES.setdefault(cls.__name__, cls)

    @classmethod
    def _from_fields(cls, *children: Any) -> Self:
        self = object.__new__(cls)
        self._set_fields(*children)
        return self

    def _set_fields(self, *children: Any, labels: Labels = ()) -> None:
        vars(self).update(zip(self._fields, children, strict=True), _labels=labels)

    def _with_labels(self, labels: Labels) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _labels=labels)
        return other

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable: make a new one instead of setting {name}.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self._fields)})"

    @classmethod
    def _from_stored(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        """Today's fields, from those that this version stored. A named tuple or a dataclass comes as a dict."""
        return fields

    def __getstate__(self) -> dict[str, Any]:
        fields = {name: _stored(getattr(self, name)) for name in self._fields}
        labels = tuple(None if axis is None else list(axis) for axis in self._labels)
        return {"version": self._version, "fields": fields, "labels": labels}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "version" not in state:  # version 0 is the bare attributes
            state = {"version": 0, "fields": _stored(state), "labels": ()}
        if state["version"] > self._version:
            raise pickle.UnpicklingError(f"This {type(self).__name__} was stored by a later jmmse. Upgrade to open it.")
        fields = self._from_stored(_restored(state["fields"]), state["version"])
        self._set_fields(*(fields[name] for name in self._fields), labels=state["labels"])


def _stored(value: Any) -> Any:
    """`value` with dicts in place of private classes, which a pickle must not name: they may move."""
    if isinstance(value, Pytree) and type(value).__module__.startswith("jmmse._"):
        return {"class": type(value).__name__, "state": value.__getstate__()}
    if dataclasses.is_dataclass(value):
        value = vars(value)
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    return {name: _stored(item) for name, item in value.items()} if isinstance(value, dict) else value


def _restored(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "class" not in value:
        return {name: _restored(item) for name, item in value.items()}
    restored = object.__new__(_CLASSES[value["class"]])
    restored.__setstate__(value["state"])
    return restored


def publish(cls: type, module: str) -> None:
    """Make pickles and tracebacks name `cls` by the public `module` that exports it."""
    cls.__module__ = module
    for method in filter(inspect.isfunction, vars(cls).values()):
        if method.__qualname__.startswith(f"{cls.__name__}."):
            method.__module__ = module  # doctest skips a method whose module is not its class's
