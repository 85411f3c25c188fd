"""Traces layer drop and stochastic depth as models write them: an `if` on a random number, which skips layers.

A trace can follow only one way of an `if`. So the model first runs in plain PyTorch with each such `if` forced either
way, which shows what the `if` skips. The trace then runs every layer, inside a branch whose other way hands on the
layer's inputs. The export's check compares both ways with the model.
"""

import contextlib
import dataclasses
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils.weak import WeakIdKeyDictionary

from . import branches
from .draws import uniforms_as_tensors
from .errors import ExportError, format_line, is_model_code, refusal
from .operators import are_sizes_alike

Site = tuple[str, int, int]
"""The file, the line and the instruction of an `if`."""

_UNIFORM = (torch.rand, Tensor.uniform_)
_OTHER_DRAWS = (torch.randint, torch.randn, Tensor.random_, Tensor.bernoulli_)
_IS_BELOW = {"lt": True, "le": True, "gt": False, "ge": False}
BRANCH_ADVICE = "Write the choice as etude_export.branch(condition, if_true, if_false), in the model or in a stand-in."


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def _is_among(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return any(tensor is other for other in others)


class _Conditions(TorchFunctionMode):
    """Follows the tensors that are made only from random numbers, and has `decide` answer each `if` on one."""

    def __init__(self, decide: Callable[[Site, Tensor], bool]) -> None:
        super().__init__()
        self._decide = decide
        self._is_uniform = WeakIdKeyDictionary()  # its keys are all such tensors
        self._answers = WeakIdKeyDictionary()
        self.has_answered = False

    def _answer(self, condition: Tensor) -> bool:
        if condition not in self._answers:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            frame = next(frame for frame in frames if is_model_code(frame.f_code.co_filename))
            self._answers[condition] = self._decide(
                (frame.f_code.co_filename, frame.f_lineno, frame.f_lasti), condition
            )
        self.has_answered = True
        return bool(self._answers[condition])

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():  # torch.cond compiles its branches, with this mode and with the modules' hooks
            return func(*args, **kwargs or {})
        name = getattr(func, "__name__", "").strip("_")
        is_drawn = bool(args) and isinstance(args[0], Tensor) and args[0] in self._is_uniform
        if is_drawn and name == "bool" and func is not Tensor.bool:
            return self._answer(args[0])
        is_uniform = is_drawn and self._is_uniform[args[0]]
        # A trace cannot follow a Python number, and a tensor compares as that number does.
        result = args[0].reshape(()).double() if is_uniform and name == "item" else func(*args, **kwargs or {})
        if not isinstance(result, Tensor):
            return result
        if func in _UNIFORM or func in _OTHER_DRAWS:
            self._is_uniform[result] = func is torch.rand or (func is Tensor.uniform_ and len(args) == 1 and not kwargs)
        elif is_drawn and all(each in self._is_uniform for each in _tensors_in(args)):
            self._is_uniform[result] = is_uniform and name in ("item", "getitem", "to")
            bound = args[1] if is_uniform and name in _IS_BELOW and len(args) == 2 else None
            if isinstance(bound, int | float) and not 0 < bound < 1:  # a rate of 0 is no choice
                self._answers[result] = _IS_BELOW[name] == (bound >= 1)
        return result


@dataclasses.dataclass
class _Call:
    """A call of a module that is under way."""

    path: str | None
    """None for the step itself."""
    inputs: list[Tensor]
    sites: list[Site] = dataclasses.field(default_factory=list)
    """The `if`s that it has passed."""
    marks: list[Tensor] = dataclasses.field(default_factory=list)
    """The branches that end with it."""
    skipping: tuple[Tensor, frozenset[str]] | None = None
    """A condition, and the submodules that it is about."""


class _Follower:
    """Follows the model's calls and its random conditions."""

    def __init__(self) -> None:
        self._calls = [_Call(None, [])]
        self.conditions = _Conditions(self._decide)

    def _decide(self, site: Site, condition: Tensor) -> bool:
        raise NotImplementedError

    def _begin(self, caller: _Call, call: _Call) -> None:
        raise NotImplementedError

    def _end(self, call: _Call, result: Any) -> Any:
        raise NotImplementedError

    def _before(self, path: str, _: Any, args: Any, kwargs: Any) -> None:
        if not is_dynamo_compiling():
            self._calls.append(_Call(path, _tensors_in((args, kwargs))))
            self._begin(*self._calls[-2:])

    def _after(self, _: Any, __: Any, result: Any) -> Any:
        return result if is_dynamo_compiling() else self._end(self._calls.pop(), result)

    @contextlib.contextmanager
    def following(self, model: torch.nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for path, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    before = functools.partial(self._before, path)
                    stack.enter_context(module.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._after))
            with self.conditions:
                yield


class _Probe(_Follower):
    """A run in plain PyTorch with given answers. Any other condition holds."""

    def __init__(self, answers: Mapping[Site, bool]) -> None:
        super().__init__()
        self._answers = answers
        self.owners: dict[Site, set[str | None]] = {}
        """The modules in whose own code each `if` has run."""
        self.calls: set[tuple[str | None, str | None]] = set()
        """Each module that was called, after its caller."""
        self.handed_on: set[tuple[Site, str | None]] = set()
        """The modules that have returned only their inputs, after a single `if`."""

    def _decide(self, site: Site, condition: Tensor) -> bool:
        self._calls[-1].sites.append(site)
        self.owners.setdefault(site, set()).add(self._calls[-1].path)
        return self._answers.get(site, True)

    def _begin(self, caller: _Call, call: _Call) -> None:
        self.calls.add((caller.path, call.path))

    def _end(self, call: _Call, result: Any) -> None:
        if len(call.sites) == 1 and all(_is_among(each, call.inputs) for each in _tensors_in(result)):
            self.handed_on.add((call.sites[0], call.path))


@dataclasses.dataclass(frozen=True)
class _Skip:
    """What one `if` does in one module."""

    runs_if: bool
    """The answer with which nothing is skipped."""
    layers: frozenset[str]
    """The submodules that the other answer skips. Without any, that answer skips the rest of the module itself."""


def _merged(mark: Tensor, inputs: Sequence[Tensor], result: Any) -> Any:
    """Ends a layer's branch. Without the layer, each of its new tensors is the next input of that kind."""
    leaves, structure = _pytree.tree_flatten(result)
    spare = [each for each in inputs if not _is_among(each, leaves)]
    pairs: dict[int, Tensor] = {}
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and not _is_among(leaf, inputs):
            similar = [each for each in spare if each.dim() == leaf.dim() and each.dtype == leaf.dtype]
            if pairs:  # only the main input may change its size, as under a stride
                similar = [each for each in similar if all(map(are_sizes_alike, each.shape, leaf.shape))]
            if similar:
                pairs[place] = similar[0]
                spare = [each for each in spare if each is not similar[0]]
    merged = branches.end(branches.turn(mark), [leaves[place] for place in pairs], list(pairs.values()))
    for place, leaf in zip(pairs, merged, strict=True):
        leaves[place] = leaf
    return _pytree.tree_unflatten(leaves, structure)


class Skips(_Follower):
    """Within `following`, a trace runs every layer, and marks those that may be skipped."""

    def __init__(self, skips: Mapping[tuple[Site, str | None], _Skip]) -> None:
        super().__init__()
        self._skips = skips
        self.marked = 0
        """How many layers have been marked."""

    def _decide(self, site: Site, condition: Tensor) -> bool:
        call = self._calls[-1]
        if (skip := self._skips.get((site, call.path))) is None:
            raise _refusal(site)
        runs = condition != 0 if skip.runs_if else condition == 0
        if skip.layers:
            call.skipping = runs, skip.layers
        else:
            call.marks.append(branches.begin(runs))
        return skip.runs_if

    def _begin(self, caller: _Call, call: _Call) -> None:
        if caller.skipping and call.path in caller.skipping[1]:
            call.marks.append(branches.begin(caller.skipping[0]))

    def _end(self, call: _Call, result: Any) -> Any:
        self.marked += len(call.marks)
        for mark in reversed(call.marks):
            result = _merged(mark, call.inputs, result)
        return result


def _refusal(site: Site) -> ExportError:
    problem = "The model branches on a random number, and does more there than to skip layers."
    return refusal(problem, format_line(*site[:2]), BRANCH_ADVICE)


_Prober = Callable[[frozenset[Site]], _Probe]


def _prober(model: torch.nn.Module, run: Callable[[], Any]) -> _Prober:
    """Gives a function that runs the model with the conditions of some `if`s false, and all others true."""

    @functools.cache
    def probe(false_at: frozenset[Site]) -> _Probe:
        found = _Probe(dict.fromkeys(false_at, False))
        with torch.no_grad(), uniforms_as_tensors(), branches.both_ways(), found.following(model):
            run()
        return found

    return probe


def _false_to_skip_nothing(probe: _Prober) -> frozenset[Site]:
    false_at: frozenset[Site] = frozenset()
    settled: list[Site] = []
    while site := next((each for each in probe(false_at).owners if each not in settled), None):
        settled.append(site)
        ways = (false_at, false_at | {site})
        false_at = max(ways, key=lambda way: (len(probe(way).calls), -len(probe(way).handed_on)))
    return false_at


def skipping_nothing(
    model: torch.nn.Module, run: Callable[[], Any]
) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Gives a scope in which the model runs every layer. `run` runs the model in plain PyTorch."""
    probe = _prober(model, run)
    false_at = _false_to_skip_nothing(probe)
    if not probe(false_at).owners:
        return contextlib.nullcontext
    return lambda: _Probe(dict.fromkeys(false_at, False)).following(model)


def find_skips(model: torch.nn.Module, run: Callable[[], Any]) -> Skips | None:
    """None if the model has no `if` on a random number. `run` runs the model in plain PyTorch."""
    probe = _prober(model, run)
    false_at = _false_to_skip_nothing(probe)
    whole, skips = probe(false_at), {}
    for site, owners in whole.owners.items():
        reduced = probe(false_at ^ {site})
        for owner in owners:
            layers = frozenset(path for caller, path in whole.calls - reduced.calls if caller == owner and path)
            skips_rest = (site, owner) in reduced.handed_on
            if not (layers or skips_rest) or reduced.calls - whole.calls:
                raise _refusal(site)
            skips[site, owner] = _Skip(site not in false_at, frozenset() if skips_rest else layers)
    return Skips(skips) if whole.conditions.has_answered else None
