"""Reads and describes logged scores. It needs no torch, so a finished run answers at once."""

import math
from typing import Any

from mlm_recipe.config.objectives import losses_of, main_classes, objective_classes
from mlm_recipe.objectives.base import UNIGRAM_BASELINE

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
    """Returns a log's scores in words. The losses that a verdict has told are left out."""
    told, parts = losses_of(main_classes()) if is_judged else [], []
    if has_masks := f"{prefix}mlm_masked_loss" in metrics:
        parts.append(_at_masks(metrics, prefix, is_judged))
    for loss in losses_of(objective_classes()):
        if f"{prefix}{loss.name}_loss" not in metrics:
            continue
        text = ", ".join(f"{share} {metrics[f'{prefix}{loss.name}_{share}']:.1%}" for share in loss.shares)
        # The unigram baseline belongs beside the loss at [MASK] positions, since kept targets are easy.
        is_over_all_targets = has_masks and loss.baseline == UNIGRAM_BASELINE
        if loss not in told or not text:
            against = "" if is_over_all_targets else _against(loss.baseline, metrics, prefix)
            text = f"loss {metrics[f'{prefix}{loss.name}_loss']:.3f}{against}, {text}".removesuffix(", ")
        parts.append(f"{loss.label} {text}" + (" over all targets" if is_over_all_targets else ""))
    labelled = (key for key in metrics if key.startswith(f"{prefix}task_"))
    parts += [f"{key.removeprefix(f'{prefix}task_')} {metrics[key]:.3f}" for key in labelled]
    return "; ".join(parts)


def _at_masks(metrics: dict[str, float], prefix: str, is_judged: bool) -> str:
    accuracy = f"accuracy {metrics[f'{prefix}mlm_masked_accuracy']:.1%} at [MASK] positions"
    if is_judged:
        return accuracy
    loss = metrics[f"{prefix}mlm_masked_loss"]
    return f"loss {loss:.3f}{_against(UNIGRAM_BASELINE, metrics, prefix)} and {accuracy}"


def _against(baseline: tuple[str, str] | None, metrics: dict[str, float], prefix: str) -> str:
    if baseline is None or (value := metrics.get(prefix + baseline[1])) is None:
        return ""
    return f" ({baseline[0]} {value:.3f})"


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
