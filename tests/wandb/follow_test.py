"""What the wandb follower sends, and what it leaves out after a resume. It runs against a stand-in for wandb."""

import io
import json
import os
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

sys.modules.update(wandb=mock.Mock(), yaml=mock.Mock())
sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "wandb"))

import follow  # noqa: E402


class Appending(io.StringIO):
    def write(self, text):
        self.seek(0, io.SEEK_END)
        return super().write(text)


def send(rows, memory):
    """The names of what a new follower sends from a file with these rows of update 4."""
    run = mock.Mock(resumed=False)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(follow.wandb, "init", return_value=run):
        text = "".join(json.dumps({"updates": 4, "epoch": 1} | row) + "\n" for row in rows)
        Path(folder, "metrics.jsonl").write_text(text)
        follow.Follower(Path(folder), memory).send_rows()
    return [name for call in run.log.call_args_list for name in call.args[0] if not name.endswith(("updates", "epoch"))]


class Resuming(unittest.TestCase):
    def test_logged_values_do_not_take_the_place_of_a_validation(self):
        memory = Appending()
        near, far = ({"kind": "valid", "set": name, "loss": 1} for name in ("near", "far"))
        self.assertEqual(
            send([near, {"kind": "valid", "only_logged": True, "gap": 2}], memory), ["valid/near/loss", "valid/gap"]
        )
        self.assertEqual(send([near, far], memory), ["valid/far/loss"])

    def test_a_place_that_is_stored_as_three_numbers_is_understood(self):
        rows = [{"kind": kind, "loss": 1} for kind in ("train", "epoch", "valid")]
        self.assertEqual(send(rows, Appending("[4, 1, 1]")), ["valid/loss"])


class Weights(unittest.TestCase):
    def uploads(self, *options):
        run = mock.Mock(resumed=False)
        with tempfile.TemporaryDirectory() as folder, open(os.devnull) as closed_input:
            Path(folder, "wandb").mkdir()
            for name in ("metrics.jsonl", "model.pt.best"):
                Path(folder, name).touch()
            with (
                mock.patch.object(follow.wandb, "init", return_value=run),
                mock.patch.multiple(sys, argv=["follow.py", folder, *options], stdin=closed_input),
                mock.patch.dict(os.environ, WANDB_RUN_ID="1"),
            ):
                follow.main()
        return run.log_artifact.call_count

    def test_they_are_uploaded_only_when_asked(self):
        self.assertEqual((self.uploads(), self.uploads("--log-model")), (0, 1))


if __name__ == "__main__":
    unittest.main()
