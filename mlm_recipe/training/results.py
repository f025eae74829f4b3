"""What a finished run puts in `all_results.json`."""

import math
from typing import Any

from mlm_recipe.training.run_trainer import RunTrainer


def final_results(trainer: RunTrainer) -> dict[str, Any]:
    """The last log and evaluation, and the run's totals."""
    parts, budget, tokens = trainer.parts, trainer.budget, trainer._tokens_trained
    latest: dict[str, Any] = {}
    for entry in trainer.state.log_history:
        if "train_runtime" not in entry:
            latest |= entry
        if not entry["step"]:
            latest |= {f"initial_{key}": value for key, value in entry.items() if key.startswith("eval_")}
    if "eval_loss" in latest:
        latest["word_frequency_loss"] = parts.baseline
    latest = {key: value if math.isfinite(value) else None for key, value in latest.items()}
    return latest | {
        "train_loss": latest["loss"],
        "train_runtime": latest["seconds"],
        "train_tokens": tokens,
        "tokens_per_second": tokens / (budget.seconds - (budget.setup_seconds or 0)),
        "train_flops": tokens * parts.flops_per_token,
        "targets_per_gigaflop": 1e9 * parts.recipe.signal_density / parts.flops_per_token,
        "parameters": sum(weight.numel() for weight in trainer.plain_model.parameters()),
        "skipped_steps": len(trainer.skipped.steps),
        "world_size": trainer.args.world_size,
        "distributed_type": trainer.accelerator.distributed_type.value,
        "precision": trainer.args.mixed_precision.replace("no", "fp32"),
    }
