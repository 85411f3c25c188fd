"""What a trace assumes about the free sizes, and which line of the model made each assumption."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch.utils._sympy.functions import Mod, PythonMod

from .batches import Batch
from .errors import ExportError, is_model_code, line_of_frame, refusal

_OTHERWISE = (
    "What is cached by size must be computed on each call. If the code is not yours to change, give a stand-in for "
    "that function."
)
_CONSTANT_ADVICE = (
    "Write x.size(0) for len(x), use tensor operations for a loop over rows or frames, and do not pass a size or a "
    f"tensor to int(), float(), range() or tolist(). A loop that has to stay, as a decoder's over its steps, exports "
    f"if that size is padded to one length in all batches. {_OTHERWISE}"
)
ONE_FORMULA = (
    "Compute both cases with one formula: F.pad(x, (0, -n % 4)) needs no `if`, and torch.sym_min and torch.sym_max "
    f"compare sizes. {_OTHERWISE}"
)
_BRANCH_ADVICE = f"{ONE_FORMULA} If training never needs the other case, leave that batch out."


@dataclasses.dataclass(frozen=True)
class Assertion:
    """What the model's code has read from the sizes, and the graph asserts."""

    condition: sympy.Basic
    line: str | None


class _RecordingList(list[Any]):
    """The list of guards of a ShapeEnv, which also notes where each was added."""

    def __init__(self, guards: list[Any], notes: list[tuple[sympy.Basic, str | None]]) -> None:
        super().__init__(guards)
        self._notes = notes

    def append(self, guard: Any) -> None:
        self._notes.append((guard.expr, line_of_frame(sys._getframe())))
        super().append(guard)


class Guards:
    """The conditions under which a trace holds."""

    def __init__(self) -> None:
        self.symbols: dict[sympy.Symbol, tuple[str, int]] = {}
        """The input and the dimension of each free size."""
        self.traced_sizes: dict[sympy.Symbol, int] = {}
        self.assertions: list[Assertion] = []
        self._notes: list[tuple[sympy.Basic, str | None]] = []

    @contextlib.contextmanager
    def recording(self, traced: Batch) -> Iterator[None]:
        """Notes the guards that arise within it, from the traced inputs' sizes."""
        for name, value in traced.items():
            for dim, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt):
                    self.symbols.setdefault(size.node.expr, (name, dim))
                    self.traced_sizes[size.node.expr] = size.node.hint
        shapes = next(iter(traced.values())).fake_mode.shape_env
        shapes.guards = _RecordingList(shapes.guards, self._notes)
        conversions = [(torch.SymBool, "__bool__"), (torch.SymInt, "__bool__"), (torch.SymFloat, "__float__")]
        conversions += [(torch.SymInt, "__int__"), (torch.SymInt, "__index__")]
        try:
            with contextlib.ExitStack() as stack:
                for kind, method in conversions:
                    stack.enter_context(mock.patch.object(kind, method, self._asserting(getattr(kind, method))))
                yield
        finally:
            shapes.guards = list(shapes.guards)

    def _asserting(self, convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Makes the graph assert what the model's code read from a size.

        torch.export keeps such a condition only as Python source, which C++ does not run. Without the assertion, a
        batch that takes the other side of `if x.size(1) % 2` would get a wrong result and no error.
        """

        def converted(size: Any) -> Any:
            caller = sys._getframe(1)
            if not is_model_code(caller.f_code.co_filename):
                return convert(size)
            # The condition is formed first. Once PyTorch has assumed it, it would simplify to True.
            hint, known = size.node.hint, len(self._notes)
            if hint is None:
                return convert(size)
            if isinstance(size, torch.SymBool):
                holds = size if hint else torch.sym_not(size)
            else:
                holds = size != 0 if hint and convert.__name__ == "__bool__" else size == hint
            condition = holds.node.expr if isinstance(holds, torch.SymBool) else sympy.true
            value = convert(size)
            if len(self._notes) > known:
                self.assertions.append(Assertion(condition, line := line_of_frame(caller)))
                message = f"The model was exported for other sizes than this batch has. See {line}"
                torch.ops.aten._assert_scalar.default(holds, message)
            return value

        return converted

    def in_words(self, expression: sympy.Basic) -> str:
        """With the inputs' names for the symbols."""
        names = {symbol: sympy.Symbol(f"{name}.size({dim})") for symbol, (name, dim) in self.symbols.items()}
        with sympy.evaluate(False):
            return str(expression.xreplace(names))

    def explain(self, problem: str, batch: Batch) -> ExportError | None:
        """Blames a problem on an assumption that a batch breaks, if there is one."""
        sizes = {symbol: batch[name].size(dim) for symbol, (name, dim) in self.symbols.items()}
        broken = [(guard, line) for guard, line in self._notes if guard.xreplace(sizes) is sympy.false]
        if not broken:
            return None
        # PyTorch adds many guards of the form `size != 1` that no result depends on, so those come last.
        guard, line = min(broken, key=lambda note: isinstance(note[0], sympy.Ne))
        if isinstance(guard, sympy.Eq) and any(side.is_number for side in guard.args) and not guard.has(Mod, PythonMod):
            text = " == ".join(map(self.in_words, guard.args))
            return refusal(f"{problem} A size became a constant: {text}.", line, _CONSTANT_ADVICE)
        return refusal(f"{problem} The trace holds only where {self.in_words(guard)}.", line, _BRANCH_ADVICE)
