"""Runs the product, the baseline and the scorer, each in a process of its own."""

import json
import os
import platform
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Bench:
    shared: Path  # holds bench/stock.py, bench/score.py, bench/wordpiece-8k and data/wikipedia
    work: Path

    @property
    def wikipedia(self) -> dict[str, Any]:
        return {
            "train_files": self.shared / "data/wikipedia/train",
            "tokenizer_name": self.shared / "bench/wordpiece-8k",
        }

    def product(self, name: str, **keys: Any) -> dict[str, Any]:
        flags = [
            f"--{key}={json.dumps(value) if isinstance(value, dict) else value}"
            for key, value in keys.items()
        ]
        return run_python(
            "-m", "mlm_recipe", "train", "fast", "--json", f"--output_dir={self.work / name}", *flags
        )

    def stock(self, name: str, **options: Any) -> dict[str, Any]:
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        return run_python(self.shared / "bench/stock.py", self.work / name, *flags)

    def score(self, name: str) -> dict[str, Any]:
        return run_python(self.shared / "bench/score.py", self.work / name)


def run_python(*words: Any) -> dict[str, Any]:
    """The JSON on the program's last line of output, and its peak resident memory."""
    environment = os.environ | {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            [sys.executable, *map(str, words)], stdout=output, stderr=errors, env=environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        errors.seek(0)
        if status:
            raise SystemExit(f"{' '.join(map(str, words))} failed:\n{errors.read()}")
        megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return json.loads(output.read().splitlines()[-1]) | {"peak_megabytes": megabytes}


def describe_hardware() -> dict[str, Any]:
    import torch

    from mlm_recipe.config.loading import load_recipe
    from mlm_recipe.training import hardware

    device = hardware.device_type(load_recipe())
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} {device}",
        "threads": torch.get_num_threads(),
        "precision": hardware.choose_precision("auto", device),
        "torch": torch.__version__,
    }


def markdown_table(rows: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, float | int):
            return f"{value:,.0f}" if abs(value) >= 100 or isinstance(value, int) else f"{value:.2f}"
        return str(value)

    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [
        columns,
        ["---"] * len(columns),
        *([cell(row.get(column, "")) for column in columns] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
