"""Looks behind a task's score: whether a difference is real, and where the errors are."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import stats

from mlm_recipe.finetune.entities import entities
from mlm_recipe.finetune.loading import Task

RESAMPLES, CONFIDENCE, CONFUSIONS = 500, 0.95, 5
Guesses = Sequence[Sequence[Any]]  # for each held-out example, one for each of its labels


def _claims(labels: Sequence[Any], metric: str) -> set[tuple[Any, str]]:
    """What an example's labels say, each as a place and a class."""
    if metric == "entity_f1":
        return {((start, end), name) for _, start, end, name in entities([labels])}
    return {(0, name) for name in labels[0]} if metric == "micro_f1" else set(enumerate(labels))


def _scorer(task: Task, guesses: Guesses, metric: str) -> Callable[[np.ndarray], float]:
    """The headline metric on some of the examples, which may repeat."""
    right = [example.labels for example in task.held_out]
    if task.kind == "regression":
        values = np.array([guesses, right])[..., 0]
        return lambda rows: (
            float(stats.spearmanr(*values[:, rows])[0]) if np.ptp(values[:, rows], axis=1).all() else 0.0
        )
    # Accuracy is the F1 of claims, one for each place.
    pairs = ((_claims(a, metric), _claims(b, metric)) for a, b in zip(guesses, right, strict=True))
    hits, sizes = np.array([(len(a & b), len(a) + len(b)) for a, b in pairs]).T
    return lambda rows: float(2 * hits[rows].sum() / max(1, sizes[rows].sum()))


def paired_gain(
    task: Task, ours: Sequence[Guesses], theirs: Sequence[Guesses], metric: str
) -> dict[str, Any]:
    """The difference of two means over seeds, and its interval.

    Its variance is that of a bootstrap which draws the same examples for both, plus that of each mean. Few
    seeds or examples tell a variance badly, so the interval is Student's, with Satterthwaite's degrees.
    """
    sides = [[_scorer(task, guesses, metric) for guesses in side] for side in (ours, theirs)]
    size, rng = len(task.held_out), np.random.default_rng(0)

    def gain(rows: np.ndarray) -> float:
        first, second = (statistics.fmean(score(rows) for score in side) for side in sides)
        return first - second

    resampled = [gain(rng.integers(size, size=size)) for _ in range(RESAMPLES)]
    by_seed = [[score(np.arange(size)) for score in side] for side in sides]
    parts = [(statistics.variance(resampled), max(1, size - 1))]
    parts += [(statistics.variance(each) / len(each), len(each) - 1) for each in by_seed if len(each) > 1]
    variance, mean, reach = sum(part for part, _ in parts), gain(np.arange(size)), 0.0
    if variance > 1e-20:
        degrees = variance**2 / sum(part**2 / own for part, own in parts)
        reach = float(stats.t.ppf((1 + CONFIDENCE) / 2, degrees)) * variance**0.5
    verdict = "unclear" if size < 2 or abs(mean) <= reach else "better" if mean > 0 else "worse"
    return {"gain": mean, "low": mean - reach, "high": mean + reach, "verdict": verdict}


def by_class(task: Task, runs: Sequence[Guesses], metric: str) -> dict[str, dict[str, float]]:
    """Over all seeds, the commonest class first."""
    found, wanted, hits = Counter[str](), Counter[str](), Counter[str]()
    for guesses in runs:
        for labels, example in zip(guesses, task.held_out, strict=True):
            guessed, right = _claims(labels, metric), _claims(example.labels, metric)
            for tally, claims in ((found, guessed), (wanted, right), (hits, guessed & right)):
                tally.update(name for _, name in claims)
    return {
        name: {
            "precision": hits[name] / max(1, found[name]),
            "recall": hits[name] / max(1, wanted[name]),
            "f1": 2 * hits[name] / (found[name] + wanted[name]),
            "support": wanted[name] // len(runs),
        }
        for name in sorted(found | wanted, key=lambda name: (-wanted[name], name))
    }


def confusions(task: Task, runs: Sequence[Guesses]) -> list[dict[str, Any]]:
    """The commonest, with their mean count in a run. Of several labels, a missed one beside a wrong one."""
    tally = Counter[tuple[str, str]]()
    for guesses in runs:
        for labels, example in zip(guesses, task.held_out, strict=True):
            for guess, label in zip(labels, example.labels, strict=True):
                guessed, right = (set(x) if task.kind == "multi_label" else {x} for x in (guess, label))
                tally.update((a, b) for a in sorted(right - guessed) for b in sorted(guessed - right))
    return [
        {"label": label, "guess": guess, "count": times / len(runs)}
        for (label, guess), times in tally.most_common(CONFUSIONS)
    ]
