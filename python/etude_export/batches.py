"""The example batches: what their inputs are called, and which of their sizes are free."""

import inspect
import keyword
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from .errors import ExportError

Batch = dict[str, Tensor]
Example: TypeAlias = Mapping[str, Tensor] | Sequence[Tensor] | Tensor


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """The names of the parameters that a function takes by position."""
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def name_inputs(examples: Sequence[Example], names: Sequence[str]) -> list[Batch]:
    """Turns the examples into dicts, and checks that they fit together. `names` are for inputs given by position."""
    batches = []
    for index, example in enumerate(examples):
        if isinstance(example, Mapping):
            batch = dict(example)
        elif isinstance(example, Tensor | tuple | list):
            inputs = [example] if isinstance(example, Tensor) else example
            batch = {names[i] if i < len(names) else f"input_{i}": value for i, value in enumerate(inputs)}
        else:
            raise ExportError(f"Batch {index} is of type {type(example).__name__}. Give a tuple or a dict of tensors.")
        for name, value in batch.items():
            if not str(name).isidentifier() or keyword.iskeyword(name) or name == "self":
                raise ExportError(f"'{name}' in batch {index} cannot be the name of a parameter. Rename it.")
            if not isinstance(value, Tensor):
                raise ExportError(
                    f"'{name}' in batch {index} is of type {type(value).__name__}, and a file's inputs are tensors. "
                    "Make it a tensor, or take it out of the batch and pass it to the model in a step function."
                )
            if value.device.type != "cpu":
                raise ExportError(f"'{name}' in batch {index} is on {value.device}. Move the batches to the CPU.")
        batches.append(batch)
    if len(batches) < 2 or not batches[0] or not free_dimensions(_check_alike(batches)):
        raise ExportError(
            "Give at least two batches that differ in batch size and in every length. A size that is the same in all "
            "of them is fixed in the file."
        )
    return [{name: batch[name] for name in batches[0]} for batch in batches]


def _check_alike(batches: list[Batch]) -> list[Batch]:
    def form(batch: Batch) -> str:
        return ", ".join(f"{name} ({batch[name].dim()}-D {batch[name].dtype})" for name in sorted(batch))

    for index, batch in enumerate(batches):
        if form(batch) != form(batches[0]):
            raise ExportError(
                f"Batch {index} has {form(batch)}, but batch 0 has {form(batches[0])}. Only the sizes may differ."
            )
    return batches


def free_dimensions(batches: Sequence[Batch]) -> list[tuple[str, int]]:
    """The inputs and dimensions whose size differs between the batches."""
    return [
        (name, dim)
        for name, value in batches[0].items()
        for dim in range(value.dim())
        if any(batch[name].size(dim) != value.size(dim) for batch in batches)
    ]


def batched_inputs(batches: Sequence[Batch]) -> list[str]:
    """The inputs whose first dimension is the batch size, which the first input with a free one defines."""
    names = [name for name, dim in free_dimensions(batches) if dim == 0]
    return [name for name in names if all(batch[name].size(0) == batch[names[0]].size(0) for batch in batches)]


def batch_to_trace(batches: Sequence[Batch]) -> Batch:
    """The first batch with no free size under 2. torch.export makes constants of sizes 0 and 1."""
    free = free_dimensions(batches)
    for batch in batches:
        if all(batch[name].size(dim) > 1 for name, dim in free):
            return batch
    raise ExportError("Each batch has a free size of 0 or 1. Add one whose batch size and lengths are 2 or more.")


def single_rows(batches: Sequence[Batch]) -> Iterator[Batch]:
    """Each row of the first batch, as a batch of one."""
    names, batch = batched_inputs(batches), batches[0]
    for row in range(batch[names[0]].size(0) if names else 0):
        yield {name: value[row : row + 1] if name in names else value for name, value in batch.items()}


def fresh(batch: Batch) -> Batch:
    """A copy to hand to a model, since some write to their inputs."""
    return {name: value.detach().contiguous().clone() for name, value in batch.items()}


def describe(batch: Batch) -> str:
    """The shapes of a batch, for a message."""
    return ", ".join(f"{name} {list(value.shape)}" for name, value in batch.items())
