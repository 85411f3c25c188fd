"""The time that a model's arithmetic would take at this machine's best rate for a matrix product."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from .batches import Batch

# Rows, inputs and outputs. Which of these is fastest depends on the processor's caches and on the threads.
_PRODUCTS = [(1024, 512, 2048), (2048, 512, 512), (2048, 1024, 1024)]


def _convolution_backward_flops(
    gradient: torch.Size, _input: torch.Size, weight: torch.Size, *rest: Any, **_: Any
) -> int:
    """Each gradient costs what forward does. PyTorch's formula counts the weight's as if there were no groups."""
    wanted = rest[-1][:2]
    return 2 * math.prod(gradient) * math.prod(weight[1:]) * sum(wanted)


def count_flops(model: torch.nn.Module, batch: Batch) -> int:
    """Of the products and convolutions in forward and backward."""
    formulas = {torch.ops.aten.convolution_backward: _convolution_backward_flops}
    # The counter does not know the CPU's flash attention, but it sees the products of the plain form.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        model.train()(**batch)[0].backward()
    return counter.get_total_flops()


def _least_seconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def _best_rate(dtype: torch.dtype) -> float:
    """In FLOP/s. LibTorch's own choice of a library is the best on some processors, and oneDNN on others."""
    rates = []
    for rows, inputs, outputs in _PRODUCTS:
        x, weight = torch.randn(rows, inputs).to(dtype), torch.randn(outputs, inputs).to(dtype)
        calls = [functools.partial(torch.nn.functional.linear, x, weight)]
        if torch.backends.mkldnn.is_available() and (
            dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
        ):
            calls.append(functools.partial(torch.ops.mkldnn._linear_pointwise, x, weight, None, "none", [], ""))
        rates += [2 * rows * inputs * outputs / _least_seconds(call) for call in calls]
    return max(rates)


def rounds(job: dict[str, Any]) -> Iterator[dict[str, float]]:
    """Measures the rate again in each round, so that it meets the same changes of speed as the contenders."""
    flops = int(Path(job["folder"], "flops.txt").read_text())
    for heat in job["heats"]:
        torch.set_num_threads(heat["threads"])
        for _ in heat["rounds"]:
            rate = _best_rate(torch.bfloat16 if heat["bf16"] else torch.float32)
            yield {"ms": 1000 * flops / rate, "gflop": flops / 1e9}
