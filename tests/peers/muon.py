"""Trains muon_test.cpp's network under torch.optim.Muon and AdamW, and compares with etude's result."""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import nn

folder = Path(sys.argv[1])


def load(name):
    return torch.load(folder / name, weights_only=True)["state_dict"]


def gap(a, b):
    return max((a[name] - b[name]).abs().max().item() for name in a)


def train(options, nudge):
    shapes = {"tall": (4, 9), "wide": (9, 4), "square": (4, 4), "head": (4, 1)}
    net = nn.ModuleDict({name: nn.Linear(*shape) for name, shape in shapes.items()})
    net.load_state_dict({name: value * (1 + nudge) for name, value in load("start.pt").items()})
    matrices = [net[name].weight for name in ("tall", "wide", "square")]
    others = [net["head"].weight, *(layer.bias for layer in net.values())]
    optimizers = [torch.optim.Muon(matrices, **options), torch.optim.AdamW(others, lr=0.005)]
    data = load("data.pt")
    sizes = data["sizes"].tolist()
    for x, y in 2 * list(zip(data["x"].split(sizes), data["y"].split(sizes), strict=True)):
        net.zero_grad()
        hidden = net["wide"](net["tall"](x).tanh())
        nn.functional.mse_loss(net["head"](net["square"](hidden) if len(x) % 2 == 0 else hidden), y).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.4)
        for optimizer in optimizers:
            optimizer.step()
    return net.state_dict()


def compare(number, options):
    """own_gap is how far PyTorch parts from itself when its first weights are one rounding off."""
    cast = torch.clone if options.pop("ns_dtype", None) == "float32" else torch.Tensor.bfloat16
    with mock.patch.object(torch.Tensor, "bfloat16", lambda tensor: cast(tensor)):
        end, *nudged = (train(options, nudge) for nudge in (0, 1.2e-7, -1.2e-7, 2.4e-7))
    return {
        "gap": gap(end, load(f"end{number}.pt")),
        "own_gap": max(gap(end, other) for other in nudged),
        "moved": gap(end, load("start.pt")),
    }


print(json.dumps([compare(number, options) for number, options in enumerate(json.loads(sys.argv[2]))]))
