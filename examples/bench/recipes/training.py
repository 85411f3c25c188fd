"""The peers' rounds. job.hpp describes the job, and worker.cpp is etude's side."""

import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import memory
import torch

from . import batches, compiled, models

Figures = dict[str, float]
Loop = Callable[[list[batches.Batch]], None]


class Epoch(list[batches.Batch]):
    """A list with the one attribute of a DataLoader that FunASR's trainer touches."""

    batch_sampler = SimpleNamespace(set_epoch=lambda epoch: None)


def by_hand(model: torch.nn.Module, job: dict[str, Any], bf16: bool) -> Loop:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, job["lr"], fused=True)

    def train(epoch: list[batches.Batch]) -> None:
        for batch in epoch:
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                loss = model(**batch)[0]
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, job["grad_clip"], foreach=True)
            optimizer.step()
            optimizer.zero_grad()

    return train


def under_funasr(model: torch.nn.Module, job: dict[str, Any], bf16: bool) -> Loop:
    from funasr.train_utils.trainer_ds import Trainer

    optimizer = torch.optim.Adam(model.parameters(), job["lr"])
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)
    trainer = Trainer(output_dir=job["scratch"], grad_clip=job["grad_clip"], use_bf16=bf16, device="cpu")
    return lambda epoch: trainer.train_epoch(model, optimizer, scheduler, None, Epoch(epoch), None, 0)


def evaluate(model: torch.nn.Module, batch: batches.Batch, bf16: bool) -> float:
    """Compiled blocks run eagerly here, since evaluation would need compilations of its own."""
    torch.manual_seed(0)  # Paraformer's sampler draws numbers in evaluation too
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=bf16), torch.compiler.set_stance("force_eager"):
        loss = model.eval()(**batch)[0].item()
    model.train()
    return loss


def timed(train: Loop, epoch: list[batches.Batch]) -> Figures:
    """A round in which a new shape made torch.compile compile is run again, so that no compilation is timed."""
    while True:
        compilations, start = compiled.compilations(), time.perf_counter()
        train(epoch)
        ms = 1000 * (time.perf_counter() - start) / len(epoch)
        if compiled.compilations() == compilations:
            return {"ms": ms, "peak_mb": memory.resident_mb("VmHWM")}
        print("torch.compile has compiled for a new shape, so its round is run again", file=sys.stderr)
        memory.reset_peak()


def heat_rounds(variant: str, model: torch.nn.Module, job: dict[str, Any], heat: dict[str, Any]) -> Iterator[Figures]:
    folder = Path(job["folder"])
    torch.set_num_threads(heat["threads"])
    warm_up, *epochs = ([batches.read(folder, number) for number in numbers] for numbers in heat["rounds"])
    if variant == "compile":  # the compiler's own tensors are not to count as forward's
        with torch.autocast("cpu", torch.bfloat16, enabled=heat["bf16"]):
            loss = model.train()(**warm_up[0])[0]
        loss.backward()
        model.zero_grad()
    models.load_weights(model, folder)
    figures = {"loss": evaluate(model, warm_up[0], heat["bf16"])}
    memory.reset_peak()
    train = (under_funasr if variant == "funasr" else by_hand)(model, job, heat["bf16"])
    with memory.watching_forward(model, figures):
        train(warm_up)
    yield figures
    for epoch in epochs:
        yield timed(train, epoch)


def rounds(variant: str, job: dict[str, Any]) -> Iterator[Figures]:
    memory.keep_freed_memory(job)
    model = models.build(Path(job["folder"]))
    if variant == "compile":
        compiled.compile_regions(model, Path(job["folder"]))
    for heat in job["heats"]:
        yield from heat_rounds(variant, model, job, heat)
