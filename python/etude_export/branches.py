"""A random choice between two computations. A trace holds both in turn, between marks."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree

from .errors import ExportError
from .operators import own

Result = TypeVar("Result")
_runs_both = contextvars.ContextVar("runs_both", default=False)


@contextlib.contextmanager
def both_ways() -> Iterator[None]:
    """Within it, `branch` runs both functions as a trace does, and gives the first one's result."""
    token = _runs_both.set(True)
    try:
        yield
    finally:
        _runs_both.reset(token)


def begin(condition: Tensor) -> Tensor:
    """What is traced next runs only if the condition holds. Gives a mark for `turn`."""
    mark: Tensor = own.begin_branch(condition)
    return mark


def turn(mark: Tensor) -> Tensor:
    """What is traced next runs only if the condition does not hold. Gives a mark for `end`."""
    turned: Tensor = own.else_branch(mark)
    return turned


def end(mark: Tensor, if_true: Sequence[Tensor], if_false: Sequence[Tensor]) -> list[Tensor]:
    """Gives the tensors of the way that has run."""
    return list(own.end_branch(mark, list(if_true), list(if_false)))


def _can_merge(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.dim() == second.dim() and first.dtype == second.dtype
    if isinstance(first, torch.SymInt) and isinstance(second, torch.SymInt):
        return statically_known_true(first == second)
    return first is second or (isinstance(first, int | float | str) and type(first) is type(second) and first == second)


def branch(condition: Tensor, if_true: Callable[[], Result], if_false: Callable[[], Result]) -> Result:
    """Calls one of two functions at random, and gives its result. The other function's weights get no gradient.

    Args:
        condition: A tensor with one element that is made only from random numbers, constants and sizes, such as
            `torch.rand(()) < 0.1`. The file computes it on the host, so a GPU is not waited for.
        if_true: Takes no arguments, and gives tensors, which may be in tuples, lists and dicts.
        if_false: Gives the same structure. Neither function may keep a tensor elsewhere, such as in a cache.
    """
    if not is_fake(condition):
        if _runs_both.get():
            return (if_true(), if_false())[0]
        return if_true() if condition.reshape(()).tolist() else if_false()
    mark = begin(condition)
    first, structure = _pytree.tree_flatten(if_true())
    mark = turn(mark)
    second, other_structure = _pytree.tree_flatten(if_false())
    if structure != other_structure or not all(map(_can_merge, first, second)):
        raise ExportError(
            "The two functions of a branch give different kinds of result. Have both give tensors of the same dtypes "
            "and numbers of dimensions, in the same tuples, lists or dicts."
        )
    places = [place for place, leaf in enumerate(first) if isinstance(leaf, Tensor) and leaf is not second[place]]
    merged = end(mark, [first[place] for place in places], [second[place] for place in places])
    for place, leaf in zip(places, merged, strict=True):
        first[place] = leaf
    result: Result = _pytree.tree_unflatten(first, structure)
    return result
