"""torch.compile by regions, as PyTorch recommends: blocks of one class share a compilation."""

import os
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config
import torch._inductor.kernel.conv
from torch._inductor import lowering

# Each model's regions, and whether the shapes that they get vary. A list of blocks stands for each of its blocks.
_REGIONS = {
    "conformer": {"encoder.embed": True, "encoder.encoders": True, "decoder.decoders": True},
    "paraformer": {"encoder.encoders0": True, "encoder.encoders": True, "decoder.decoders": True},
    "whisper": {"whisper.model.encoder.layers": False, "whisper.model.decoder.layers": True},
    "plain-conformer": {"subsampling": True, "blocks": True},
}


def _let_convolutions_take_any_length(model: torch.nn.Module) -> None:
    """Left alone, Inductor compiles a region with a convolution anew for each length, or fails on the subsampling.

    Its choice of layouts fixes the length, so the model is put in channels-last by hand, as Inductor would have chosen.
    Its lowering of the backward fixes the length too, and on the CPU then only calls ATen, which is now done directly.
    """
    torch._inductor.config.layout_optimization = False
    model.to(memory_format=torch.channels_last)
    backward = torch.ops.aten.convolution_backward.default
    lowering.lowerings[backward] = lowering.fallback_handler(backward)

    def fix_other_sizes(_model: Any, _arguments: Any, batch: dict[str, torch.Tensor]) -> None:
        torch._dynamo.mark_static(batch["speech"], [0, 2])

    model.register_forward_pre_hook(fix_other_sizes, with_kwargs=True)


def compile_regions(model: Any, folder: Path) -> None:
    _let_convolutions_take_any_length(model)
    # The kernels are laid out for all the cores, and ask for the number of threads when they run.
    torch._inductor.config.cpp.threads = os.cpu_count() or 1
    torch._inductor.config.cpp.dynamic_threads = True
    # Each precision and number of threads is traced anew, and past the limit a block would silently run eagerly.
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    torch._dynamo.config.specialize_float = True  # only sizes vary, and dropout's rates do not
    for name, dynamic in _REGIONS[folder.name].items():
        region = model.get_submodule(name)
        for block in region if isinstance(region, torch.nn.ModuleList | torch.nn.Sequential) else [region]:
            block.compile(dynamic=dynamic)


def compilations() -> int:
    """How many graphs have been compiled, or taken from the cache, so far."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
