"""The Python side of etude-bench, which starts it.

It sets a workload up, prints a JSON line, and then answers each line on its input with one round's figures. FunASR is
imported only where it is used, since it would add to every other peer's start and memory.
"""

import gc
import json
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

Figures = dict[str, float]


class Batches(list[dict[str, Any]]):
    """A list with the one attribute of a DataLoader that FunASR's trainer touches."""

    batch_sampler = SimpleNamespace(set_epoch=lambda epoch: None)


class Chain(torch.nn.Module):
    """The model of overhead.cpp."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(100)))
        with torch.no_grad():
            for i, layer in enumerate(self.layers):
                layer.weight.copy_(torch.eye(16) + 0.01 * (torch.arange(256).square() + i).sin().view(16, 16))
                layer.bias.zero_()

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, dict[str, torch.Tensor], torch.Tensor]:
        return self.layers(x).square().mean(), {}, torch.tensor(len(x))


def overhead(train: Callable[[Chain, Batches], None]) -> Figures:
    torch.set_num_threads(1)
    model = Chain()
    batches = Batches([{"x": torch.arange(8 * 16).cos().view(8, 16)}] * 200)
    start = time.perf_counter()
    train(model, batches)
    ms = 1000 * (time.perf_counter() - start) / len(batches)
    return {"ms": ms, "loss": model(**batches[0])[0].item()}


def overhead_under_funasr(folder: str) -> Figures:
    from funasr.train_utils.trainer_ds import Trainer

    trainer = Trainer(output_dir=folder, grad_clip=5.0)
    trainer.device = "cpu"

    def train(model: Chain, batches: Batches) -> None:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        trainer.train_epoch(
            model, optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0), None, batches, None, 0
        )

    return overhead(train)


def overhead_by_hand(_folder: str) -> Figures:
    def train(model: Chain, batches: Batches) -> None:
        parameters = list(model.parameters())
        optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)
        for batch in batches:
            model(**batch)[0].backward()
            torch.nn.utils.clip_grad_norm_(parameters, 5.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()

    return overhead(train)


def saves(folder: str) -> Figures:
    """The model of saves.cpp. The save is not a new best, which would write a third copy."""
    from funasr.train_utils.trainer_ds import Trainer

    torch.set_num_threads(os.cpu_count() or 1)
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(32)))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1.0)
    model(torch.ones(1, 1024)).sum().backward()
    optimizer.step()
    trainer = Trainer(output_dir=folder)
    trainer.device = "cpu"
    start = time.perf_counter()
    trainer.save_checkpoint(0, step=1, model=model, optim=optimizer, scheduler=scheduler, step_in_epoch=1)
    ms = 1000 * (time.perf_counter() - start)
    return {"ms": ms, "written_mb": sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6}


WORKLOADS: dict[str, Callable[[str], Figures]] = {
    "overhead": overhead_under_funasr,
    "overhead by hand": overhead_by_hand,
    "saves": saves,
}


def separate_rounds(workload: str, arguments: list[str]) -> Iterator[Figures]:
    """For a workload that starts afresh in each round."""
    if workload == "speech":  # so that torch.compile starts cold, and its files go with the workload's
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{arguments[1]}/inductor"
        import speech
    while True:
        with tempfile.TemporaryDirectory() as folder:
            figures = speech.train(arguments[0], arguments[1], folder) if arguments else WORKLOADS[workload](folder)
        gc.collect()
        torch.cuda.empty_cache()  # the other contenders share the GPU
        yield figures


def recipe_rounds(variant: str, job_file: str) -> Iterator[Figures]:
    job = json.loads(Path(job_file).read_text())
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(job["folder"]).with_name("inductor"))
    os.environ["KINETO_LOG_LEVEL"] = "6"  # the profiler, which counts memory, would announce each start and stop
    from recipes import limit, training

    return limit.rounds(job) if variant == "limit" else training.rounds(variant, job)


def set_up(workload: str, arguments: list[str]) -> Iterator[Figures]:
    if workload == "loss":
        import losses

        return losses.rounds(Path(arguments[0]))
    if workload == "shards":
        import shards

        toolkit, audio_format, folder = arguments
        shards.write(toolkit, audio_format, Path(folder))
        return shards.rounds(toolkit, audio_format, Path(folder))
    return recipe_rounds(*arguments) if workload == "recipe" else separate_rounds(workload, arguments)


def main() -> None:
    logging.disable(logging.INFO)
    workload, *arguments = sys.argv[1:]
    if workload == "prepare recipe":
        from recipes.prepare import prepare

        prepare(Path(arguments[0]))
        return
    rounds = set_up(workload, arguments)
    print(json.dumps({"ready": True}), flush=True)
    for _ in sys.stdin:
        print(json.dumps(next(rounds)), flush=True)


if __name__ == "__main__":
    main()
