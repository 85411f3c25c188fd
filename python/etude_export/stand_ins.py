"""Puts exportable functions in the place of a model's own, and takes them out again."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch

from .errors import ExportError

StandIns = Mapping[Callable[..., Any], Callable[..., Any]]
"""From a function, or a method as its class has it, to the function that is traced instead."""


def _classes(model: torch.nn.Module, original: Callable[..., Any]) -> set[type]:
    """The classes that may hold a method: those of the model's modules, and the one that the method's name gives."""
    classes = {base for module in model.modules() for base in type(module).__mro__}
    owner: Any = sys.modules.get(getattr(original, "__module__", ""))
    for part in getattr(original, "__qualname__", "").split(".")[:-1]:
        owner = getattr(owner, part, None)
    return classes | {owner} if isinstance(owner, type) else classes


def _patches(model: torch.nn.Module, original: Callable[..., Any], stand_in: Callable[..., Any]) -> list[Any]:
    patches = [
        mock.patch.object(owner, name, staticmethod(stand_in) if isinstance(value, staticmethod) else stand_in)
        for owner in _classes(model, original)
        for name, value in vars(owner).items()
        if value is original or (isinstance(value, staticmethod) and value.__func__ is original)
    ]
    if patches:
        return patches
    # `from a import f` leaves a reference in each importer. The stand-in's own module may keep the original under
    # another name, in order to call it.
    own_globals = getattr(stand_in, "__globals__", None)
    return [
        mock.patch.object(module, name, stand_in)
        for module in list(sys.modules.values())
        if inspect.ismodule(module)
        for name, value in list(vars(module).items())
        if value is original and (vars(module) is not own_globals or name == original.__name__)
    ]


class Patcher:
    """Finds once where the originals are referred to."""

    def __init__(self, model: torch.nn.Module, stand_ins: StandIns) -> None:
        self._patches = []
        for original, stand_in in stand_ins.items():
            patches = _patches(model, original, stand_in)
            if not patches:
                raise ExportError(
                    f"The stand-in for {getattr(original, '__qualname__', original)} has nothing to replace. A key of "
                    "stand_ins must be a function of a module, or a method as its class has it: Encoder.forward, and "
                    "not model.encoder.forward."
                )
            self._patches += patches

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Within it, the stand-ins are called instead of the originals."""
        with contextlib.ExitStack() as stack:
            for patch in self._patches:
                stack.enter_context(patch)
            yield
