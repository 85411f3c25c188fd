"""Random numbers that a graph can hold, and the means to compare them with a model's own."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import operators
from .errors import is_model_code

Function = Callable[..., Any]


def randint(low: int | Tensor, high: int | Tensor) -> Tensor:
    """One of the integers from `low` to `high - 1`, as a tensor without dimensions. A GPU draws it without a wait.

    A bound is a number, a size or a tensor with one element. On the CPU, the draw is that of torch.randint. If the
    range is empty, nothing is drawn and the result is `low`.
    """
    bounds = (
        bound.reshape(()).long() if isinstance(bound, Tensor) else torch.scalar_tensor(bound, dtype=torch.long)
        for bound in (low, high)
    )
    drawn: Tensor = operators.own.randint(*bounds)
    return drawn


def random_subset(lengths: Tensor, counts: Tensor, size: int) -> Tensor:
    """A mask of [rows, size], whose row i is true at `counts[i]` of its first `lengths[i]` places.

    On the CPU, the draws are those of a loop over torch.randperm(length)[:count].
    """
    chosen: Tensor = operators.own.random_subset(lengths, counts, size)
    return chosen


def _between(low: Any, high: Any, size: Any = ()) -> Tensor:
    drawn = torch.rand(size, dtype=torch.float64)
    return drawn if (low, high) == (0, 1) else low + (high - low) * drawn


def _uniform_functions(number: Function, arrays: bool) -> dict[tuple[Any, str], Function]:
    """`number` makes the result from a tensor without dimensions. A function declines a call by NotImplemented."""

    def uniform(low: Any = 0, high: Any = 1, size: Any = None) -> Any:
        if not (numpy.isscalar(low) and numpy.isscalar(high)) or (size is not None and not arrays):
            return NotImplemented
        return number(_between(low, high)) if size is None else _between(low, high, size).numpy()

    return {
        (random, "random"): uniform,
        (random, "uniform"): lambda a, b: uniform(a, b),
        (numpy.random, "uniform"): uniform,
        (numpy.random, "random"): lambda size=None: uniform(size=size),
        (numpy.random, "rand"): lambda *size: uniform(size=size or None),
    }


def _integer(low: Any, high: Any = None, *rest: Any, **options: Any) -> Any:
    if rest or options:
        return NotImplemented
    return int(randint(0, low) if high is None else randint(low, high))


def _choice(a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Any:
    items = numpy.arange(a) if numpy.isscalar(a) else numpy.asarray(a)
    if size is None and p is None:
        return items[_integer(len(items))]
    if replace or p is not None or not numpy.isscalar(size) or size == 0:
        return NotImplemented
    return items[torch.randperm(len(items))[:size].numpy()]


_INTEGER_FUNCTIONS: dict[tuple[Any, str], Function] = {
    (random, "randint"): lambda a, b: _integer(a, b + 1),
    (random, "randrange"): _integer,
    (random, "choice"): lambda seq: seq[_integer(len(seq))],
    (numpy.random, "randint"): _integer,
    (numpy.random, "choice"): _choice,
}


@contextlib.contextmanager
def _redirected(functions: dict[tuple[Any, str], Function]) -> Iterator[set[str]]:
    """Only the model's own calls are redirected. It gives the names of the functions that the model has called."""
    called: set[str] = set()

    def redirect(original: Function, replacement: Function, name: str) -> Function:
        def draw(*args: Any, **kwargs: Any) -> Any:
            if is_model_code(sys._getframe(1).f_code.co_filename):
                result = replacement(*args, **kwargs)
                if result is not NotImplemented:
                    called.add(name)
                    return result
            return original(*args, **kwargs)

        return draw

    with contextlib.ExitStack() as stack:
        for (owner, name), replacement in functions.items():
            stack.enter_context(mock.patch.object(owner, name, redirect(getattr(owner, name), replacement, name)))
        yield called


def uniforms_as_tensors() -> contextlib.AbstractContextManager[set[str]]:
    """Within it, a single uniform number of Python's or numpy's is a tensor of PyTorch's, which can be traced."""
    return _redirected(_uniform_functions(lambda drawn: drawn, arrays=False))


def from_torch() -> contextlib.AbstractContextManager[set[str]]:
    """Within it, Python's and numpy's common functions keep their types and distributions, but use PyTorch's generator.

    So a model that calls them can be compared exactly with a graph.
    """
    return _redirected(_uniform_functions(float, arrays=True) | _INTEGER_FUNCTIONS)


class ExtremeUniforms(TorchFunctionMode):
    """Within it, a uniform number is nearly 0 with the probability `low`, and otherwise nearly 1.

    So a model and its graph both take the ways that are rare.
    """

    _EDGE = 2.0**-24
    _UNIFORM = frozenset(["rand", "rand_like", "uniform_", "rand.default", "rand_like.default", "uniform_.default"])

    def __init__(self, low: float) -> None:
        super().__init__()
        self._low = low

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") in self._UNIFORM:
            result.data.copy_(torch.where(result < self._low, self._EDGE, 1 - self._EDGE))
        return result
