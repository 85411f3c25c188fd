"""Opens an etude run with Python's tools, and leaves a checkpoint of FunASR's for etude to read."""

import json
import sys
from pathlib import Path

import torch
from funasr.train_utils.load_pretrained_model import load_pretrained_model
from funasr.train_utils.trainer_ds import Trainer
from safetensors.torch import load_file


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(4, 8)
        self.norm = torch.nn.BatchNorm1d(8)
        self.second = torch.nn.Linear(8, 1)

    def forward(self, x):
        return self.second(self.norm(self.first(x)).tanh())


def gap(a, b):
    assert a.keys() == b.keys()
    return max((a[name].to(torch.complex128) - b[name].to(torch.complex128)).abs().max().item() for name in a)


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


folder = Path(sys.argv[1])
probe = load_file(folder / "probe.safetensors")
plain, theirs = Net().eval(), Net()
plain.load_state_dict(weights(folder / "model.pt"), strict=True)
load_pretrained_model(str(folder / "model.pt"), theirs, ignore_init_mismatch=False)
(checkpoint,) = folder.glob("checkpoints/*-update-3")
results = {
    "output": (plain(probe["x"]) - probe["y"]).abs().max().item(),
    "funasr": gap(theirs.state_dict(), plain.state_dict()),
    "best": gap(weights(folder / "model.pt.best"), weights(folder / "model.pt.avg1")),
    "safetensors": gap(load_file(checkpoint / "model.0.safetensors"), plain.state_dict()),
    "dtypes": gap(weights(folder / "dtypes.pt"), torch.load(sys.argv[2], weights_only=True)),
    "steps": load_file(checkpoint / "optimizer.0.safetensors")["first.weight/step"].item(),
}

optimizer = torch.optim.Adam(theirs.parameters(), lr=0.0)
theirs.eval()(probe["x"]).sum().backward()
optimizer.step()
scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer)
Trainer(output_dir=str(folder / "funasr")).save_checkpoint(1, model=theirs, optim=optimizer, scheduler=scheduler)
print(json.dumps(results))
