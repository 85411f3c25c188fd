"""The peers' memory, set up and measured as in the C++ workers."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory(job: dict[str, Any]) -> None:
    """Gives the peers the allocator's settings that etude-bench has, so that those decide no ratio."""
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_TRIM_THRESHOLD, job["trim_threshold"])
        _LIBC.mallopt(_M_MMAP_THRESHOLD, job["mmap_threshold"])


def reset_peak() -> None:
    gc.collect()
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def resident_mb(figure: str) -> float:
    """The figure "VmRSS" is the resident memory now, and "VmHWM" its peak."""
    return int(Path("/proc/self/status").read_text().split(f"{figure}:")[1].split()[0]) * 1024 / 1e6


@contextlib.contextmanager
def watching_forward(model: torch.nn.Module, figures: dict[str, float]) -> Iterator[None]:
    """Notes a forward's loss, and the bytes of the tensors that it has allocated and not freed."""
    profile = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)

    def begin(*_: Any) -> None:
        profile.__enter__()

    def end(_model: Any, _inputs: Any, outputs: Any) -> None:
        profile.__exit__(None, None, None)
        changes = [event.nbytes() for event in profile.kineto_results.events() if event.name() == "[memory]"]
        figures.update(train_loss=outputs[0].item(), kept_mb=sum(changes) / 1e6)

    with model.register_forward_pre_hook(begin), model.register_forward_hook(end):
        yield
