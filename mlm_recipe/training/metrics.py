"""Sums and counts that become metrics. Dividing only at the end makes every mean one over targets."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from accelerate.utils import gather_object
from torch import Tensor

from mlm_recipe.collation.masking import UNSCORED, Batch
from mlm_recipe.corpus.tokenization.vocabulary import ordinary_table


class Totals(dict[str, float]):
    """What was never summed is 0."""

    def __missing__(self, name: str) -> float:
        return 0.0

    def add(self, values: dict[str, float], factor: float = 1.0) -> None:
        for name, value in values.items():
            self[name] += value * factor

    @classmethod
    def of(cls, parts: Iterable[dict[str, float]]) -> Self:
        totals = cls()
        for part in parts:
            totals.add(part)
        return totals


class TokenCounter:
    def __init__(self, tokenizer: Any) -> None:
        self.is_ordinary, self.pad_id = torch.from_numpy(ordinary_table(tokenizer)), tokenizer.pad_token_id

    def __call__(self, batch: Batch) -> dict[str, Any]:
        labels = batch["labels"]
        original = torch.where(labels != UNSCORED, labels, batch["input_ids"])
        is_padding = original == self.pad_id
        blank = is_padding.all(1).count_nonzero() * labels.shape[1]  # these only keep a process in step
        return {
            "real_tokens": self.is_ordinary.to(labels.device)[original].count_nonzero(),
            "padding": is_padding.count_nonzero() - blank,
            "positions": labels.numel() - blank,
        }


class MetricSums:
    """Values stay on their devices until `totals`, so adding never makes the host wait."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}

    def add(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            value = value.detach() if isinstance(value, Tensor) else value
            self.values[name] = self.values[name] + value if name in self.values else value

    def totals(self, accelerator: Any) -> Totals:
        """Over all processes, each of which must call this."""
        own = [{name: float(value) for name, value in self.values.items()}]
        return Totals.of(own if accelerator is None else gather_object(own))


class LogInterval:
    """The training steps since the last log."""

    def __init__(self) -> None:
        self.tokens_before = 0
        self.last = Totals()  # of the interval before
        self.settle: Callable[[], None] = lambda: None  # adds the sums that have been held back
        self.restart()

    def restart(self) -> None:
        self.sums, self._started = MetricSums(), time.monotonic()

    def leave_out(self, seconds: float) -> None:
        self._started += seconds

    def totals(self, accelerator: Any) -> Totals:
        self.settle()
        return Totals(self.sums.totals(accelerator), seconds=time.monotonic() - self._started)

    def close(self, accelerator: Any) -> Totals:
        self.last = self.totals(accelerator)
        self.tokens_before += int(self.last["real_tokens"])
        self.restart()
        return self.last


def to_metrics(totals: Totals, objectives: Sequence[Any]) -> dict[str, float]:
    metrics = {"loss": 0.0}
    for objective in objectives:
        for name, weight in objective.loss_weights.items():
            if scored := totals[f"{name}_count"]:
                metrics["loss"] += weight * totals[f"{name}_loss_sum"] / scored
        metrics |= objective.metrics(totals)
    scored = max(totals[f"{loss.name}_count"] for loss in objectives[0].losses)
    metrics["signal_density"] = scored / max(1, totals["real_tokens"])
    metrics["padding_share"] = totals["padding"] / max(1, totals["positions"])
    return metrics


def comparable_loss(metrics: Mapping[str, Any], objectives: Sequence[Any]) -> float:
    """Returns a training log's counterpart of `eval_loss`, which has the same terms and the whole softmax."""
    scored = (each.loss_weights for each in objectives if each.is_scored_held_out)
    return sum(
        weight * (metrics.get(f"{name}_loss") or 0.0) for own in scored for name, weight in own.items()
    )


def position_metrics(totals: Totals, bands: Sequence[int]) -> dict[str, float]:
    names = [f"from_position_{start}" for start in bands if totals[f"from_position_{start}_count"]]
    return {f"{name}_loss": totals[f"{name}_loss_sum"] / totals[f"{name}_count"] for name in names}


def mixed_totals(parts: list[tuple[str, float, Totals]]) -> Totals:
    """Returns the totals of a mixture, from each corpus's name, weight and totals."""
    mixed, tokens = Totals(), sum(totals["real_tokens"] for _, weight, totals in parts if weight)
    for _, weight, totals in parts:
        mixed.add(totals, weight * tokens / max(1, totals["real_tokens"]))
    return mixed


def mixed_metrics(parts: list[tuple[str, float, Totals]], objectives: Sequence[Any]) -> dict[str, float]:
    """Returns the metrics of a mixture, and those of each corpus that has a name."""
    mixed = mixed_totals(parts)
    metrics = to_metrics(mixed, objectives) if mixed["real_tokens"] else {}
    for name, _, totals in parts:
        if name:
            metrics |= {f"{name}_{key}": value for key, value in to_metrics(totals, objectives).items()}
    return metrics
