"""Compares etude's transducer losses and gradients with torchaudio's, for each file that it is given."""

import json
import sys

import torch
from torchaudio.functional import rnnt_loss


def compare(path):
    case = torch.load(path, weights_only=True)["state_dict"]
    frames, tokens = case["frames"].int(), case["tokens"].int()
    cut = (slice(None), slice(frames.max()), slice(tokens.max() + 1))  # torchaudio allows no spare padding
    logits = case["logits"][cut].nan_to_num().contiguous().requires_grad_()
    targets = case["targets"][:, : tokens.max()].clamp_min(0).int().contiguous()
    losses = rnnt_loss(logits, targets, frames, tokens, blank=int(case["blank"]), reduction="none")
    losses.sum().backward()
    return {
        "loss": ((losses - case["losses"]).abs() / losses.clamp_min(1)).max().item(),
        "gradient": (logits.grad - case["gradient"][cut]).abs().max().item(),
    }


print(json.dumps([compare(path) for path in sys.argv[1:]]))
