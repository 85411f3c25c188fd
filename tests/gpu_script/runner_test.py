"""`scripts/gpu.sh run` on stand-ins for the programs, which pass, crash or hang as each test says."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "scripts/gpu"))

import kernels  # noqa: E402

STAND_IN = """
import json, os, signal, subprocess, sys, time
from pathlib import Path

words = sys.argv[1:]
faults = json.loads(os.environ["FAULTS"])
if "--list-tests" in words:
    cases = "".join(f"<TestCase><Name>{words[0]} {n}</Name><Tags>{words[0]}</Tags></TestCase>" for n in "ab")
    sys.exit(print(f"<MatchingTests>{cases}</MatchingTests>"))
print("started", file=sys.stderr, flush=True)
fault = next((fault for word, fault in faults.items() if word in " ".join(words).replace("\\\\", "")), None)
if fault == "crash":
    os.kill(os.getpid(), signal.SIGKILL)
if fault == "hang":
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
    Path(os.environ["PID_FILE"]).write_text(str(child.pid))
    time.sleep(120)
if fault == "babble":
    sys.exit(print("no JSON"))
if "--only" in words:
    names = [words[i + 1] for i, word in enumerate(words) if word == "--only"]
    speeds = {name: 3 if name.startswith("etude") else 1 for name in names}
    print(json.dumps({words[0]: {n: {"median_ms": 6 / s, "frames_per_second": s} for n, s in speeds.items()}}))
if fault == "wrong loss":
    sys.exit("the loss is over 2% off")
"""


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rsplit(")", 1)[1].split()[0] != "Z"


class RunTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        for name in ("etude-bench", "etude-gpu-tests", "nvidia-smi"):
            (self.folder / name).write_text(f"#!{sys.executable}\n{STAND_IN}")
            (self.folder / name).chmod(0o755)
        for module in ("torch", "funasr"):  # the script only looks whether they are there
            (self.folder / f"{module}.py").touch()

    def start(self, faults, *arguments):
        environment = {
            "PATH": f"{self.folder}:{os.defpath}",
            "PYTHONPATH": str(self.folder),
            "ETUDE_PYTHON": sys.executable,
            "FAULTS": json.dumps(faults),
            "PID_FILE": str(self.folder / "pid"),
        }
        command = [ROOT / "scripts/gpu.sh", "run", "--programs", self.folder, "--out", self.folder / "out", *arguments]
        return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)

    def steps(self):
        return json.loads((self.folder / "out/results.json").read_text())["steps"]

    def statuses(self, step):
        return [part["status"] for part in self.steps()[step]["parts"].values()]

    def assert_child_ended(self):
        pid = int((self.folder / "pid").read_text())
        deadline = time.monotonic() + 10
        while is_running(pid) and time.monotonic() < deadline:
            time.sleep(0.05)
        self.assertFalse(is_running(pid))

    def test_a_crash_or_a_hang_costs_only_its_own_part(self):
        faults = {"[first-update] a": "hang", "16x400": "crash", "200x500": "babble"}
        self.assertEqual(self.start(faults, "ranks", "table", "update", "--limit", "10").wait(120), 1)
        statuses = [(name, step["status"]) for name, step in self.steps().items()]
        self.assertEqual(statuses, [("update", "timed out"), ("table", "failed"), ("ranks", "passed")])
        self.assertEqual(self.statuses("update"), ["timed out", "passed"])
        self.assertEqual(self.statuses("table"), ["failed", "passed", "passed", "failed", "passed"])
        self.assertIn("signal 9", self.steps()["table"]["parts"]["16 x 400"]["reason"])
        self.assert_child_ended()

    def test_the_paraformer_is_timed_with_and_without_graphs(self):
        self.assertEqual(self.start({}, "paraformer").wait(120), 0)
        row = self.steps()["paraformer"]["parts"]["Paraformer-large"]
        self.assertEqual(list(row["contenders"]), ["etude, bf16 weights, graphs", "etude", "FunASR"])
        self.assertEqual(row["ratio"], 3)

    def test_a_ratio_is_judged_on_a_gpu_only_and_earlier_steps_are_kept(self):
        self.assertEqual(self.start({}, "table").wait(120), 1)
        self.assertEqual(self.statuses("table"), ["missed its target"] + 4 * ["passed"])
        self.assertEqual(self.steps()["table"]["parts"]["16 x 400"]["ratio"], 3)
        self.assertEqual(self.start({}, "update").wait(120), 0)
        self.assertEqual(list(self.steps()), ["table", "update"])
        self.assertEqual(self.start({}, "table", "--device", "cpu").wait(120), 0)

    def test_a_row_whose_loss_is_off_fails_but_keeps_its_ratio(self):
        self.assertEqual(self.start({"200x500": "wrong loss"}, "table").wait(120), 1)
        row = self.steps()["table"]["parts"]["200 x 500"]
        self.assertEqual((row["status"], row["ratio"]), ("failed", 3))

    def test_results_are_on_the_disk_while_it_runs_and_a_signal_ends_its_commands(self):
        process = self.start({"corpus-rounded": "hang"}, "table")
        pid, deadline = self.folder / "pid", time.monotonic() + 60
        while not (pid.exists() and pid.read_text()) and time.monotonic() < deadline:
            time.sleep(0.05)
        self.assertEqual(len(self.statuses("table")), 2)
        self.assertIn("[table: 16 x 400] started", (self.folder / "out/log.txt").read_text())
        process.send_signal(signal.SIGTERM)
        self.assertEqual(process.wait(60), 130)
        self.assert_child_ended()


class KernelTableTest(unittest.TestCase):
    def test_a_gpus_kernels_are_summed_by_name_for_one_update(self):
        def span(category, name, start, length):
            return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": length, "pid": 0, "tid": 0}

        events = [
            span("kernel", "add", 0, 1000),
            span("kernel", "gemm", 1000, 3000),
            span("kernel", "gemm", 7000, 3000),
        ]
        events += [
            span("gpu_memcpy", "copy", 5000, 1000),
            span("cpu_op", "aten::mm", 0, 900),
            span("cpu_op", "aten::t", 9, 300),
        ]
        events += [
            span(category, "etude::optimizer", 0, 1) for category in 2 * ["user_annotation", "gpu_user_annotation"]
        ]
        table = kernels.kernel_table({"traceEvents": events}, on_gpu=True)
        self.assertEqual(table["kernels"][0], {"name": "gemm", "ms": 3, "share": 0.75, "calls": 1})
        self.assertEqual((table["busy_ms"], table["elapsed_ms"], table["calls"]), (4, 5, 2))
        operators = kernels.kernel_table({"traceEvents": events}, on_gpu=False)["kernels"]
        self.assertEqual([(row["name"], row["ms"]) for row in operators], [("aten::mm", 0.3), ("aten::t", 0.15)])


if __name__ == "__main__":
    unittest.main()
