"""How far two right computations of a graph may differ."""

from typing import Any

import torch
from torch._export.serde import serialize as serde
from torch.utils._python_dispatch import TorchDispatchMode

from .graph_nodes import all_graphs

_ROUNDINGS = 4  # another order of the same operations ends within a few units of the last place
_RAMP = 0.1  # far wider than a value's rounding, and narrower than most values, if the largest is 1 or more


def rounding_of(program: dict[str, Any]) -> float:
    """As a share of a tensor's norm, by the graph's coarsest dtype. An fp32 loss of 16-bit layers is as coarse."""
    graphs = all_graphs(program["graph_module"]["graph"])
    codes = {value["dtype"] for graph in graphs for value in graph["tensor_values"].values()}
    dtypes = (serde._SERIALIZE_TO_TORCH_DTYPE[code] for code in codes)
    return _ROUNDINGS * max((torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point), default=0.0)


class RampedRelus(TorchDispatchMode):
    """Within it, a ReLU's derivative rises from 0 to 1 over a short ramp, so that rounding cannot make it jump."""

    # These two let torch.cond's backward pass run within the mode.
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.threshold_backward.default and args[1].numel():
            gradient, value, threshold = args
            # A ramp that is wider than the values would shrink all earlier gradients, and so hide a wrong gradient.
            width = _RAMP * (value - threshold).max().clamp(torch.finfo(value.dtype).tiny, 1)
            return gradient * ((value - threshold) / width).clamp(0, 1)
        return func(*args, **kwargs or {})
