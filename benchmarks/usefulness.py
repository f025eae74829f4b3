"""What a run is worth on real tasks, by judges that load it with stock classes."""

import os
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.harness import Bench, run_python

Row = dict[str, Any]
SUITE = ("sst2", "trec", "ag_news", "banking77", "sick", "stsb", "ud_ewt", "uner_ewt")
UNSEEN = ("cola", "wnut17", "ohsumed")  # no default was chosen by these
QUICK = ("sst2", "stsb", "uner_ewt")
SEEDS, TF_IDF, BERT_TINY = 3, "words", "google/bert_uncased_L-2_H-128_A-2"
OTHER_TEXT = {"ud_russian": "russian-prose.jsonl.gz", "promoters": "ecoli.fna.gz"}
LEVER_RUN: dict[str, Any] = {"max_tokens": 2_500_000, "softmax_candidates": 512}
LEVER_SHAPE = {"num_hidden_layers": 2, "hidden_size": 128}
LEVERS: dict[str, dict[str, Any]] = {
    "The defaults": {},
}


def _judged(bench: Bench, model: Any, tasks: Sequence[str], seeds: int, with_vectors: bool = True) -> Row:
    """Each judge gets one thread, so that a score does not depend on the number of cores."""
    jobs = [("tasks.py", f"--tasks={task}", f"--seeds={seeds}") for task in tasks]

    def judge(script: str, *flags: str) -> dict[str, Any]:
        return run_python(bench.shared / "bench" / script, model, *flags, threads=1)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = list(pool.map(lambda job: judge(*job), jobs + [("vectors.py",)] * with_vectors))
    row: Row = {task: scores[task] for task, scores in zip(tasks, found, strict=False)}
    if set(SUITE) <= row.keys():
        row["Mean of eight"] = statistics.mean(row[task] for task in SUITE)
    if with_vectors:
        row |= {f"Vectors: {name}": found[-1][name] for name in ("stsb", "cranfield")}
    return row


def _trained(bench: Bench, name: str, text: Any, seconds: int) -> Row:
    results = bench.product(name, train_files=text, max_seconds=seconds)
    return {"Model": f"fast, {seconds} s", "Shape": bench.shape(name), "Tokens": results["train_tokens"]}


def _on_wikipedia(bench: Bench, seconds: int, tasks: Sequence[str]) -> Row:
    row = _trained(bench, name := f"tasks-{seconds}", bench.wikipedia["train_files"], seconds)
    return row | _judged(bench, bench.work / name, tasks, SEEDS)


def tasks(bench: Bench) -> Iterator[Row]:
    yield _on_wikipedia(bench, 300, SUITE)


def tasks_long(bench: Bench) -> Iterator[Row]:
    yield _on_wikipedia(bench, 1800, SUITE)


def rivals(bench: Bench) -> Iterator[Row]:
    yield {"Model": "TF-IDF"} | _judged(bench, TF_IDF, SUITE, 1)
    yield {"Model": "BERT-tiny"} | _judged(bench, BERT_TINY, SUITE, SEEDS)


def other_text(bench: Bench) -> Iterator[Row]:
    for task, file in OTHER_TEXT.items():
        row = _trained(bench, task, bench.shared / "data/other" / file, 300)
        ours, linear = (_judged(bench, model, [task], SEEDS, False) for model in (bench.work / task, TF_IDF))
        yield {"Task": task} | row | {"Score": ours[task], "Linear model": linear[task]}


def levers(bench: Bench) -> Iterator[Row]:
    """One default changed at a time, at equal tokens."""
    for number, (label, keys) in enumerate(LEVERS.items()):
        keys = LEVER_RUN | keys | {"model_config": LEVER_SHAPE | keys.get("model_config", {})}
        bench.product(name := f"lever-{number}", train_files=bench.wikipedia["train_files"], **keys)
        yield {"Run": label} | _judged(bench, bench.work / name, QUICK, 1)
