"""The speech workloads under PyTorch's and FunASR's loops. speech.hpp writes their files."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from conformer import CtcModel
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

Batch = dict[str, Any]
RATE = 1e-4
CLIP = 5.0


class Work:
    """A model and this rank's batches. Going through those times all but the first few."""

    batch_sampler = SimpleNamespace(set_epoch=lambda epoch: None)  # which FunASR's trainer touches

    def __init__(self, folder: Path) -> None:
        self.settings = json.loads((folder / "work.json").read_text())
        self.device = torch.device(self.settings["device"])
        self.rank, self.ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        torch.set_num_threads(self.settings["threads"])
        if self.ranks > 1 and not dist.is_initialized():
            dist.init_process_group("gloo")
        self.model = CtcModel(self.settings["encoder"], self.settings["interctc_weight"])
        self.model.load_state_dict(torch.load(folder / "weights.pt")["state_dict"])
        self.model.to(self.device)
        stored = torch.load(folder / "batches.pt")["state_dict"]
        self.batches = [
            {
                "speech": stored[f"{i}.speech"],
                "lengths": torch.tensor(sizes),
                "text": stored[f"{i}.text"],
                "sizes": sizes,
            }
            for i, sizes in enumerate(self.settings["lengths"])
        ]
        self.ms = 0.0

    def __len__(self) -> int:
        return len(self.batches) // self.ranks

    def now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def __iter__(self) -> Iterator[Batch]:
        start = 0.0
        for number, batch in enumerate(self.batches[self.rank :: self.ranks]):
            start = self.now() if number == self.settings["warm_up"] else start
            yield batch
        self.ms = 1000 * (self.now() - start) / (len(self) - self.settings["warm_up"])

    def share(self, update: int) -> float:
        """What makes a mean over the ranks a mean over their utterances."""
        counts = [len(batch["sizes"]) for batch in self.batches[update * self.ranks :][: self.ranks]]
        return counts[self.rank] * self.ranks / sum(counts)


def by_hand(work: Work, model: torch.nn.Module) -> dict[str, float]:
    """A fused optimizer, and no read from the device."""
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, RATE, fused=True)
    total = torch.zeros((), device=work.device)
    for update, batch in enumerate(work):
        moved = {k: v.to(work.device, non_blocking=True) if torch.is_tensor(v) else v for k, v in batch.items()}
        with torch.autocast(work.device.type, torch.bfloat16, enabled=work.settings["bf16"]):
            loss = model(**moved)[0]
        (loss * work.share(update)).backward()
        torch.nn.utils.clip_grad_norm_(parameters, CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        total += loss.detach() * len(batch["sizes"])
    if work.ranks > 1:
        dist.all_reduce(total)
    return {"ms": work.ms, "loss": total.item() / sum(len(batch["sizes"]) for batch in work.batches)}


def train(variant: str, folder: str) -> dict[str, float]:
    work = Work(Path(folder))
    model: torch.nn.Module = work.model
    if variant == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)
    elif variant == "fsdp":
        mesh = init_device_mesh("cpu", (work.ranks,))
        for unit in [*work.model.blocks, model]:
            fully_shard(unit, mesh=mesh)
    return by_hand(work, model)
