"""Sums and counts that become metrics. Dividing only at the end makes every mean one over targets."""

from typing import Any

import torch
from torch import Tensor

from mlm_recipe.collation.collator import Batch
from mlm_recipe.collation.masking import UNSCORED
from mlm_recipe.collation.plain import PAIR_LABEL_NAMES

TASKS = ("mlm", "pair")
FIELDS = (
    *(f"{task}_{part}" for task in TASKS for part in ("loss_sum", "correct", "count")),
    "checked_loss_sum",
    "checked_count",
    "real_tokens",
    "padding",
    "positions",
)


def count_batch(batch: Batch, is_ordinary: Tensor, pad_id: int) -> dict[str, Tensor | int]:
    labels = batch["labels"]
    is_target = labels != UNSCORED
    original = torch.where(is_target, labels, batch["input_ids"])
    pair_labels = next((batch[name] for name in PAIR_LABEL_NAMES if name in batch), labels[:0])
    return {
        "mlm_count": is_target.count_nonzero(),
        "pair_count": (pair_labels != UNSCORED).count_nonzero(),
        "real_tokens": is_ordinary.to(labels.device).take(original).count_nonzero(),
        "padding": (original == pad_id).count_nonzero(),
        "positions": labels.numel(),
    }


class Tally:
    """Values stay on their devices until `totals`, so adding never makes the host wait."""

    def __init__(self) -> None:
        self.sums: dict[str, Any] = dict.fromkeys(FIELDS, 0)

    def add(self, values: Any) -> None:
        for name, value in values.items():
            if name in self.sums:
                self.sums[name] = self.sums[name] + (value.detach() if isinstance(value, Tensor) else value)

    def totals(self, accelerator: Any) -> dict[str, float]:
        """Over all processes, each of which must call this."""
        values = [float(value) for value in self.sums.values()]
        if accelerator.num_processes > 1:
            local = torch.tensor(values, dtype=torch.float64, device=accelerator.device)
            values = accelerator.reduce(local, "sum").tolist()
        return dict(zip(FIELDS, values, strict=True))


def to_metrics(totals: dict[str, float]) -> dict[str, float]:
    metrics = {"loss": 0.0}
    for task in TASKS:
        if scored := totals[f"{task}_count"]:
            metrics[f"{task}_loss"] = totals[f"{task}_loss_sum"] / scored
            metrics[f"{task}_accuracy"] = totals[f"{task}_correct"] / scored
            metrics["loss"] += metrics[f"{task}_loss"]
    if checked := totals["checked_count"]:  # `loss` is a sampled softmax's, but these stay true
        metrics["mlm_loss"] = totals["checked_loss_sum"] / checked
        metrics["mlm_accuracy"] = totals["mlm_correct"] / checked
    metrics["signal_density"] = totals["mlm_count"] / max(1, totals["real_tokens"])
    metrics["padding_share"] = totals["padding"] / max(1, totals["positions"])
    return metrics
