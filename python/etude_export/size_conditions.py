"""What a graph's assertions mean for its ranges: a bound narrows a range, and any other condition leaves gaps in it."""

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import sympy

from .guards import Assertion, Guards
from .ranges import Range, input_ranges

_LONGEST = 1 << 26


@dataclasses.dataclass(frozen=True)
class Gap:
    """Sizes inside the ranges that a graph refuses."""

    condition: str
    line: str | None
    example: str
    """A size that is refused, with the other sizes as they were traced."""
    is_of_one_size: bool

    def __str__(self) -> str:
        at = f" See {self.line}" if self.line else ""
        return f"Within those sizes, the file takes only batches where {self.condition}, and not {self.example}.{at}"


def _samples(sizes: Range, traced: int, condition: sympy.Basic) -> list[int]:
    """The ends, a run of neighbours, each magnitude, and the sizes around each number of the condition."""
    high = _LONGEST if sizes.high is None else sizes.high
    tried = {high, *range(sizes.low, sizes.low + 8), *range(traced, traced + 16), *(1 << power for power in range(26))}
    for number in {abs(int(each)) for each in condition.atoms(sympy.Integer)} - {0}:
        tried |= {centre + offset for centre in (number, (traced // number + 1) * number) for offset in (-1, 0, 1)}
    return sorted(size for size in tried if sizes.low <= size <= high)


def _bounds(holds: Callable[[int], bool], samples: list[int], taken: list[int]) -> dict[str, int] | None:
    """The ends of the sizes that are taken, where those are new. None if the sizes are not one run."""
    first, last = samples.index(taken[0]), samples.index(taken[-1])
    if last - first + 1 != len(taken):
        return None
    bounds = {}
    if first > 0:
        bounds["min_val"] = bisect.bisect_left(range(taken[0]), True, lo=samples[first - 1], key=holds)
    if last + 1 < len(samples):
        bounds["max_val"] = (
            bisect.bisect_left(range(samples[last + 1]), True, taken[-1], key=lambda n: not holds(n)) - 1
        )
    return bounds


def _apply(assertion: Assertion, guards: Guards, program: dict[str, Any], names: Sequence[str]) -> Gap | None:
    """Narrows the program's range if the assertion is a bound."""
    ranges, condition = input_ranges(program, names), assertion.condition
    # Sizes that the trace has found equal share one range.
    groups: dict[Range, list[sympy.Symbol]] = {}
    for symbol, (name, dim) in guards.symbols.items():
        if symbol in condition.free_symbols and name in ranges and ranges[name][dim].symbol:
            groups.setdefault(ranges[name][dim], []).append(symbol)
    for sizes, symbols in groups.items():

        def holds(size: int, varied: Sequence[sympy.Symbol] = symbols) -> bool:
            try:
                return condition.xreplace(guards.traced_sizes | dict.fromkeys(varied, size)) is not sympy.false
            except (ZeroDivisionError, AssertionError):  # the model's own arithmetic fails on this size
                return False

        traced = guards.traced_sizes[symbols[0]]
        samples = _samples(sizes, traced, condition)
        taken = [size for size in samples if size == traced or holds(size)]
        if taken == samples:
            continue
        if len(groups) == 1 and taken and (bounds := _bounds(holds, samples, taken)) is not None:
            program["range_constraints"][sizes.symbol] = program["range_constraints"][sizes.symbol] | bounds
            return None
        refused = min(set(samples) - set(taken), key=lambda size: abs(size - traced))
        example = f"{guards.in_words(symbols[0])} = {refused}"
        return Gap(guards.in_words(condition), assertion.line, example, is_of_one_size=len(groups) == 1)
    return None


def with_conditions(program: dict[str, Any], guards: Guards, names: Sequence[str]) -> tuple[dict[str, Any], list[Gap]]:
    """Gives a copy whose ranges end where the assertions do, and the gaps that remain. `names` are the inputs'."""
    narrowed = program | {"range_constraints": dict(program["range_constraints"])}
    gaps = [_apply(assertion, guards, narrowed, names) for assertion in guards.assertions]
    return narrowed, [gap for gap in gaps if gap]
