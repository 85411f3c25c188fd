"""Completes a description from its model, and checks that the two agree."""

import bisect
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .batches import Batch, Example, fresh, name_inputs
from .decoding import Decoder
from .description import SPEECH_INPUTS, Alignment, Description, require
from .errors import ExportError, line_of_exception, refusal, summarise
from .speech_batches import batch_maker_for
from .steps import Graph, Step
from .toolkits import Transformers
from .tracing import Trace

_ENOUGH_FRAMES = 1 << 16
_MEASURED_STEP = 8  # beyond any steps that a model puts before the speech


def fewest_frames(steps_of: Callable[[int], int]) -> tuple[int, int]:
    """An Alignment's `first_frames` and `stride`, from the steps that so many frames give. More frames give no less."""

    def fewest(steps: int) -> int:
        high = 1
        while steps_of(high) < steps:
            high *= 2
        return bisect.bisect_left(range(high), steps, lo=1, key=steps_of)

    second, third = fewest(2), fewest(3)  # an encoder may refuse the frames for a single step
    return max(2 * second - third, 1), third - second


def _scores(ctc: Graph, speech: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    outputs = list(ctc.call_step(fresh({"speech": speech, "speech_lengths": lengths})).values())
    if [output.dim() for output in outputs] != [3, 1] or {len(output) for output in outputs} != {len(speech)}:
        raise ExportError(
            f"For {len(speech)} utterances, ctc gives the shapes {[list(output.shape) for output in outputs]}. Return "
            "the scores as [batch, steps, tokens], and then each utterance's steps as [batch]."
        )
    return outputs[0], outputs[1]


def _measured_alignment(ctc: Graph, description: Description) -> Alignment:
    frontend = description.frontend

    def steps_of(frames: int) -> int:
        try:
            scores, steps = _scores(ctc, torch.zeros(2, frames, frontend.size), torch.tensor([frames, frames]))
        except (RuntimeError, ValueError, AssertionError, IndexError):  # such as fewer frames than a kernel
            if frames >= (frontend.frames or (_ENOUGH_FRAMES if frontend.size == 1 else 512)):
                raise
            return 0
        count = min(int(steps[0]), scores.size(1))
        require(f"ctc's count of steps for {frames} frames", count, frames < _ENOUGH_FRAMES or count > 16, "higher")
        return count

    if frontend.frames is not None:
        return Alignment(1, max(frontend.frames // max(steps_of(frontend.frames), 1), 1), ctc=True)
    later, stride = fewest_frames(lambda frames: steps_of(frames) - _MEASURED_STEP)
    return Alignment(max(later - _MEASURED_STEP * stride, 1), max(stride, 1), ctc=True)


def _ignores_padding(ctc: Graph, description: Description, batch: Batch) -> bool:
    """Whether the CTC head gives a short utterance the same scores in a batch as alone."""
    speech, lengths = batch["speech"], batch["speech_lengths"]
    scores, steps = _scores(ctc, speech, lengths)
    if scores.size(2) < description.tokens or scores.size(2) <= (description.blank_id or 0):
        raise ExportError(
            f"ctc gives scores for {scores.size(2)} tokens, but the description has {description.tokens} tokens, and "
            f"the blank {description.blank_id}. Give the model's own tokenizer and blank_id, or a smaller vocab_size."
        )
    # Subsampling rounds only some lengths otherwise, and a front end of one length leaves nothing to compare.
    if (
        (description.alignment or Alignment()).stride > 1
        or description.frontend.frames
        or lengths.min() == lengths.max()
    ):
        return False
    for row, length in enumerate(lengths.tolist()):
        if length < speech.size(1):
            alone, count = _scores(ctc, speech[row : row + 1, :length], lengths[row : row + 1])
            if count != steps[row] or not torch.allclose(alone[0], scores[row, : alone.size(1)], atol=1e-4):
                return False
    return True


def _batches(description: Description, given: Sequence[Example] | None) -> list[Batch]:
    """With the inputs in the order in which C++ passes them."""
    names, generator = description.input_names, torch.Generator().manual_seed(0)
    batches = batch_maker_for(description).examples() if given is None else name_inputs(given, names)
    for batch in batches:
        for inputs in description.inputs:
            if batch.keys() >= set(SPEECH_INPUTS) and not batch.keys() >= set(inputs.names):
                batch.update(inputs.example(batch, generator))
        require("A batch's list of inputs", list(batch), batch.keys() == set(names), ", ".join(names))
        shape, size = list(batch["speech"].shape), description.frontend.size
        require("The shape of speech", shape, shape[2:] == [size], f"[batch, frames, {size}], as the front end's is")
        for name in SPEECH_INPUTS[1:]:
            require(f"The dtype of {name}", batch[name].dtype, batch[name].dtype == torch.long, "torch.int64")
    return [{name: batch[name] for name in names} for batch in batches]


def _packed(description: Description, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """A toolkit loads `files`, so those replace the front end's and the tokenizer's files of the same names."""
    own, toolkit = {file.name: file.content for file in description.files().values()}, description.toolkit
    for name, content in own.items():
        if toolkit is None and files.get(name, content) != content:
            raise ExportError(f"The description packs a {name} of its own. Give the one in `files` another name.")
    if isinstance(toolkit, Transformers):
        name = "adapter_config.json" if toolkit.weights_file.startswith("adapter") else "config.json"
        if name not in files:
            raise ExportError(f"from_pretrained needs {name}. Add the file that save_pretrained writes to `files`.")
    return own | dict(files)


@dataclasses.dataclass(frozen=True)
class Described:
    """What a description adds to an export."""

    description: Description
    batches: list[Batch]
    graphs: dict[str, Step]
    decoder: Decoder | None
    files: dict[str, bytes]
    json: dict[str, Any]

    def check_loss(self, training: Trace) -> None:
        """Raises unless the step gives a loss, whose blank is the description's."""
        if "loss" not in training.outputs:
            raise ExportError("The step returns no loss for etude-asr to train with. Return {'loss': ...}.")
        nodes = training.program.graph.nodes
        blanks = {node.args[4] for node in nodes if node.target is torch.ops.etude.ctc_loss.default}
        if self.graphs and blanks and self.description.blank_id not in blanks:
            raise ExportError(
                f"The step's CTC loss has the blank {min(blanks)}, and the description {self.description.blank_id}. "
                f"Pass blank_id={min(blanks)}."
            )


def describe(
    model: torch.nn.Module, description: Description, given: Sequence[Example] | None, files: Mapping[str, bytes]
) -> Described:
    """Measures what the description leaves open. The model is left as it was."""
    require("description", description, isinstance(description, Description), "an etude_export.Description")
    description = dataclasses.replace(description, name=description.name or type(model).__name__)
    packed = _packed(description, files)
    graphs: dict[str, Step] = {}
    if (function := description.ctc) is None:
        batches, ignores_padding = _batches(description, given), False
    else:
        graphs["ctc"] = lambda model, speech, speech_lengths: function(model, speech, speech_lengths)
        ctc = Graph("ctc", model, graphs["ctc"], False, False, SPEECH_INPUTS[:2])
        try:
            with ctc.prepared(), torch.no_grad():
                alignment = description.alignment or _measured_alignment(ctc, description)
                description = dataclasses.replace(description, alignment=alignment)
                batches = _batches(description, given)
                ignores_padding = _ignores_padding(ctc, description, max(batches, key=lambda each: len(each["speech"])))
        except ExportError:
            raise
        except Exception as error:
            advice = f"It is called as ctc(model, speech [batch, frames, {description.frontend.size}], speech_lengths)."
            raise refusal(
                f"ctc fails in plain PyTorch: {summarise(error)}", line_of_exception(error), advice
            ) from error
    decoder = description.decoder
    if decoder is not None:
        decoder = dataclasses.replace(decoder, settings={"blank_id": description.blank_id, **decoder.settings})
    json = description.to_json() | {"ignores_padding": ignores_padding}
    return Described(description, batches, graphs, decoder, packed, json)
