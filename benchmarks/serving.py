"""What `export --int8` gains and loses, for a MiniLM classifier."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlm_recipe
from benchmarks.harness import Bench

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FIT = {"max_train_samples": 3000, "num_train_epochs": 3, "learning_rate": 3e-4, "seeds": 1, "controls": False}


def int8(bench: Bench) -> Iterator[dict[str, Any]]:
    """On Banking77. The export is checked and timed on training texts, and scored on the test set."""
    train, test = (next(bench.data.path("tasks/banking77").glob(f"{name}.*")) for name in ("train", "test"))
    model = bench.work / "minilm-banking77"
    bench.command("finetune", MINILM, train_files=train, eval_files=test, output_dir=model, **FIT)
    yield from exported(model, train, test, bench.work)


def exported(model: Path, train: Path, test: Path, work: Path) -> Iterator[dict[str, Any]]:
    folders = {"original": model, "fp32": work / "minilm-fp32", "int8": work / "minilm-int8"}
    mlm_recipe.export(model, files=train, output_dir=folders["fp32"])
    for name, found in mlm_recipe.export(model, files=train, int8=True, output_dir=folders["int8"])[
        "models"
    ].items():
        rows = mlm_recipe.predict(folders[name], files=test, use_cpu=True)
        yield {
            "Model": name,
            "MB": found["megabytes"],
            "MB, its folder": sum(path.stat().st_size for path in folders[name].rglob("*.*")) / 1e6,
            "Milliseconds for one text": found["milliseconds"],
            "Accuracy": 100 * sum(row["prediction"] == row["label"] for row in rows) / len(rows),
        }
