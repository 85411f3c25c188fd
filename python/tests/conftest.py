"""Settings for all the tests."""

import gc
import os

import pytest
import torch

os.environ["HF_HUB_OFFLINE"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded() -> None:
    gc.freeze()  # or the collector goes through the imported libraries again and again
    torch.manual_seed(0)
