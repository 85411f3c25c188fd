"""The steps, the most valuable first."""

import importlib.util
import json
import os
import re
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import kernels
from payload import Payload
from runner import Commands, Figures, Part, PartError, Step

# In seconds. The first two add up to under ten minutes, and so do the next four.
LIMITS = {
    "update": 60,
    "table": 510,
    "tests": 120,
    "demo": 270,
    "ranks": 120,
    "profile": 60,
    "losses": 240,
    "paraformer": 570,
}

ETUDE = "etude, bf16 weights, graphs"
# Greedy decoding gives about 3.8% on the CPU, and the test set leaves each uncertain by about a point.
MAX_CER = 5.9
PRECISIONS = {
    "bf16 with graphs": [
        "++train_conf.use_bf16=true",
        "++graphed=true",
        "++dataset_conf.num_shapes=24",
        "++train_conf.graphs.check_interval=100",
    ],
    "fp32": [],
    "fp16": ["++train_conf.use_fp16=true"],
}
# A CPU without 16-bit instructions is slow in those, so only fp32 trains for long enough to learn something.
REHEARSED_UPDATES = {"bf16 with graphs": 10, "fp32": 1500, "fp16": 10}


@dataclass(frozen=True)
class Target:
    """etude is to be `ratio` times as fast as the fastest of `peers`, in real frames per second."""

    workload: str
    peers: tuple[str, ...]
    ratio: float
    # Of the step's time.
    share: float
    rounds: int = 5
    # Timed too, and not judged.
    others: tuple[str, ...] = ()


TARGETS = {
    "16 x 400": Target("16x400", ("FunASR",), 5, share=0.2),
    "50 x 500": Target("50x500", ("FunASR",), 2.6, share=0.2),
    "lengths of 2 to 15 s": Target("corpus-rounded", ("FunASR", "FunASR, least padding"), 2, share=0.45, rounds=3),
    "200 x 500": Target("200x500", ("FunASR",), 1.05, share=0.2),
    # Apart and last, since compiling takes minutes.
    "50 x 500 against torch.compile": Target("50x500", ("torch.compile",), 1, share=1),
}
# Most of its time goes to the export.
PARAFORMER = Target("paraformer-large", ("FunASR",), 1.25, share=1, rounds=3, others=("etude",))
LOSSES = ("linear-ctc", "rnnt", "pruned-rnnt", "ctc", "linear-ctc-large")


def summarize(target: Target, figures: Figures) -> None:
    """Adds a line on the contenders that have finished, and the ratio if all have."""
    timed = {name: result for name, result in figures["contenders"].items() if "median_ms" in result}
    short = {} if target.others else {ETUDE: "etude"}
    figures["summary"] = ", ".join(f"{short.get(n, n)} {r['median_ms']:.1f} ms" for n, r in timed.items())
    if timed.keys() >= {ETUDE, *target.peers}:
        ratio = timed[ETUDE]["frames_per_second"] / max(timed[name]["frames_per_second"] for name in target.peers)
        figures.update(ratio=ratio, target=target.ratio, summary=f"{ratio:.2f}x; {figures['summary']}")


@dataclass(frozen=True)
class Steps:
    """A method for each name in LIMITS. On the CPU they are a rehearsal: the same commands at small sizes."""

    payload: Payload
    device: str
    scratch: Path

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def update(self, step: Step) -> None:
        self.run_tests(step, "[first-update]", at_once=1)

    def table(self, step: Step) -> None:
        step.run([Part(name, partial(self.race, target), target.share) for name, target in TARGETS.items()])

    def tests(self, step: Step) -> None:
        self.run_tests(step, "[gpu],[device],[graphs]", at_once=min(6, os.cpu_count() or 1))

    def demo(self, step: Step) -> None:
        asr = self.payload.programs / "etude-asr"
        if self.payload.an4 is None or not (self.payload.build or asr.exists()):
            raise PartError("skipped", "it needs ETUDE_AN4_DIR, and a build with libsndfile")
        step.commands("demo").run(asr, "prepare", "an4", self.payload.an4, self.scratch / "data")
        step.run([Part("bf16 with graphs", partial(self.train, "bf16 with graphs"), share=0.6)])
        step.run([Part(name, partial(self.train, name)) for name in ("fp32", "fp16")], at_once=2)

    def ranks(self, step: Step) -> None:
        self.run_tests(step, "[two-ranks]", at_once=2)

    def profile(self, step: Step) -> None:
        step.run([Part("50 x 500", self.trace)])

    def losses(self, step: Step) -> None:
        step.run([Part(name, partial(self.time_loss, name), share=0.5) for name in LOSSES])

    def paraformer(self, step: Step) -> None:
        if not self.payload.has_peers:
            raise PartError("skipped", "the export needs FunASR: set ETUDE_PYTHON to a Python with funasr")
        step.run([Part("Paraformer-large", partial(self.race, PARAFORMER))])

    def run_tests(self, step: Step, tags: str, at_once: int) -> None:
        """Each has a process of its own, since one CUDA error would fail all that came after it."""
        program = self.payload.programs / "etude-gpu-tests"
        listing = step.commands(step.name).run(program, tags, "--list-tests", "--order", "decl", "--reporter", "xml")
        cases = {case.findtext("Name", ""): case.findtext("Tags", "") for case in ElementTree.fromstring(listing)}
        if not cases:
            raise PartError("failed", f"{program.name} has no test tagged {tags}")

        def run_test(name: str, commands: Commands, _: Figures) -> None:
            if not self.on_gpu and "[gpu]" in cases[name]:
                raise PartError("skipped", "it needs a GPU")
            commands.run(program, re.sub(r"([\\,\[\]*~\"])", r"\\\1", name))

        share = 1 if len(cases) == 1 else 0.6
        step.run([Part(name, partial(run_test, name), share) for name in cases], at_once)

    def bench(self, workload: str, contenders: list[str], rounds: int) -> list[str | Path]:
        command: list[str | Path] = [self.payload.programs / "etude-bench", workload, "--json", "--device", self.device]
        command += ["--rounds", str(rounds)] if self.on_gpu else ["--rounds", "1", "--small"]
        if self.payload.has_peers:
            command += ["--python", sys.executable, "--peers", self.payload.root / "examples/bench/peers.py"]
        return command + [word for name in contenders for word in ("--only", name)]

    def race(self, target: Target, commands: Commands, figures: Figures) -> None:
        peers = target.peers if self.payload.has_peers else ()
        try:
            figures["contenders"] = json.loads(
                commands.run(*self.bench(target.workload, [ETUDE, *target.others, *peers], target.rounds))
            )[target.workload]
        except PartError as error:
            if error.stdout:  # a contender has failed or its loss is off, but there are figures
                figures["contenders"] = json.loads(error.stdout)[target.workload]
                summarize(target, figures)
            raise
        summarize(target, figures)
        if not peers:
            raise PartError("skipped", "there is no ratio without the peers: set ETUDE_PYTHON to one with funasr")
        if self.on_gpu and figures["ratio"] < target.ratio:
            raise PartError("missed its target", f"the target is {target.ratio}x")

    def time_loss(self, name: str, commands: Commands, figures: Figures) -> None:
        """No target is judged. The bench fails if a peer's loss differs, and leaves torchaudio out if it is missing."""
        command: list[str | Path] = [self.payload.programs / "etude-bench", name, "--json", "--device", self.device]
        command += ["--rounds", "5" if self.on_gpu else "1"]
        if importlib.util.find_spec("torch"):
            command += ["--python", sys.executable, "--peers", self.payload.root / "examples/bench/peers.py"]
        figures["contenders"] = json.loads(commands.run(*command))[name]
        figures["summary"] = ", ".join(f"{n} {r['median_ms']:.2f} ms" for n, r in figures["contenders"].items())

    def train(self, precision: str, commands: Commands, figures: Figures) -> None:
        asr, data, out = self.payload.programs / "etude-asr", self.scratch / "data", self.scratch / precision
        overrides = [
            f"++device={self.device}",
            f"++output_dir={json.dumps(str(out))}",
            f"++train_data_set_list={json.dumps(str(data / 'train.jsonl'))}",
            f"++valid_data_set_list={json.dumps(str(data / 'dev.jsonl'))}",
            *PRECISIONS[precision],
            # The batches are the same with any number of workers.
            "++dataset_conf.num_workers=4"
            if self.on_gpu
            else f"++train_conf.max_update={REHEARSED_UPDATES[precision]}",
        ]
        commands.run(asr, "train", "--config", self.payload.root / "examples/asr/conf/an4.yaml", *overrides)
        summary = json.loads((out / "summary.json").read_text())
        figures.update(
            {key: summary[key] for key in ("updates", "skipped_updates")}, training_seconds=summary["seconds"]
        )
        (average,) = out.glob("model.pt.avg*")
        scores = json.loads(
            commands.run(asr, "decode", "--model-dir", out, "--weights", average, "--json", data / "test.jsonl")
        )
        figures.update(cer=scores["cer"], wer=scores["wer"])
        figures["summary"] = (
            f"CER {scores['cer']:.2f}%, WER {scores['wer']:.2f}% on AN4's test set, after {summary['updates']} updates"
        )
        if self.on_gpu and scores["cer"] > MAX_CER:
            raise PartError("missed its target", f"the target is a CER of at most {MAX_CER}%")

    def trace(self, commands: Commands, figures: Figures) -> None:
        path = self.scratch / "trace.json"
        commands.run(*self.bench("50x500", [ETUDE], rounds=1), "--trace", path)
        figures.update(kernels.kernel_table(json.loads(path.read_text()), self.on_gpu))
        figures["summary"] = kernels.as_text(figures, rows=12)
