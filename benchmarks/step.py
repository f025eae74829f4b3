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

import torch
from transformers import AutoConfig

from benchmarks.harness import Bench, compared
from mlm_recipe.config.loader import load_recipe
from mlm_recipe.training import devices

RELEASE, ROOT = "8c24112", Path(__file__).resolve().parents[1]
SEQUENCES, LENGTH, TURN_SECONDS, POLL_SECONDS = 32, 128, 1.0, 0.05
SHAPE, VOCAB_SIZE, CANDIDATES = {"num_hidden_layers": 3, "hidden_size": 192}, 24576, 512
FIRST_STEP, TIMED_SEQUENCES, LOGGING_STEPS = 40, 6400, 20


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
    # Both get the same tokens, and each its own default objectives and optimizer.
    tokenizer = bench.work / "step-tokenizer"
    bench.command("tokenizer", train_files=bench.data.train, vocab_size=VOCAB_SIZE, output_dir=tokenizer)
    keys: dict[str, Any] = {"train_files": bench.data.train, "tokenizer_name": tokenizer.absolute()}
    keys |= {"max_steps": 10**5, "logging_steps": LOGGING_STEPS, "max_seq_length": LENGTH}
    keys |= {"model_config": json.dumps(SHAPE), "global_batch_size": SEQUENCES, "copy_share": 0.15}
    keys |= {"softmax_candidates": CANDIDATES, "eval_strategy": "no", "save_strategy": "no"}
    keys |= {"learning_rate": 0.004, "muon_learning_rate": 0.01, "warmup_steps": 20}
    for asked in ("auto", "fp32"):
        precision = devices.choose_precision(asked, "cpu")
        runners = [
            Runner(package, bench.work / f"{package.name}-{asked}", keys | {"precision": precision})
            for package in (bench.work / "release", ROOT)
        ]
        try:
            for runner in runners:
                while runner.step < FIRST_STEP:
                    runner.take_turn()
            while runners[0].step < FIRST_STEP + TIMED_SEQUENCES / SEQUENCES:
                for runner in runners:
                    runner.take_turn()
        finally:
            for runner in runners:
                runner.process.kill()
                runner.process.wait()
        before, now = (runner.steps_per_second * SEQUENCES * LENGTH for runner in runners)
        flops = now * _flops_per_token(runners[1].metrics.parent)
        share = flops / devices.matrix_speed(torch.device("cpu"), precision)
        yield compared(f"{precision}: tokens/s", before, now) | {"Share of the peak": f"{share:.0%}"}


def _flops_per_token(run: Path) -> float:
    recipe = load_recipe(run / "recipe.yaml")
    config = AutoConfig.for_model(recipe.model_type, **recipe.model_config, vocab_size=VOCAB_SIZE)
    return float(recipe.main_objective.flops_per_token([config], LENGTH, 2 * CANDIDATES))
