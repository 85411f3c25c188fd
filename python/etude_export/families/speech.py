"""What the speech families share: a loaded model, and how it is exported."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import torch

from ..described import fewest_frames
from ..description import Alignment, Description
from ..errors import ExportError
from ..exporter import ExportReport, export
from ..speech_batches import BatchMaker
from ..stand_ins import StandIns
from ..steps import Step

__all__ = ["Alignment", "BatchMaker", "SpeechModel", "fewest_frames", "refuse_options"]


@dataclasses.dataclass(frozen=True)
class SpeechModel:
    """A model of a known family, with all that its export needs."""

    model: torch.nn.Module
    step: Step
    batches: BatchMaker
    description: Description
    files: dict[str, bytes]
    stand_ins: StandIns = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()
    """Lines for the report, about the weights and the tokens."""

    def export(self, path: str | os.PathLike[str]) -> ExportReport:
        """Writes the file, and checks it on random batches."""
        report = export(
            self.model.train(),
            path,
            self.batches.examples(),
            step=self.step,
            stand_ins=self.stand_ins,
            files=self.files,
            description=self.description,
        )
        return dataclasses.replace(report, notes=[*self.notes, *report.notes])


def refuse_options(refused: Sequence[tuple[str, Any, str, str]]) -> None:
    """Raises if there are any. Each is an option's key, its value, why it has no stand-in, and a value that works."""
    if refused:
        reasons = [f"{key} is {value}, and cannot be exported: {reason}." for key, value, reason, _ in refused]
        overrides = " ".join(f"++{key}={other}" for key, _, _, other in refused)
        raise ExportError("\n".join([*reasons, f"To train without, add {overrides}"]))
