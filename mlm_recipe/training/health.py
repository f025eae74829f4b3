"""Reads a run's logs for signs of trouble, and says what to change."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from transformers import TrainerCallback

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.messages import log
from mlm_recipe.training.budget import Budget

LEARNED_MARGIN = 0.1  # nats below word frequencies
SMOOTHED_LOGS, LOGS_KEPT = 5, 2000
DIVERGED_RISE, OVERFIT_RISE, OVERFIT_GAP = 1.0, 0.05, 0.75
MOST_PADDING, MOST_WAITING, SETTLED_SECONDS = 0.25, 0.25, 10


def loss_to_judge(metrics: dict[str, Any], objective: str) -> float | None:
    """The held-out loss that compares with word frequencies. Kept targets would flatter it."""
    return metrics.get(
        "eval_clm_loss" if objective == "clm" else "eval_mlm_masked_loss", metrics.get("eval_mlm_loss")
    )


def ignores_word_order(metrics: dict[str, Any]) -> str | None:
    """The evidence, if the model's lead over frequencies comes from little more than finishing words."""
    if (gain := metrics.get("eval_word_order_gain", math.inf)) >= LEARNED_MARGIN:
        return None
    return f"beyond finishing words, it gains only {max(0, gain):.2f} from their order"


class Health(TrainerCallback):
    """Warns once of each trouble. `diagnose` gives those that hold now."""

    def __init__(
        self, recipe: Recipe, budget: Budget, baseline: float, vocab_size: int, evaluates: bool
    ) -> None:
        self.recipe, self.budget, self.baseline, self.blind = recipe, budget, baseline, math.log(vocab_size)
        self.evaluates, self.told = evaluates, set[str]()

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for name, message in self.diagnose(
            state.log_history, self.budget.progress(state.global_step)
        ).items():
            if name not in self.told:
                self.told.add(name)
                log.warning(message)

    def diagnose(self, history: Sequence[dict[str, Any]], progress: float) -> dict[str, str]:
        key = "clm_loss" if self.recipe.objective == "clm" else "mlm_loss"
        logs = [entry for entry in history[-LOGS_KEPT:] if key in entry]
        if not logs:
            return {}
        scored = [entry for entry in history[-LOGS_KEPT:] if f"eval_{key}" in entry]
        learning = next(self._learning(logs, scored, key, progress), None)
        return dict([*([learning] if learning else []), *self._waste(logs[-SMOOTHED_LOGS:])])

    def _learning(
        self, logs: list[Any], scored: list[Any], key: str, progress: float
    ) -> Iterator[tuple[str, str]]:
        """The likeliest cause first."""
        losses, held_out = [entry[key] for entry in logs], [entry[f"eval_{key}"] for entry in scored]
        size = min(SMOOTHED_LOGS, 1 + len(losses) // 4)
        means = [statistics.fmean(losses[at : at + size]) for at in range(len(losses) - size + 1)]
        if means[-1] > min(min(means) + DIVERGED_RISE, self.blind + 3 * DIVERGED_RISE):
            yield (
                "diverging",
                (
                    f"The run is diverging: its loss is {means[-1]:.2f}, and has been as low as "
                    f"{min(means):.2f}. Lower learning_rate and muon_learning_rate, or raise warmup_steps."
                ),
            )
        if held_out and (epochs := logs[-1]["epoch"]) > 1.5:
            has_risen = (
                held_out[-1] > min(held_out) + OVERFIT_RISE and means[-1] < held_out[-1] - OVERFIT_RISE
            )
            if has_risen or held_out[-1] - means[-1] > OVERFIT_GAP:
                yield (
                    "overfitting",
                    (
                        f"The run is overfitting after {epochs:.0f} epochs: its loss is {means[-1]:.2f} on "
                        f"training text and {held_out[-1]:.2f} on held-out text. Add text, shorten the "
                        "budget, or add dropout in model_config."
                    ),
                )
        is_fresh = bool(scored) and scored[-1]["step"] >= logs[-1]["step"]
        latest = (loss_to_judge(scored[-1], self.recipe.objective) if is_fresh else None) or means[-1]
        is_due = (progress >= 1 and (is_fresh or not self.evaluates)) or (
            0.4 <= progress < 1 and logs[-1]["step"] >= 100
        )
        evidence = ignores_word_order(scored[-1]) if is_fresh else None
        if latest > self.baseline - LEARNED_MARGIN:
            evidence = f"a loss of {latest:.2f} against {self.baseline:.2f}"
        if is_due and evidence:
            yield (
                "stuck",
                (
                    f"The model is no better than word frequencies: {evidence}. Give it a larger budget or "
                    "a smaller model, or try another learning rate. If that fails, check with 'mlm-recipe "
                    "preview' that the words are in their natural order."
                ),
            )

    def _waste(self, logs: list[Any]) -> Iterator[tuple[str, str]]:
        if (padding := statistics.fmean(entry["padding_share"] for entry in logs)) > MOST_PADDING:
            can_pack = not self.recipe.packing and self.recipe.pair_task == "none"
            fix = "Lower max_seq_length" + (", or turn packing on" if can_pack else "")
            yield (
                "padding",
                f"{padding:.0%} of each batch is padding, which costs time and teaches nothing. {fix}.",
            )
        waiting = statistics.fmean(entry.get("data_wait_share", 0) for entry in logs)
        if waiting > MOST_WAITING and logs[-1]["seconds"] > SETTLED_SECONDS:
            fix = "Turn streaming off" if self.recipe.streaming else "Raise dataloader_num_workers"
            yield (
                "waiting",
                f"The run waits for data {waiting:.0%} of the time. {fix}, or keep the corpus on a faster "
                "disk.",
            )
