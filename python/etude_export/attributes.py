"""What a model keeps in plain attributes, beside its parameters and buffers."""

import collections
import contextlib
import copy
import dataclasses
import types
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

_MODULES_OWN = frozenset(vars(torch.nn.Module()))
_MUTABLE = (dict, list, set, collections.deque)
_MAX_DEPTH = 4


def _holds_state(value: Any) -> bool:
    """Whether it is a record, or an object of a class that comes with the model, such as a schedule."""
    if isinstance(value, type | types.ModuleType | types.FunctionType | types.MethodType | torch.nn.Module | Tensor):
        return False
    own_class = type(value).__module__.partition(".")[0] not in ("builtins", "logging", "threading", "unittest")
    return hasattr(value, "__dict__") and (own_class or dataclasses.is_dataclass(value))


def _walk(name: str, value: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    yield name, value
    if depth == _MAX_DEPTH or id(value) in seen:
        return
    if isinstance(value, dict):
        parts = [(f"{name}[{key!r}]", part) for key, part in value.items() if not isinstance(part, str)]
    elif isinstance(value, list | tuple | collections.deque):
        parts = [(f"{name}[{index}]", part) for index, part in enumerate(value) if not isinstance(part, str)]
    elif _holds_state(value):
        yield f"vars({name})", vars(value)
        parts = [(f"{name}.{key}", part) for key, part in vars(value).items()]
    else:
        return
    seen.add(id(value))
    for inner, part in parts:
        yield from _walk(inner, part, depth + 1, seen)


def _attributes(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    seen: set[int] = set()
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if name not in _MODULES_OWN:
                found = _walk(f"{path}.{name}" if path else name, value, 0, seen)
                yield from (each for each in found if id(each[1]) not in registered)


def snapshot(model: torch.nn.Module) -> dict[str, Any]:
    """Copies of its numbers and tensors, and the lengths of its containers, each under an expression for it."""
    values: dict[str, Any] = {}
    for name, value in _attributes(model):
        if isinstance(value, int | float | numpy.number):
            values[name] = value
        elif isinstance(value, Tensor | numpy.ndarray):
            values[name] = value.detach().clone() if isinstance(value, Tensor) else value.copy()
        elif isinstance(value, _MUTABLE):
            values[f"len({name})"] = len(value)
    return values


def _same(first: Any, second: Any) -> bool:
    if type(first) is not type(second) or getattr(first, "shape", ()) != getattr(second, "shape", ()):
        return False
    same = (first == second) | ((first != first) & (second != second))  # NaN differs from itself
    return bool(same if isinstance(same, bool) else same.all())


def changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """The names whose values differ between two snapshots."""
    return [name for name, value in after.items() if name not in before or not _same(before[name], value)]


@contextlib.contextmanager
def restored(model: torch.nn.Module) -> Iterator[None]:
    """Undoes what calls of the model do to its attributes."""
    values = [vars(module) for module in model.modules()] + [value for _, value in _attributes(model)]
    containers = [(value, copy.copy(value)) for value in values if isinstance(value, _MUTABLE)]
    arrays = [(value, value.copy()) for value in values if isinstance(value, numpy.ndarray)]
    tensors = [(value, value.detach().clone()) for value in values if isinstance(value, Tensor)]
    try:
        yield
    finally:
        for container, content in containers:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(content)
        for array, content in [*arrays, *((tensor.data, content) for tensor, content in tensors)]:
            if array.shape == content.shape and not _same(array, content):
                array[...] = content
