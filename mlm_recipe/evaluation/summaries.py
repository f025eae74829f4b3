"""Means over seeds, and whether two of them really differ."""

import statistics
from collections.abc import Sequence
from typing import Any

Summary = dict[str, Any]


def summarised(values: Sequence[float]) -> Summary:
    """One value has no standard deviation."""
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "std": deviation, "values": list(values)}


def is_clear(first: Summary, second: Summary) -> bool | None:
    """Whether the means differ by more than their standard deviations together, if that can be told."""
    if first["std"] is None or second["std"] is None:
        return None
    return bool(abs(first["mean"] - second["mean"]) > first["std"] + second["std"])


def with_deviation(summary: Summary) -> str:
    return f"{summary['mean']:.3f}" + ("" if summary["std"] is None else f" ± {summary['std']:.3f}")
