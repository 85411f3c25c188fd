"""Trains the test's network in PyTorch, on each window's joined batch, and compares with etude's result."""

import json
import sys
from pathlib import Path

import torch

ACCUMULATION, CLIP, WARMUP = 3, 0.4, 6
OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
folder = Path(sys.argv[1])


def load(name):
    return torch.load(folder / name, weights_only=True)["state_dict"]


def gap(a, b):
    return max((a[name] - b[name]).abs().max().item() for name in a)


def compare(number, recipe):
    net = torch.nn.ModuleDict({"first": torch.nn.Linear(4, 8), "second": torch.nn.Linear(8, 1)})
    net.load_state_dict(load("start.pt"), strict=True)
    optimizer = OPTIMIZERS[recipe["optim"]](net.parameters(), **recipe["optim_conf"])
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: WARMUP**0.5 * min((done + 1) ** -0.5, (done + 1) * WARMUP**-1.5)
    )
    data = load("data.pt")
    windows = [int(sizes.sum()) for sizes in data["sizes"].split(ACCUMULATION)]
    clipped = 0
    for x, y in zip(data["x"].split(windows), data["y"].split(windows), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(net["second"](net["first"](x).tanh()), y).backward()
        clipped += int(torch.nn.utils.clip_grad_norm_(net.parameters(), CLIP) > CLIP)
        optimizer.step()
        schedule.step()
    end = net.state_dict()
    return {"gap": gap(end, load(f"end{number}.pt")), "moved": gap(end, load("start.pt")), "clipped": clipped}


print(json.dumps([compare(number, recipe) for number, recipe in enumerate(json.loads(sys.argv[2]))]))
