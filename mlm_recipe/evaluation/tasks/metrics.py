"""Task metrics as `evaluate` modules of our own, since loading one by name needs the Hub."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import numpy as np
from scipy import stats
from sklearn import metrics

OUTSIDE, EDGES = "O", ("B-", "I-", "E-", "S-", "L-", "U-")


def _info(kind: Any) -> Any:
    features = datasets.Features(dict.fromkeys(("predictions", "references"), kind))
    return evaluate.MetricInfo(description="", citation="", inputs_description="", features=features)


class Classification(evaluate.Metric):
    def _info(self) -> Any:
        return _info(datasets.Value("string"))

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        return {
            "accuracy": metrics.accuracy_score(references, predictions),
            "macro_f1": metrics.f1_score(references, predictions, average="macro", zero_division=0),
            "matthews_correlation": metrics.matthews_corrcoef(references, predictions),
        }


class Regression(evaluate.Metric):
    def _info(self) -> Any:
        return _info(datasets.Value("float64"))

    def _compute(self, predictions: list[float], references: list[float]) -> dict[str, float]:
        varies = np.ptp(predictions) > 0 and np.ptp(references) > 0
        return {
            "spearman": stats.spearmanr(predictions, references)[0] if varies else 0.0,
            "pearson": stats.pearsonr(predictions, references)[0] if varies else 0.0,
            "mean_squared_error": metrics.mean_squared_error(references, predictions),
        }


class Tagging(evaluate.Metric):
    def _info(self) -> Any:
        return _info(datasets.List(datasets.Value("string")))

    def _compute(self, predictions: list[list[str]], references: list[list[str]]) -> dict[str, float]:
        guessed, right = (list(itertools.chain.from_iterable(side)) for side in (predictions, references))
        scores = {"accuracy": metrics.accuracy_score(right, guessed)}
        if not all(tag == OUTSIDE or tag.startswith(EDGES) for tag in set(right)):
            return scores
        found, wanted = _entities(predictions), _entities(references)
        return {"entity_f1": 2 * len(found & wanted) / max(1, len(found) + len(wanted))} | scores


def _entities(sentences: Sequence[Sequence[str]]) -> set[tuple[int, int, int, str]]:
    """As the CoNLL scorer reads them: a stray inside tag opens an entity."""
    entities = set()
    for number, tags in enumerate(sentences):
        start, before = 0, OUTSIDE
        for at, tag in enumerate([*tags, OUTSIDE]):
            if before == OUTSIDE or tag[0] in "BSUO" or before[0] in "ESLU" or tag[2:] != before[2:]:
                if before != OUTSIDE:
                    entities.add((number, start, at, before[2:]))
                start = at
            before = tag
    return entities


def task_scores(
    kind: str, predictions: Sequence[Sequence[Any]], references: Sequence[Sequence[Any]]
) -> dict[str, float]:
    """Each example has one value, or one for each word. The headline metric comes first."""
    module: Any = {"classification": Classification, "regression": Regression, "tagging": Tagging}[kind]
    sides = [
        [list(row) if kind == "tagging" else row[0] for row in side] for side in (predictions, references)
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a control that gives one label is meant to
        scores = module(keep_in_memory=True).compute(predictions=sides[0], references=sides[1])
    return {name: float(value) for name, value in scores.items()}
