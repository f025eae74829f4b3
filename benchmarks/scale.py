"""Preparing text: against the stock `datasets.map` path, and at ten times the size."""

import gzip
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench, compared, run_python

Row = dict[str, Any]
COPIES = 10
# Each side is timed after its imports, from nothing to its finished cache.
TIMED = """
import json, sys, time
{imports}
started = time.perf_counter()
{work}
print(json.dumps({{"seconds": time.perf_counter() - started}}))
"""
STOCK = TIMED.format(
    imports="import runpy, datasets\ndatasets.config.HF_DATASETS_CACHE = sys.argv[3]\n"
    "stock = runpy.run_path(sys.argv[1])",
    work="stock['training_rows'](stock['AutoTokenizer'].from_pretrained(sys.argv[2]))",
)
OURS = TIMED.format(
    imports="from mlm_recipe.config.loading import load_recipe\n"
    "from mlm_recipe.corpus.preparing import CorpusRequest",
    work="CorpusRequest(load_recipe(**json.loads(sys.argv[1]))).prepare()",
)
FIRST_STEP = TIMED.format(
    imports="""import mlm_recipe.pretrain, transformers
class Stop(transformers.TrainerCallback):
    def on_step_begin(self, *_, **__):
        raise SystemExit""",
    work="""try:
    mlm_recipe.train(None, callbacks=[Stop], **json.loads(sys.argv[1]))
except SystemExit:
    pass""",
)


def _megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def _larger_text(bench: Bench) -> Path:
    """Copies whose articles differ in their first word, so that none is dropped as a duplicate."""
    folder = bench.work / "wikipedia-x10"
    folder.mkdir()
    for path in sorted(bench.wikipedia["train_files"].iterdir()):
        with gzip.open(path, "rt", encoding="utf-8") as lines:
            texts = [json.loads(line)["text"] for line in lines]
        for copy in range(COPIES):
            with gzip.open(folder / f"{copy}-{path.name}", "wt", encoding="utf-8", compresslevel=1) as file:
                file.writelines(json.dumps({"text": f"{copy} {text}"}) + "\n" for text in texts)
    time.sleep(4)  # so that the files count as settled, as a user's do
    return folder


def preparing(bench: Bench) -> Iterator[Row]:
    def measure(name: str, text: Path) -> dict[str, Row]:
        keys = bench.wikipedia | {"train_files": text, "cache_dir": bench.work / f"cache-{name}"}
        prepared = run_python("-c", OURS, json.dumps(keys, default=str))
        keys |= {"model_config": {"num_hidden_layers": 2, "hidden_size": 128}, "global_batch_size": 16}
        keys |= {"max_steps": 100, "max_eval_samples": 64}
        first = json.dumps(keys | {"output_dir": bench.work / f"start-{name}"}, default=str)
        return {
            "prepare": prepared,
            "start": run_python("-c", FIRST_STEP, first),
            "train": bench.product(name, **keys),
        }

    stock_cache = bench.work / "cache-stock"
    stock = run_python(
        "-c", STOCK, bench.shared / "bench/stock.py", bench.wikipedia["tokenizer_name"], stock_cache
    )
    small = measure("x1", bench.wikipedia["train_files"])
    yield compared("62 MB, against stock: seconds to prepare", stock["seconds"], small["prepare"]["seconds"])
    yield compared("The same: MB on disk", _megabytes(stock_cache), _megabytes(bench.work / "cache-x1"))
    large = measure("x10", _larger_text(bench))
    for label, part, key in (
        ("seconds to prepare", "prepare", "seconds"),
        ("private MB to prepare", "prepare", "private_megabytes"),
        ("seconds from a ready cache to the first batch", "start", "seconds"),
        ("seconds for 100 steps", "train", "train_runtime"),
        ("private MB to train", "train", "private_megabytes"),
    ):
        yield compared(f"620 MB, against our 62 MB: {label}", small[part][key], large[part][key])
