"""How well a distilled classifier or scorer agrees with its teacher.

The share of equal answers would hide a rare class that the student misses, so each class counts equally.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlm_recipe.evidence import Interval, jackknife_interval, mean_interval, wilson_interval

MISSED_BELOW = 0.75  # a class whose whole interval lies under this agreement is named


def class_agreement(student: np.ndarray, teacher: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """Returns the macro F1 between two models' answers, its trivial rival, and the classes that are in doubt.

    Both arrays are (texts, classes), and True where that model gives the text that class.
    """
    both, either = (student & teacher).sum(0), (student | teacher).sum(0)
    scores = {at: _f1(int(both[at]), int(either[at])) for at in np.flatnonzero(either).tolist()}
    missed = sorted((at for at in scores if scores[at].high < MISSED_BELOW), key=lambda at: scores[at].high)
    found: dict[str, Any] = {
        "missed_classes": [
            {"name": classes[at], "teacher": int(teacher[:, at].sum()), "student": int(student[:, at].sum())}
            | {"both": int(both[at])}
            for at in missed
        ],
        "unseen_classes": [name for at, name in enumerate(classes) if at not in scores],
    }
    if not scores:
        return found
    # Giving a class to every text has this F1. With one class a text, only one can be given.
    shares = teacher.mean(0)
    constant = 2 * shares / (1 + shares)
    is_exclusive = (teacher.sum(1) == 1).all()
    found["eval_trivial_agreement"] = float(constant.max() if is_exclusive else constant.sum()) / len(scores)
    return found | mean_interval(list(scores.values()), len(teacher)).as_metrics("eval_class_agreement")


def _f1(both: int, either: int) -> Interval:
    """Returns one class's F1. It follows from the Jaccard index, which is a share of trials."""
    *jaccard, trials = wilson_interval(both, either)
    estimate, low, high = (2 * value / (1 + value) for value in jaccard)
    return Interval(estimate, low, high, int(trials))


def score_agreement(student: np.ndarray, teacher: np.ndarray) -> dict[str, Any]:
    """Returns the share of the variance in a teacher's scores that its student explains, which is R²."""

    def explained(rows: np.ndarray) -> float:
        return float(1 - np.square(student - teacher)[rows].mean() / max(1e-12, teacher[rows].var()))

    texts = np.arange(len(teacher))
    without_each = [explained(texts != text) for text in texts] if len(texts) > 1 else []
    interval = jackknife_interval(explained(texts), without_each, len(texts))
    return interval.as_metrics("eval_score_agreement") if interval else {}
