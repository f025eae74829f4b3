"""The speed of one pinned recipe, against the last release's."""

import io
import json
import signal
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench, compared

RELEASE, ROOT = "8c24112", Path(__file__).resolve().parents[1]
SEQUENCES, LENGTH, TURN_SECONDS, POLL_SECONDS = (16, 32), 128, 1.0, 0.05
FIRST_STEP, TIMED_SEQUENCES, LOGGING_STEPS = 100, 9600, 50


class Runner:
    """A real run that goes on only in its turns."""

    def __init__(self, package: Path, folder: Path, keys: dict[str, Any]) -> None:
        flags = [f"--{key}={value}" for key, value in (keys | {"output_dir": folder.absolute()}).items()]
        words = [sys.executable, "-m", "mlm_recipe", "train", "fast", *flags]
        self.process = subprocess.Popen(
            words, cwd=package, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        self.process.send_signal(signal.SIGSTOP)
        self.metrics, self.seconds = folder / "metrics.jsonl", 0.0
        self.reached: dict[int, float] = {}  # the seconds that it had run at each logged step

    def take_turn(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        started = time.monotonic()
        while time.monotonic() - started < TURN_SECONDS:
            time.sleep(POLL_SECONDS)
            if self.process.poll() is not None:
                raise SystemExit(f"{' '.join(map(str, self.process.args))} failed.")  # type: ignore[arg-type]
            logs = self.metrics.read_bytes().count(b"\n") if self.metrics.exists() else 0
            self.reached.setdefault(logs * LOGGING_STEPS, self.seconds + time.monotonic() - started)
        self.process.send_signal(signal.SIGSTOP)
        self.seconds += time.monotonic() - started

    @property
    def step(self) -> int:
        return max(self.reached, default=0)

    @property
    def steps_per_second(self) -> float:
        first = min(step for step in self.reached if step >= FIRST_STEP)
        return (self.step - first) / (self.reached[self.step] - self.reached[first])


def step(bench: Bench) -> Iterator[dict[str, Any]]:
    """Taking turns of a second cancels the drift of a shared machine's speed."""
    released = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(released)) as archive:
        archive.extractall(bench.work / "release", filter="data")
    keys = bench.corpus | {"max_steps": 10**5, "logging_steps": LOGGING_STEPS, "max_seq_length": LENGTH}
    keys |= {"model_config": json.dumps({"num_hidden_layers": 2, "hidden_size": 128})}
    keys |= {"softmax_candidates": 512, "eval_strategy": "no", "save_strategy": "no"}
    keys |= {"learning_rate": 0.004, "muon_learning_rate": 0.01, "warmup_steps": 20}
    for precision in ("auto", "fp32"):
        for sequences in SEQUENCES:
            pinned = keys | {"precision": precision, "global_batch_size": sequences}
            runners = [
                Runner(package, bench.work / f"{package.name}-{precision}-{sequences}", pinned)
                for package in (bench.work / "release", ROOT)
            ]
            try:
                for runner in runners:
                    while runner.step < FIRST_STEP:
                        runner.take_turn()
                while runners[0].step < FIRST_STEP + TIMED_SEQUENCES / sequences:
                    for runner in runners:
                        runner.take_turn()
            finally:
                for runner in runners:
                    runner.process.kill()
            speeds = (runner.steps_per_second * sequences * LENGTH for runner in runners)
            yield compared(f"{sequences} sequences, precision {precision}: tokens/s", *speeds)
