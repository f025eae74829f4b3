"""Reads and describes logged scores. It needs no torch, so a finished run answers at once."""

import math
from typing import Any

from mlm_recipe.config.objectives import losses_of, main_classes, objective_classes

LEARNED_MARGIN, LEARNED_SHARE = 0.1, 0.03  # nats below the unigram baseline, or this share of it
FORGOTTEN_MARGIN = 0.5


def is_closing_summary(entry: dict[str, Any]) -> bool:
    """The Trainer's last log, which holds nothing of ours."""
    return "total_flos" in entry


def is_at_baseline(loss: float, baseline: float) -> bool:
    """With four letters, as in DNA, even a useful model gains only about a tenth of a nat."""
    return loss > baseline - min(LEARNED_MARGIN, LEARNED_SHARE * baseline)


def ignores_word_order(metrics: dict[str, Any]) -> str | None:
    """The evidence, if the model's lead over that baseline comes from little more than finishing words."""
    if (gain := metrics.get("eval_word_order_gain", math.inf)) >= LEARNED_MARGIN:
        return None
    return f"beyond finishing words, it gains only {max(0, gain):.2f} from their order"


def describe_scores(metrics: dict[str, float], prefix: str = "", is_judged: bool = False) -> str:
    """If a verdict has told the main objective's losses, they are left out."""
    told, parts = losses_of(main_classes()) if is_judged else [], []
    for loss in losses_of(objective_classes()):
        if f"{prefix}{loss.name}_loss" not in metrics:
            continue
        text = ", ".join(f"{share} {metrics[f'{prefix}{loss.name}_{share}']:.1%}" for share in loss.shares)
        if loss not in told or not text:
            baseline = metrics.get(prefix + loss.baseline[1]) if loss.baseline else None
            against = "" if baseline is None else f" ({loss.baseline[0]} {baseline:.3f})"
            text = f"loss {metrics[f'{prefix}{loss.name}_loss']:.3f}{against}, {text}".removesuffix(", ")
        parts.append(f"{loss.label} {text}")
    labelled = (key for key in metrics if key.startswith(f"{prefix}task_"))
    parts += [f"{key.removeprefix(f'{prefix}task_')} {metrics[key]:.3f}" for key in labelled]
    return "; ".join(parts)


def forgetting(results: dict[str, Any]) -> list[str]:
    """A warning, if the loss on general text has risen much."""
    for name in (kind.losses[0].name for kind in main_classes()):
        before, after = (results.get(f"{when}eval_general_{name}_loss") for when in ("initial_", ""))
        if before and after and after > before + FORGOTTEN_MARGIN:
            return [
                f"It has forgotten some general text, on which its loss rose from {before:.2f} to "
                f"{after:.2f}. If it must serve other text too, lower the learning rate, or mix such text "
                "in with corpora."
            ]
    return []
