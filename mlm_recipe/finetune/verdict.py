"""Says in words how a task model compares with its rivals."""

from collections.abc import Iterator
from typing import Any

RIVALS = {"baseline": "the baseline", "tfidf": "TF-IDF", "untrained": "untrained weights"}
RELATIONS = {"better": "better than", "worse": "worse than", "unclear": "not clearly different from"}


def task_verdict(results: dict[str, Any]) -> Iterator[str]:
    """Of `finetune`. The rival that a user would otherwise use comes first."""
    yield f"By {results['metric']}, with 95% intervals, the model is"
    for side, name in RIVALS.items():
        if found := results["against"].get(side):
            interval = f"{found['gain']:+.3f} ({found['low']:+.3f} to {found['high']:+.3f})"
            yield f"- {RELATIONS[found['verdict']]} {name}: {interval}"
    if results["model"][results["metric"]]["std"] is None:
        yield "\nThese are from one seed, so they leave out the chance in training."
