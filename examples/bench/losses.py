"""The peers of etude-bench's losses, as people write them. They need no FunASR."""

import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import memory
import torch
from torch import Tensor
from torch.nn import functional


def loss_of(inputs: dict[str, Tensor]) -> Tensor:
    hidden, targets = inputs["states"], inputs["targets"]
    frames, tokens = [hidden.size(1)] * len(hidden), [targets.size(1)] * len(hidden)
    if "predicted" in inputs:
        from torchaudio.functional import rnnt_loss

        logits = functional.linear(
            (hidden[:, :, None] + inputs["predicted"][:, None]).tanh(), inputs["weight"], inputs["bias"]
        )
        lengths = torch.tensor([frames, tokens], dtype=torch.int32, device=hidden.device)
        loss: Tensor = rnnt_loss(logits, targets.int(), *lengths, blank=0, reduction="sum")
        return loss
    if "weight" in inputs:
        hidden = functional.linear(hidden, inputs["weight"], inputs["bias"])
    return functional.ctc_loss(hidden.log_softmax(2).transpose(0, 1), targets, frames, tokens, reduction="sum")


def call(inputs: dict[str, Tensor]) -> float:
    loss = loss_of(inputs)
    torch.autograd.grad(loss, [tensor for tensor in inputs.values() if tensor.requires_grad], allow_unused=True)
    return float(loss.detach())


def one_round(inputs: dict[str, Tensor], calls: int) -> dict[str, float]:
    figures = {"loss": call(inputs)}
    time.sleep(0.3)  # the last contender's threads spin for a while
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        call(inputs)
        times.append(1000 * (time.perf_counter() - start))
    figures["ms"] = statistics.median(times)
    if inputs["states"].is_cpu:
        memory.reset_peak()
        before = memory.resident_mb("VmRSS")
        call(inputs)
        figures["peak_mb"] = memory.resident_mb("VmHWM") - before
    return figures


def rounds(path: Path) -> Iterator[dict[str, float]]:
    job = json.loads(path.read_text())
    torch.set_num_threads(job["threads"])
    saved = torch.load(path.with_name("inputs.pt"), weights_only=True, map_location=job["device"])["state_dict"]
    inputs = {name: tensor.requires_grad_(tensor.is_floating_point()) for name, tensor in saved.items()}
    while True:
        yield one_round(inputs, job["calls"])
