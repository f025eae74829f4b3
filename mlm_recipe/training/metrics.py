"""Sums and counts that become metrics. Dividing only at the end makes every mean one over targets."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mlm_recipe.collation.examples import PAIR_LABEL_NAMES
from mlm_recipe.collation.masking import UNSCORED, Batch
from mlm_recipe.config.recipe import TARGET_KINDS
from mlm_recipe.corpus.tokenization.vocabulary import ordinary_table

POSITION_BANDS = 5
MEANS = ("mlm", "clm", "rtd", "pair", "copy", "contrast", *(f"mlm_{kind}" for kind in TARGET_KINDS))
FIELDS = (
    *(f"{name}_{part}" for name in (*MEANS, "checked") for part in ("loss_sum", "correct", "count")),
    *(f"band_{number}_{part}" for number in range(POSITION_BANDS) for part in ("loss_sum", "count")),
    *("rtd_replaced", "rtd_flagged", "rtd_caught"),
    *("real_tokens", "padding", "positions"),
)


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


def count_scored(batch: Batch, task: str, real_tokens: Tensor) -> int:
    """What the model will count for the task, known before it runs."""
    if task in ("pair", "copy", "contrast"):
        names = PAIR_LABEL_NAMES if task == "pair" else [f"{task}_labels"]
        labels = next((batch[name] for name in names if name in batch), None)
        return 0 if labels is None else int((labels != UNSCORED).count_nonzero())
    return int(real_tokens) if task == "rtd" else len(batch["targets"])


class MetricSums:
    """Values stay on their devices until `totals`, so adding never makes the host wait."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}

    def add(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            value = value.detach() if isinstance(value, Tensor) else value
            self.values[name] = self.values[name] + value if name in self.values else value

    def totals(self, accelerator: Any) -> dict[str, float]:
        """Over all processes, each of which must call this."""
        values = [float(self.values.get(name, 0)) for name in FIELDS]
        if accelerator is not None and accelerator.num_processes > 1:
            local = torch.tensor(values, dtype=torch.float64, device=accelerator.device)
            values = accelerator.reduce(local, "sum").tolist()
        return dict(zip(FIELDS, values, strict=True))


class LogInterval:
    """The training steps since the last log."""

    def __init__(self) -> None:
        self.tokens_before = 0
        self.last: dict[str, float] = {}  # the totals of the interval before
        self.settle: Callable[[], None] = lambda: None  # adds the sums that have been held back
        self.restart()

    def restart(self) -> None:
        self.sums, self._started = MetricSums(), time.monotonic()

    def leave_out(self, seconds: float) -> None:
        self._started += seconds

    def totals(self, accelerator: Any) -> dict[str, float]:
        self.settle()
        return self.sums.totals(accelerator) | {"seconds": time.monotonic() - self._started}

    def close(self, accelerator: Any) -> dict[str, float]:
        self.last = self.totals(accelerator)
        self.tokens_before += int(self.last["real_tokens"])
        self.restart()
        return self.last


def to_metrics(totals: dict[str, float], loss_weights: dict[str, float]) -> dict[str, float]:
    metrics = {"loss": 0.0}
    for name in MEANS:
        if scored := totals[f"{name}_count"]:
            metrics["loss"] += loss_weights.get(name, 0) * totals[f"{name}_loss_sum"] / scored
            # Under a sampled softmax `loss` is what is optimised, and the task's own metrics stay true.
            source = "checked" if name in ("mlm", "clm") and totals["checked_count"] else name
            metrics[f"{name}_loss"] = totals[f"{source}_loss_sum"] / totals[f"{source}_count"]
            metrics[f"{name}_accuracy"] = totals[f"{source}_correct"] / totals[f"{source}_count"]
    if totals["rtd_count"]:
        metrics["replaced_share"] = share = totals["rtd_replaced"] / totals["rtd_count"]
        metrics["rtd_baseline_loss"] = -sum(p * math.log(p) for p in (share, 1 - share) if p)
        metrics["rtd_precision"] = totals["rtd_caught"] / max(1, totals["rtd_flagged"])
        metrics["rtd_recall"] = totals["rtd_caught"] / max(1, totals["rtd_replaced"])
    scored = max(totals[f"{task}_count"] for task in ("mlm", "clm", "rtd"))
    metrics["signal_density"] = scored / max(1, totals["real_tokens"])
    metrics["padding_share"] = totals["padding"] / max(1, totals["positions"])
    return metrics


def position_bands(length: int) -> list[int]:
    """Where each starts. They double, so that the last is the second half."""
    return sorted({0, *(length >> halvings for halvings in range(1, POSITION_BANDS))})


def position_metrics(totals: dict[str, float], bands: Sequence[int]) -> dict[str, float]:
    return {
        f"from_position_{start}_loss": totals[f"band_{number}_loss_sum"] / scored
        for number, start in enumerate(bands)
        if (scored := totals[f"band_{number}_count"])
    }


def mixed_metrics(
    parts: list[tuple[str, float, dict[str, float]]], loss_weights: dict[str, float]
) -> dict[str, float]:
    """From each corpus's name, weight and totals: its own metrics, and those of the mixture."""
    mixed, named = dict.fromkeys(FIELDS, 0.0), dict[str, float]()
    tokens = sum(totals["real_tokens"] for _, weight, totals in parts if weight)
    for name, weight, totals in parts:
        for field, value in totals.items():
            mixed[field] += value * (weight * tokens / max(1, totals["real_tokens"]))
        if name:
            named |= {f"{name}_{key}": value for key, value in to_metrics(totals, loss_weights).items()}
    return (to_metrics(mixed, loss_weights) if tokens else {}) | named
