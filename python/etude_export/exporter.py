"""The export of a model: trace each graph, write the file, and check what was written."""

import dataclasses
import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from . import attributes, term_weights
from .archive import Archive, check_storable
from .batches import Batch, Example, batched_inputs, name_inputs, parameter_names, single_rows
from .check import Check, ModelFailure
from .decoding import Decoder, DecodingGraphs, trace_decoder
from .decoding_check import check_decoder
from .described import describe
from .description import Description
from .divisors import add_missing_weight
from .errors import ExportError, refusal
from .graph_json import SerializedGraph, serialize_graph
from .guards import ONE_FORMULA
from .python_state import rehearse
from .ranges import admit_small_sizes, input_ranges
from .rounding import rounding_of
from .size_conditions import Gap, with_conditions
from .split_check import check_split
from .stand_ins import Patcher, StandIns
from .steps import Graph, Step, weight_name
from .tracing import Trace, trace
from .trained_scores import check_trained_scores

_METADATA_VERSION = 1


@dataclasses.dataclass(frozen=True)
class ExportReport:
    """What a file takes and gives. Print it to see."""

    path: Path
    inputs: dict[str, str]
    """The sizes that each input may have, such as "[1.., 2..5000, 80]"."""
    outputs: list[str]
    graphs: list[str]
    batches_checked: int
    notes: list[str]

    def __str__(self) -> str:
        return "\n".join(
            [
                f"Wrote {self.path}, which equals the model on {self.batches_checked} batches.",
                f"  graphs:  {', '.join(self.graphs)}",
                f"  inputs:  {', '.join(f'{name} {sizes}' for name, sizes in self.inputs.items())}",
                f"  outputs: {', '.join(self.outputs)}",
                *self.notes,
            ]
        )


def _parts_named(model: torch.nn.Module, names: Collection[str]) -> tuple[torch.nn.Module, ...]:
    parts = dict(model.named_modules(remove_duplicate=False))
    names = [names] if isinstance(names, str) else names
    for name in names:
        if name not in parts:
            raise ExportError(f"keep_in_eval names '{name}', which is none of the model's named_modules().")
    return tuple(parts[name] for name in names)


def _refuse_unclear_modes(training: Graph) -> None:
    """A model in training mode may have a part in evaluation mode on purpose, or only since it was loaded so."""
    evaluating = {name: part for name, part in training.model.named_modules() if not part.training}
    if not training.model.training:
        return
    with training.prepared():
        switched = [name for name, part in evaluating.items() if part.training]
    if outermost := [name for name in switched if name.rpartition(".")[0] not in switched]:
        raise ExportError(
            f"The model is in training mode, but its part '{outermost[0]}' is in evaluation mode. If it is to train "
            f"like the rest, call model.train() first. If it is to stay so, pass keep_in_eval={outermost}."
        )


def _plan(
    model: torch.nn.Module,
    step: Step | None,
    others: Mapping[str, Step],
    by_keyword: bool,
    inputs: tuple[str, ...],
    keep_in_eval: Collection[str],
    reserved: Sequence[str],
) -> list[Graph]:
    step = step or (lambda model, /, *args, **kwargs: model(*args, **kwargs))
    graphs = [
        Graph("model", model, step, True, by_keyword, inputs, _parts_named(model, keep_in_eval)),
        Graph("eval", model, step, False, by_keyword, inputs),
    ]
    _refuse_unclear_modes(graphs[0])
    taken = [graph.name for graph in graphs] + [term_weights.graph_name(graph.name) for graph in graphs]
    taken += reserved
    for name, other in others.items():
        if name in taken or not (name.isidentifier() and name.isascii()):
            raise ExportError(
                f"A further graph cannot be called '{name}'. Use an identifier other than {', '.join(taken)}."
            )
        wanted = tuple(parameter_names(other)[1:])
        if not wanted or not set(wanted) <= set(inputs):
            raise ExportError(
                f"The function for the graph '{name}' takes ({', '.join(wanted)}) after the model. Name its "
                f"parameters after the batches' inputs: {', '.join(inputs)}."
            )
        graphs.append(Graph(name, model, other, False, False, wanted))
    return graphs


def _describe_outputs(training: Trace, evaluation: Trace) -> dict[str, Any]:
    outputs = training.outputs
    if list(outputs) != list(evaluation.outputs):
        raise ExportError(
            f"The model returns {', '.join(outputs)} in training, but {', '.join(evaluation.outputs)} in evaluation. "
            "Pass a step function that returns the same outputs in both modes."
        )
    if training.scales != evaluation.scales:
        raise ExportError(
            f"The terms have the scales {training.scales} in training, but {evaluation.scales} in evaluation. Return "
            "the same terms with the same scales in both modes."
        )
    terms = [{"name": name, "weight": weight_name(name), "scale": scale} for name, scale in training.scales.items()]
    others = ("loss", "weight", *map(weight_name, training.scales))
    return {
        "outputs": list(outputs),
        "loss": "loss" if "loss" in outputs else None,
        "weight": "weight" if "weight" in outputs else None,
        "stats": [name for name, rank in outputs.items() if rank == 0 and name not in others],
    } | ({"terms": terms} if terms else {})


def _weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and persistent buffers, in the order of the state dict and under the names of their modules."""
    weights = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                weights[f"{path}.{name}" if path else name] = tensor
    return weights


@dataclasses.dataclass(frozen=True)
class _Draft:
    """The file under a temporary name, until it has passed its checks."""

    path: Path
    graphs: list[tuple[Check, SerializedGraph]]
    weights: dict[str, torch.Tensor]
    metadata: dict[str, Any]
    files: Mapping[str, bytes]
    decoding: DecodingGraphs | None

    def write(self, training: Sequence[Batch], evaluation: Sequence[Batch]) -> Archive:
        """Writes it with ranges that admit these batches in each mode, and gives what is read back."""
        programs, constants = {}, {}
        for check, graph in self.graphs:
            batches = training if check.graph.training else evaluation
            programs[check.graph.name] = admit_small_sizes(graph.program, list(map(check.graph.select, batches)))
            constants[check.graph.name] = graph.constants
            if check.scales:
                name = term_weights.graph_name(check.graph.name)
                part = term_weights.cut_out(graph, list(map(check.outputs.index, check.weight_outputs)))
                # A program may repeat a lone row for a graph that needs two, and still has to weigh that row.
                programs[name] = admit_small_sizes(part.program, [*batches, *single_rows(batches)])
                constants[name] = part.constants
        metadata = self.metadata | {
            "min_batch": 1 if _has_batch_of_one(training) else 2,
            "min_eval_batch": 1 if _has_batch_of_one(evaluation) else 2,
        }
        if self.decoding:
            metadata["decoding"] = self.decoding.metadata
            for name, graph in self.decoding.graphs.items():
                programs[name], constants[name] = graph.program, graph.constants
        Archive(programs, self.weights, constants, metadata, self.files).write(self.path)
        return Archive.read(self.path)

    def check(self, archive: Archive, batches: Sequence[Batch], training: bool) -> None:
        for check, _ in self.graphs:
            for batch in batches if check.graph.training == training else ():
                check.run(archive, batch)

    def failure_on_one_row(self, archive: Archive, rows: Sequence[Batch], training: bool) -> ExportError | None:
        failure = None
        for row in rows:
            try:
                self.check(archive, [row], training)
                return None
            except ModelFailure as error:  # a model may take only the row that has no padding
                failure = error
            except ExportError as error:
                return error
        return failure


def _has_batch_of_one(batches: Sequence[Batch]) -> bool:
    return any(batch[name].size(0) == 1 for name in batched_inputs(batches) for batch in batches)


def _write_and_check(draft: _Draft, batches: list[Batch]) -> tuple[Archive, int, list[str]]:
    """Gives the file's contents, the number of batches checked, and notes on what the file does not take."""
    rows = [] if _has_batch_of_one(batches) else list(single_rows(batches))
    archive = draft.write(batches + rows[:1], batches + rows[:1])
    admitted, notes = [], []
    for training in (True, False):
        draft.check(archive, batches, training)
        failure = draft.failure_on_one_row(archive, rows, training)
        admitted.append(batches if failure else batches + rows[:1])
        if failure:
            reason = str(failure).rpartition("\n")[0] if isinstance(failure, ModelFailure) else str(failure)
            notes.append(f"The file refuses a batch of one in {'training' if training else 'evaluation'}. {reason}")
    return draft.write(*admitted) if notes else archive, min(map(len, admitted)), notes


def _trace_all(
    planned: list[Graph], batches: list[Batch], decoder: Decoder | None, custom_operators: Collection[str]
) -> tuple[dict[str, Trace], DecodingGraphs | None, ExportError | None]:
    """Gives the traces of the graphs that are not cut out of the decoder's, and the decoder's graphs or their error."""
    traces: dict[str, Trace] = {}

    def add_traces(graphs: list[Graph]) -> None:
        for graph in graphs:
            selected = [graph.select(batch) for batch in batches]
            assigned = rehearse(graph, min(selected, key=lambda batch: sum(x.numel() for x in batch.values())))
            traces[graph.name] = trace(graph, selected, assigned)

    add_traces(planned[:2])
    decoding, failure = None, None
    try:
        decoding = trace_decoder(planned[0].model, decoder, batches, custom_operators) if decoder else None
    except ExportError as error:  # the model can still be trained
        failure = error
    add_traces([graph for graph in planned[2:] if not (decoding and graph.name in decoding.parts)])
    return traces, decoding, failure


def _narrow(graphs: list[tuple[Check, SerializedGraph]], takes_any_length: bool) -> list[Gap]:
    """Narrows the graphs' ranges to what the graphs assert, and gives the gaps in those ranges."""
    gaps: list[Gap] = []
    for place, (check, graph) in enumerate(graphs):
        program, own = with_conditions(graph.program, check.guards, check.graph.inputs)
        graphs[place] = check, dataclasses.replace(graph, program=program)
        gaps += own
    for gap in gaps:
        if takes_any_length and gap.is_of_one_size:
            problem = f"The trace holds only where {gap.condition}, but a batch of speech may have {gap.example}."
            raise refusal(problem, gap.line, ONE_FORMULA)
    return list(dict.fromkeys(gaps))


def _check_weights(
    evaluation: Trace, batches: list[Batch], found_weight: str | None, splittable: bool, rounding: float
) -> list[str]:
    """Gives notes on how the loss is weighed."""
    notes = []
    if found_weight or not (evaluation.scales or "weight" in evaluation.outputs):
        count = found_weight or f"{next(iter(batches[0]))}.size(0)"
        notes.append(f"The step returns no weight, so the loss counts as a mean over {count}.")
    if not splittable:
        notes.append("The loss is not splittable, so an update is the weighted mean of its batches' own gradients.")
    elif not check_split(evaluation, batches, rounding):
        notes.append("No batch could be split into rows, so the weight was compared only with the loss's operators.")
    return notes


def check_destination(path: Path) -> None:
    """Raises before the work is done if the file could not be written."""
    if path.is_dir() or not path.parent.is_dir():
        raise ExportError(f"Cannot write {path}. Name a file in a folder that exists.")


def export(
    model: torch.nn.Module,
    path: str | os.PathLike[str],
    batches: Sequence[Example] | None = None,
    *,
    step: Step | None = None,
    stand_ins: StandIns | None = None,
    keep_in_eval: Collection[str] = (),
    graphs: Mapping[str, Step] | None = None,
    custom_operators: Collection[str] = (),
    recipe: Mapping[str, Any] | None = None,
    files: Mapping[str, bytes] | None = None,
    splittable: bool = True,
    decoder: Decoder | None = None,
    description: Description | None = None,
) -> ExportReport:
    """Writes a model's training and evaluation graphs and its weights to a file for etude::load_exported.

    The file appears only if its outputs, gradients and buffers equal the model's on every batch and in both modes.
    The model is left as it was.

    Args:
        model: Any module on the CPU.
        path: The file to write, by convention with the suffix .pt2.
        batches: Two or more tuples or dicts of tensors. A size that differs between them is free in the file, and any
            other is fixed. With a description, they may be left out.
        step: Called as step(model, *batch), or step(model, **batch) for dicts. Without it, the model itself is called.
            It returns the loss; or a dict with "loss", perhaps "weight", and further scalars as stats; or
            (loss, stats, weight); or any other tensors, for a loss that is computed in C++. A loss whose parts are
            means over different things is returned as one Term for each part, in the dict or among the stats.
        stand_ins: From a function or method that cannot be exported to one that can and gives the same results.
        keep_in_eval: The names of submodules that stay in evaluation mode in training, such as a frozen encoder.
        graphs: Further graphs in evaluation mode, by name. Each function takes the model and some inputs by name.
        custom_operators: Operators such as "mylib::loss" that the C++ program registers and lists for load_exported.
        recipe: JSON for a program of your own, which finds it in the file's metadata.
        files: Files to carry along, by name.
        splittable: Whether split batches must give the update of the joined batch. Pass False for a loss whose rows
            depend on each other, such as a contrastive loss.
        decoder: What the graphs `encode` and `decode` are made from. If they cannot be made, or differ from the model's
            own inference, the file lacks them and the report says why.
        description: How etude-asr and etude::Recognizer feed a speech model and decode with it. It brings its
            own graphs, decoder and files.

    Raises:
        ExportError: With what to change, and the model's line where it is known.
    """
    if not isinstance(model, torch.nn.Module):
        raise ExportError(f"The first argument must be a torch.nn.Module, and is of type {type(model).__name__}.")
    path, described = Path(path), None
    check_destination(path)
    if description is not None:
        with attributes.restored(model):
            described = describe(model, description, batches, files or {})
        if decoder is not None or "ctc" in (graphs or {}):
            raise ExportError("With a description, give `ctc` and `decoder` in the description.")
        batches, decoder, files = described.batches, described.decoder, described.files
        graphs = described.graphs | dict(graphs or {})
    batches = list(batches or ())
    for name in files or {}:
        if name in ("", ".", "..") or "/" in name or "\\" in name:
            raise ExportError(f"'{name}' in files must be a plain file name, without a folder.")
    weights = _weights(model)
    check_storable(weights)
    named = name_inputs(batches, parameter_names(step)[1:] if step else parameter_names(model.forward))
    by_keyword, reserved = isinstance(batches[0], Mapping), ["encode", "decode"] if decoder else []
    planned = _plan(model, step, graphs or {}, by_keyword, tuple(named[0]), keep_in_eval, reserved)

    with attributes.restored(model):
        with Patcher(model, stand_ins or {}).applied():
            traces, decoding, decoder_error = _trace_all(planned, named, decoder, custom_operators)
        traces["model"], traces["eval"], found_weight = add_missing_weight(traces["model"], traces["eval"])
        serialized = []
        for graph in planned:
            if decoding and graph.name in decoding.parts:
                serialized.append(decoding.part(graph))
                continue
            traced = traces[graph.name]
            written = serialize_graph(graph, traced, custom_operators)
            check_storable(written.constants)
            scales = traced.scales if graph.name in ("model", "eval") else {}
            check = Check(graph, list(traced.outputs), scales, traced.guards, written.lines, traced.skipped_layers)
            serialized.append((check, written))
        gaps = _narrow(serialized, takes_any_length=described is not None)
        metadata: dict[str, Any] = {"version": _METADATA_VERSION, "inputs": list(named[0])}
        metadata |= _describe_outputs(traces["model"], traces["eval"])
        if recipe is not None:
            metadata["recipe"] = dict(recipe)
        if described:
            described.check_loss(traces["model"])
            metadata["description"] = described.json
        if decoding:
            try:
                decoding = check_decoder(decoding, weights, named)
            except ExportError as error:
                decoding, decoder_error = None, error
        # A toolkit can still decode with the trained weights. Otherwise the run would be scored in another way.
        if decoder_error and description and not description.toolkit:
            raise ExportError(f"The decoder's graphs cannot be made. {decoder_error}") from decoder_error
        if described and decoding and decoding.decoder.as_trained:
            # The step alone may run under autocast.
            rounding = max(rounding_of(each.program) for each in (serialized[1][1], *decoding.graphs.values()))
            check_trained_scores(planned[1], described.description, decoding.decoder, named[0], rounding)

        try:
            with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
                draft = _Draft(Path(folder) / path.name, serialized, weights, metadata, files or {}, decoding)
                archive, checked, notes = _write_and_check(draft, named)
                if metadata["loss"]:
                    rounding = rounding_of(archive.programs["eval"])
                    notes += _check_weights(traces["eval"], named, found_weight, splittable, rounding)
                draft.path.replace(path)
        except OSError as error:
            raise ExportError(f"Cannot write {path}: {error.strerror}.") from error
    ranges = input_ranges(archive.programs["model"], metadata["inputs"])
    inputs = {name: f"[{', '.join(map(str, sizes))}]" for name, sizes in ranges.items()}
    if terms := [f"{term['scale']:g} x {term['name']}" for term in metadata.get("terms", [])]:
        notes.insert(0, f"  loss:    {' + '.join(terms)}")
    names = [*(graph.name for graph in planned), *(decoding.graphs if decoding else ())]
    if decoder_error:
        notes.append(f"The file has no graphs for its decoder. {str(decoder_error).splitlines()[0]}")
    return ExportReport(path, inputs, metadata["outputs"], names, checked, [*notes, *map(str, gaps)])
