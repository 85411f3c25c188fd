"""The Python side of etude-bench, which starts it.

It sets a workload up, prints a JSON line, and then answers each line on its input with one round's figures.
"""

import json
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import speech
import torch
from funasr.train_utils.trainer_ds import Trainer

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


def overhead(folder: str) -> Figures:
    torch.set_num_threads(1)
    model = Chain()
    batches = Batches([{"x": torch.arange(8 * 16).cos().view(8, 16)}] * 200)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1.0)
    trainer = Trainer(output_dir=folder, grad_clip=5.0)
    trainer.device = "cpu"
    start = time.perf_counter()
    trainer.train_epoch(model, optimizer, scheduler, None, batches, None, 0)
    ms = 1000 * (time.perf_counter() - start) / len(batches)
    return {"ms": ms, "final_loss": model(**batches[0])[0].item()}


def saves(folder: str) -> Figures:
    """The model of saves.cpp. The save is not a new best, which would write a third copy."""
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


WORKLOADS: dict[str, Callable[[str], Figures]] = {"overhead": overhead, "saves": saves}


def main() -> None:
    logging.disable(logging.INFO)
    print(json.dumps({"ready": True}), flush=True)
    for _ in sys.stdin:
        with tempfile.TemporaryDirectory() as folder:
            figures = speech.train(*sys.argv[2:]) if sys.argv[1] == "speech" else WORKLOADS[sys.argv[1]](folder)
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
