"""etude's own operators, which the C++ loader also registers, and PyTorch's operators that need help to export."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import statically_known_true

_NO_REDUCTION, _MEAN = 0, 1


def _ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int, zero_infinity: bool
) -> Tensor:
    if is_fake(log_probs):  # tracing needs only the shape, and that it depends on log_probs
        return log_probs.sum((0, 2))
    return torch.ops.aten.ctc_loss.Tensor(
        log_probs, targets, input_lengths, target_lengths, blank, _NO_REDUCTION, zero_infinity
    )


def _random_subset(lengths: Tensor, counts: Tensor, size: int) -> Tensor:
    chosen = torch.zeros(lengths.size(0), size, dtype=torch.bool)
    for row, length, count in zip(chosen, lengths.tolist(), counts.tolist(), strict=True):
        if count > 0:
            row[torch.randperm(length)[:count]] = True
    return chosen.to(lengths.device)


def _randint(low: Tensor, high: Tensor) -> Tensor:
    return torch.randint(int(low), int(high), (), device=high.device) if high > low else low.clone()


def are_sizes_alike(first: int | torch.SymInt, second: int | torch.SymInt) -> bool:
    """Whether two sizes are equal for the traced batch. It assumes nothing about other batches."""
    one, other = (size.node.hint if isinstance(size, torch.SymInt) else size for size in (first, second))
    return statically_known_true(first == second) or (one is not None and one == other)


def _merged_shapes(_: Tensor, if_true: list[Tensor], if_false: list[Tensor]) -> list[Tensor]:
    """A size in which a branch's two ways differ is known only when the graph runs."""

    def merged(first: int, second: int) -> Any:
        return first if are_sizes_alike(first, second) else torch.library.get_ctx().new_dynamic_size(min=1)

    return [a.new_empty(list(map(merged, a.shape, b.shape))) for a, b in zip(if_true, if_false, strict=True)]


def _cif_fires(alphas: Tensor, threshold: float) -> Tensor:
    level = alphas.new_zeros(alphas.size(0))
    fires = torch.empty_like(alphas, dtype=torch.bool)
    for frame in range(alphas.size(1)):
        level += alphas[:, frame]
        fires[:, frame] = level >= threshold
        level -= fires[:, frame].to(level.dtype)
    return fires


_library = torch.library.Library("etude", "DEF")
_library.define(
    "ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank, "
    "bool zero_infinity) -> Tensor"
)
_library.define(
    "random_subset(Tensor lengths, Tensor counts, SymInt size) -> Tensor", tags=[torch.Tag.nondeterministic_seeded]
)
_library.define("cif_fires(Tensor alphas, float threshold) -> Tensor")
_library.define("randint(Tensor low, Tensor high) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
_library.impl("randint", _randint, "CompositeExplicitAutograd")
_library.impl("randint", lambda low, _: torch.empty_like(low), "Meta")
_library.impl("ctc_loss", _ctc_loss, "CompositeImplicitAutograd")
_library.impl("random_subset", _random_subset, "CompositeExplicitAutograd")
_library.impl("cif_fires", _cif_fires, "CompositeExplicitAutograd")
_library.impl(
    "random_subset", lambda lengths, _, size: lengths.new_empty(lengths.size(0), size, dtype=torch.bool), "Meta"
)
_library.impl("cif_fires", lambda alphas, _: torch.empty_like(alphas, dtype=torch.bool), "Meta")

# Only a trace has these three marks. A file has torch.cond in their place.
for _mark in ("begin_branch", "else_branch"):
    _library.define(f"{_mark}(Tensor condition) -> Tensor")
    _library.impl(_mark, torch.clone, "CompositeExplicitAutograd")
_library.define("end_branch(Tensor condition, Tensor[] if_true, Tensor[] if_false) -> Tensor[]")
torch.library.register_fake("etude::end_branch", _merged_shapes, lib=_library)

own = torch.ops.etude


def _exportable_ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    """Takes the place of torch.ctc_loss, whose shapes depend on the values of the lengths."""

    def as_tensor(lengths: Tensor | Sequence[int]) -> Tensor:
        if isinstance(lengths, Tensor):
            return lengths
        return torch.stack([torch.as_tensor(length) for length in lengths])

    frames, tokens = as_tensor(input_lengths), as_tensor(target_lengths)
    if log_probs.dim() == 2:
        batch = log_probs[:, None], targets.reshape(1, -1), frames.reshape(1), tokens.reshape(1)
        return _exportable_ctc_loss(*batch, blank, reduction, zero_infinity).reshape(())
    losses = torch.ops.etude.ctc_loss(log_probs, targets, frames, tokens, blank, zero_infinity)
    if reduction == _MEAN:
        return (losses / tokens.clamp_min(1)).mean()
    return losses if reduction == _NO_REDUCTION else losses.sum()


def _recurrent_shapes(sequence: Tensor, state: Any, weights: list[Tensor], *options: Any) -> tuple[Tensor, ...]:
    """The shapes of a recurrent layer's results. PyTorch finds them with a loop, which fixes the number of frames."""
    states = list(state) if isinstance(state, list | tuple) else [state]
    *_, bidirectional, batch_first = options
    width = states[0].size(2) * (2 if bidirectional else 1)
    time, batch = (1, 0) if batch_first else (0, 1)
    tracked = weights[0].sum() + sequence.sum()  # so that the results require a gradient when the real ones do
    output = sequence.new_empty(sequence.size(time), sequence.size(batch), width) + tracked
    return output.transpose(0, 1) if batch_first else output, *(part + tracked for part in states)


def _said_to_be_causal(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    return bool(is_causal)


@contextlib.contextmanager
def exportable_operators() -> Iterator[None]:
    """Within it, CTC's loss, the recurrent layers and nn.Transformer can be traced with free sizes."""
    aten, keys = torch.ops.aten, torch._C.DispatchKey
    recurrent = [aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input]
    shapes = dict.fromkeys([keys.CompositeImplicitAutograd, keys.Autograd], _recurrent_shapes)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch, "ctc_loss", _exportable_ctc_loss))
        # nn.Transformer compares a mask's values with a causal one's, only to choose a kernel.
        stack.enter_context(mock.patch.object(nn.modules.transformer, "_detect_is_causal_mask", _said_to_be_causal))
        for operator in recurrent:
            stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(operator.py_kernels, shapes))
            operator._dispatch_cache.clear()
        yield
