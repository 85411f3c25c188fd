"""The sizes that a graph in the file accepts for its inputs."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from .batches import Batch


@dataclasses.dataclass(frozen=True)
class Range:
    """The sizes of one dimension of an input."""

    low: int
    high: int | None
    symbol: str | None = None
    """Dimensions with the same symbol must be equal."""

    def __contains__(self, size: int) -> bool:
        return self.low <= size and (self.high is None or size <= self.high)

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}..{'' if self.high is None else self.high}"


def input_ranges(program: dict[str, Any], names: Sequence[str]) -> dict[str, list[Range]]:
    """The range of each dimension of each input."""

    def read(size: dict[str, Any]) -> Range:
        if "as_int" in size:
            return Range(size["as_int"], size["as_int"])
        expression = size["as_expr"]["expr_str"]
        if constant := re.fullmatch(r"Integer\((\d+)\)", expression):
            return Range(int(constant[1]), int(constant[1]))
        symbol = re.fullmatch(r"Symbol\('(\w+)'[^()]*\)", expression)
        if not symbol:  # it follows from another size, and the operators enforce that
            return Range(0, None)
        bounds = program["range_constraints"].get(symbol[1], {})
        return Range(bounds.get("min_val") or 0, bounds.get("max_val"), symbol[1])

    module = program["graph_module"]
    inputs = [spec["user_input"]["arg"] for spec in module["signature"]["input_specs"] if "user_input" in spec]
    values = module["graph"]["tensor_values"]
    return {
        name: [read(size) for size in values[argument["as_tensor"]["name"]]["sizes"]]
        for name, argument in zip(names, inputs, strict=True)
    }


def admit_small_sizes(program: dict[str, Any], batches: Sequence[Batch]) -> dict[str, Any]:
    """Gives a copy whose ranges reach down to the batches' sizes, for the check to try.

    torch.export assumes that no size is 0 or 1, not even that of a slice, although few results depend on it.
    """
    constraints = dict(program["range_constraints"])
    for name, ranges in input_ranges(program, list(batches[0])).items():
        for dim, sizes in enumerate(ranges):
            least = min(batch[name].size(dim) for batch in batches)
            if sizes.symbol and least < sizes.low:
                constraints[sizes.symbol] = constraints[sizes.symbol] | {"min_val": least}
    return program | {"range_constraints": constraints}


def outside_ranges(program: dict[str, Any], batch: Batch) -> str | None:
    """Says why the loader would refuse a batch, if it would."""
    seen: dict[str, tuple[str, int]] = {}
    for name, ranges in input_ranges(program, list(batch)).items():
        for dim, (size, sizes) in enumerate(zip(batch[name].shape, ranges, strict=True)):
            if size not in sizes:
                return f"{name}.size({dim}) must be {sizes}"
            if sizes.symbol:
                other, expected = seen.setdefault(sizes.symbol, (f"{name}.size({dim})", size))
                if size != expected:
                    return f"{name}.size({dim}) must equal {other}"
    return None
