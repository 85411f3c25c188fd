"""Exportable forms of the FunASR functions that read lengths on the host, or loop over utterances or frames.

Where it matters, they do the original's arithmetic in the original's order. Paraformer scales its weights to sum to the
number of tokens, so the last bit of that sum decides whether the last token fires.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from funasr.losses.label_smoothing_loss import LabelSmoothingLoss
from funasr.metrics import compute_acc
from funasr.models.bicif_paraformer import cif_predictor as bicif_predictor
from funasr.models.ctc.ctc import CTC
from funasr.models.paraformer import cif_predictor
from funasr.models.paraformer.model import Paraformer
from funasr.models.scama import utils as scama
from funasr.models.sense_voice.model import SenseVoiceSmall
from funasr.models.transformer.utils import add_sos_eos as sentence_marks
from funasr.models.transformer.utils import nets_utils
from funasr.train_utils import device_funcs
from torch import Tensor
from torch.nn import functional

from ..stand_ins import StandIns

Function = Callable[..., Any]
_LANGUAGE_DROPOUT = 0.2  # how often SenseVoice hides the language


class PaddedSizes:
    """The padded size that goes with each tensor of lengths.

    FunASR sizes its masks by the greatest length. The size of the padded tensor is the same number, and reading it
    does not wait for the device.
    """

    def __init__(self) -> None:
        self._sizes: list[tuple[Tensor, int]] = []

    @contextlib.contextmanager
    def noting(self, *pairs: tuple[Tensor, Tensor]) -> Iterator[None]:
        """Within it, each pair of a padded tensor and its lengths is known."""
        outer = self._sizes
        self._sizes = outer + [(lengths, padded.size(1)) for padded, lengths in pairs]
        try:
            yield
        finally:
            self._sizes = outer

    def around(self, forward: Function, pairs: int) -> Function:
        """For a forward whose first arguments are so many pairs of a padded tensor and its lengths."""

        def noted(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            with self.noting(*zip(args[: 2 * pairs : 2], args[1 : 2 * pairs : 2], strict=True)):
                return forward(module, *args, **kwargs)

        return noted

    def _positions(self, lengths: Tensor, size: int | Tensor | None) -> Tensor:
        if size is None:
            noted = [padded for known, padded in self._sizes if known is lengths]
            size = noted[-1] if noted else lengths.max()
        return torch.arange(size.item() if isinstance(size, Tensor) else size, device=lengths.device)

    def make_pad_mask(
        self, lengths: Tensor, xs: Tensor | None = None, length_dim: int = -1, maxlen: int | None = None
    ) -> Tensor:
        if xs is None:
            return self._positions(lengths, maxlen) >= lengths[:, None]
        shape = [xs.size(dim) if dim in (0, length_dim % xs.dim()) else 1 for dim in range(xs.dim())]
        return (self._positions(lengths, xs.size(length_dim)) >= lengths[:, None]).view(shape).expand_as(xs)

    def sequence_mask(
        self, lengths: Tensor, maxlen: int | None = None, dtype: torch.dtype = torch.float32, device: Any = None
    ) -> Tensor:
        return (self._positions(lengths, maxlen) < lengths[..., None]).to(dtype)


def add_sos_eos(ys_pad: Tensor, sos: int, eos: int, ignore_id: int) -> tuple[Tensor, Tensor]:
    padding = ys_pad == ignore_id
    inputs = functional.pad(ys_pad.masked_fill(padding, eos), (1, 0), value=sos)
    is_end = functional.pad(padding, (0, 1), value=True) & functional.pad(~padding, (1, 0), value=True)
    return inputs, functional.pad(ys_pad, (0, 1), value=ignore_id).masked_fill(is_end, eos)


def th_accuracy(pad_outputs: Tensor, pad_targets: Tensor, ignore_label: int) -> Tensor:
    targets = pad_targets.flatten()
    counted = targets != ignore_label
    return (counted & (pad_outputs.argmax(1) == targets)).sum() / counted.sum()


def force_gatherable(data: Any, device: torch.device) -> Any:
    return data


def label_smoothing(loss: LabelSmoothingLoss, x: Tensor, target: Tensor) -> Tensor:
    """The divergence as cross entropy less the target's entropy, which is the same for every token."""
    counted = target != loss.padding_idx
    log_probs = x.float().log_softmax(2)  # as autocast does for the original's kl_div
    rest = loss.smoothing / (loss.size - 1)
    wanted = torch.full_like(log_probs, rest).scatter_(2, (target * counted)[..., None], loss.confidence)
    entropy = -sum(count * p * math.log(p) for count, p in ((1, loss.confidence), (loss.size - 1, rest)) if p > 0)
    divergences = -(wanted * log_probs).sum(2) - entropy
    return (divergences * counted).sum() / (counted.sum() if loss.normalize_length else x.size(0))


def ctc_utterances(ctc: CTC, hlens: Tensor, ys_pad: Tensor, ys_lens: Tensor) -> Tensor | int:
    """The utterances that CTC's loss is a mean over. In training, ignore_nan_grad leaves out any without alignment."""
    if not (ctc.ignore_nan_grad and ctc.training):
        return ys_pad.size(0)
    positions = torch.arange(ys_pad.size(1), device=ys_pad.device)
    repeats = (ys_pad == ys_pad.roll(1, 1)) & (positions > 0) & (positions < ys_lens[:, None])
    return (hlens >= ys_lens + repeats.sum(1)).sum()


def ctc_forward(ctc: CTC, hs_pad: Tensor, hlens: Tensor, ys_pad: Tensor, ys_lens: Tensor) -> Tensor:
    """For ignore_nan_grad, the original looks at gradients. They are NaN where the frames are too few for the text."""
    logits = hs_pad if ctc.ctc_lo is None else ctc.ctc_lo(functional.dropout(hs_pad, ctc.dropout_rate))
    log_probs = logits.transpose(0, 1).log_softmax(2)
    ignoring = ctc.ignore_nan_grad and ctc.training
    losses = functional.ctc_loss(log_probs, ys_pad, hlens, ys_lens, reduction="none", zero_infinity=ignoring)
    return (losses.sum() / ctc_utterances(ctc, hlens, ys_pad, ys_lens)).to(hs_pad.dtype)


def _previous(values: Tensor) -> Tensor:
    """Moves each row one place on in its second dimension, with zeros in the first place."""
    return functional.pad(values, (0, 0) * (values.dim() - 2) + (1, -1))


class Cif:
    """Continuous integrate-and-fire, for a predictor that is given the transcript and so knows the number of tokens."""

    def __init__(self) -> None:
        self.tokens = 0

    def around(self, forward: Function) -> Function:
        """For the predictor's forward."""

        def noted(predictor: torch.nn.Module, hidden: Tensor, target_label: Tensor, *args: Any, **kwargs: Any) -> Any:
            self.tokens = target_label.size(1)
            return forward(predictor, hidden, target_label, *args, **kwargs)

        return noted

    def cif_v1(self, hidden: Tensor, alphas: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
        """CifPredictorV2's: a token is a difference of running sums, less what the frames at its ends carry over."""
        total = alphas.cumsum(1, dtype=torch.float64).float()
        whole = total.floor()
        fired = whole > _previous(whole)
        peaks = fired.to(alphas.dtype) + total - whole
        sums = (alphas[..., None] * hidden).cumsum(1)

        counts = fired.cumsum(1)
        tokens = torch.arange(self.tokens, device=hidden.device)
        ends = (counts[:, None] <= tokens[:, None]).sum(2).clamp_max(hidden.size(1) - 1)
        rows = ends[..., None].expand(-1, -1, hidden.size(2))
        reached = sums.gather(1, rows)
        carried = (peaks - peaks.floor()).gather(1, ends)[..., None] * hidden.gather(1, rows)
        embeddings = reached - _previous(reached) + _previous(carried) - carried
        return embeddings * (tokens < counts[:, -1:])[..., None], peaks

    def cif(self, hidden: Tensor, alphas: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
        """CifPredictor's: a frame that fires fills its token up to 1, and gives the rest of its weight to the next."""
        fired = torch.ops.etude.cif_fires(alphas.detach(), float(threshold))
        counts = fired.cumsum(1)
        token_of_frame = _previous(counts)
        peaks = (alphas.cumsum(1, dtype=torch.float64) - token_of_frame).to(alphas.dtype)
        carried = (peaks - 1) * fired
        tokens = torch.arange(self.tokens, device=hidden.device)[:, None]
        shares = (alphas - carried)[:, None] * (token_of_frame[:, None] == tokens)
        shares = shares + carried[:, None] * (counts[:, None] == tokens)
        return (shares * (tokens < counts[:, -1:, None])) @ hidden, peaks


def sampler(
    model: Paraformer,
    encoder_out: Tensor,
    encoder_out_lens: Tensor,
    ys_pad: Tensor,
    ys_pad_lens: Tensor,
    acoustic: Tensor,
    *context: Tensor,
) -> tuple[Tensor, Tensor]:
    """The first pass's scores are not masked as in the original, since only the accuracy reads them, and it masks."""
    real = ys_pad != model.ignore_id
    ids = ys_pad * real
    embeddings = model.decoder.output_layer.weight[ids] if model.share_embedding else model.decoder.embed(ids)
    with torch.no_grad():
        scores = model.decoder(encoder_out, encoder_out_lens, acoustic, ys_pad_lens, *context)[0]
    mistakes = (real & (scores.argmax(2) != ys_pad)).sum(1)
    counts = (mistakes.float() * model.sampling_ratio).long()
    revealed = torch.ops.etude.random_subset(real.sum(1), counts, ys_pad.size(1))
    return torch.where(revealed[..., None], embeddings, acoustic) * real[..., None], scores


def _look_up(ids: Tensor, table: dict[int, int]) -> Tensor:
    """Gives 0 for an id that the table lacks."""
    return ((ids[:, None] == ids.new_tensor(list(table))) * ids.new_tensor(list(table.values()))).sum(1, keepdim=True)


def sense_voice_encode(model: SenseVoiceSmall, speech: Tensor, speech_lengths: Tensor, text: Tensor) -> Any:
    if model.normalize is not None:
        speech, speech_lengths = model.normalize(speech, speech_lengths)
    shown = torch.rand(text.size(0), 1, device=text.device) > _LANGUAGE_DROPOUT
    language = model.embed(_look_up(text[:, 0], model.lid_int_dict) * shown)
    styles = _look_up(text[:, 3], model.textnorm_int_dict)
    torch._assert_async((styles > 0).all(), "The fourth token of each transcript must be <|withitn|> or <|woitn|>.")
    style = model.embed(styles)
    event_and_emotion = model.embed(text.new_tensor([[1, 2]])).repeat(speech.size(0), 1, 1)
    return model.encoder(torch.cat([language, event_and_emotion, style, speech], 1), speech_lengths + 4)


def weighing_by_tokens(forward: Function) -> Function:
    """For a model's forward that takes int() of the batch's number of tokens, which is its weight."""

    def weighed(model: torch.nn.Module, speech: Tensor, speech_lengths: Tensor, text: Tensor, lengths: Tensor) -> Any:
        model.length_normalized_loss = False  # the criterion has its own copy
        try:
            loss, stats, _ = forward(model, speech, speech_lengths, text, lengths)
        finally:
            model.length_normalized_loss = True
        return loss, stats, (lengths + getattr(model, "predictor_bias", 1)).sum()

    return weighed


def stand_ins_for(model: torch.nn.Module) -> StandIns:
    """All that a Paraformer, a SenseVoice or a hybrid model needs."""
    sizes, cif = PaddedSizes(), Cif()
    stand_ins: dict[Function, Function] = {
        nets_utils.make_pad_mask: sizes.make_pad_mask,
        scama.sequence_mask: sizes.sequence_mask,
        sentence_marks.add_sos_eos: add_sos_eos,
        compute_acc.th_accuracy: th_accuracy,
        device_funcs.force_gatherable: force_gatherable,
        LabelSmoothingLoss.forward: label_smoothing,
        CTC.forward: ctc_forward,
        SenseVoiceSmall.encode: sense_voice_encode,
        Paraformer.sampler: sampler,
    }
    for part, pairs in (("encoder", 1), ("decoder", 2)):
        if getattr(model, part, None) is not None:
            forward = type(getattr(model, part)).forward
            stand_ins[forward] = sizes.around(forward, pairs)
    if isinstance(model, Paraformer):
        forward = type(model.predictor).forward
        stand_ins |= {forward: cif.around(forward), cif_predictor.cif_v1: cif.cif_v1, cif_predictor.cif: cif.cif}
        stand_ins[bicif_predictor.cif] = cif.cif
    elif model.length_normalized_loss:
        stand_ins[type(model).forward] = weighing_by_tokens(type(model).forward)
    return stand_ins
