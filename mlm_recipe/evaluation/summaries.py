"""Means over seeds, and whether two of them really differ."""

import statistics
from collections.abc import Sequence
from typing import Any

from mlm_recipe.evidence import t_interval

Summary = dict[str, Any]


def summarised(values: Sequence[float]) -> Summary:
    """One value has no standard deviation."""
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "std": deviation, "values": list(values)}


def is_clear(first: Summary, second: Summary) -> bool | None:
    """Returns whether Welch's 95% interval of the difference leaves out 0. One seed gives None."""
    if first["std"] is None or second["std"] is None:
        return None
    variances = [(each["std"] ** 2 / (seeds := len(each["values"])), seeds - 1) for each in (first, second)]
    difference = t_interval(first["mean"] - second["mean"], variances, len(first["values"]))
    return difference.outcome(fewest=2) != "unclear"


def with_deviation(summary: Summary) -> str:
    return f"{summary['mean']:.3f}" + ("" if summary["std"] is None else f" ± {summary['std']:.3f}")
