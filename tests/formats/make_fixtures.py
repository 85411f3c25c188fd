"""Writes the files in fixtures/, which weights_test.cpp reads without Python."""

import argparse
import os
from pathlib import Path

import numpy
import torch
from safetensors.torch import save_file

folder = Path(__file__).parent / "fixtures"


def counting(*shape: int) -> torch.Tensor:
    return torch.arange(numpy.prod(shape)).reshape(shape)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("a pickle ran",)


model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
for tensor in model.state_dict().values():
    tensor.copy_(counting(tensor.numel()).view(tensor.shape) + 1)
weights = model.state_dict()
optimizer = torch.optim.Adam(model.parameters())
others = {"epoch": 2**70, "args": argparse.Namespace(lr=0.1), "scores": numpy.ones(3), "seen": {1, 2}, "trap": Trap()}
nested = {"optimizer": optimizer.state_dict(), "state_dict": {f"module.{k}": v for k, v in weights.items()}, **others}
torch.save(weights, folder / "bare.pt")
torch.save(nested, folder / "nested.pt")
torch.save({"model": dict(model.state_dict(keep_vars=True)), **others}, folder / "protocol5.pt", pickle_protocol=5)
torch.save(nested, folder / "before_zip.pt", _use_new_zipfile_serialization=False)
save_file(weights, folder / "bare.safetensors")

names = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64 uint16 float8_e4m3fn"
dtypes = {name: counting(2, 3).to(getattr(torch, name)) for name in names.split()}
torch.save(dtypes, folder / "dtypes.pt")
save_file(dtypes, folder / "dtypes.safetensors")
whole = counting(4, 6).float()
views = {"whole": whole, "turned": whole.t(), "inner": whole[1:3, 2::2], "spread": whole[3, 5].expand(2, 2)}
torch.save({"views": views, "empty": whole[4:]}, folder / "views.pt")
torch.save({"sparse": whole.to_sparse()}, folder / "sparse.pt")
torch.save(model, folder / "whole_model.pt")
