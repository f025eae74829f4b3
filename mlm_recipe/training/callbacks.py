"""When a run steps, logs, evaluates, saves and stops, and how it shows that."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import TrainerCallback

from mlm_recipe.collation.randomness import Purpose, hashed
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.files import write_text
from mlm_recipe.messages import log
from mlm_recipe.planning.budget import Budget
from mlm_recipe.training.distributed import Team
from mlm_recipe.training.stopping import StopRequest

SECONDS_BETWEEN_LINES = 15
BASELINES = dict.fromkeys(("mlm", "clm"), ("word frequencies", "word_frequency_loss"))
BASELINES["rtd"] = ("trivial", "rtd_baseline_loss")
TASK_LABELS = {"mlm": "masked", "clm": "next-token", "rtd": "detection", "pair": "pair"}


class StepStart(TrainerCallback):
    """A step's rate and its dropout follow from its number, so neither is saved."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_step_begin(self, args: Any, state: Any, control: Any, lr_scheduler: Any, **_: Any) -> None:
        lr_scheduler.set_step(state.global_step)
        seed = int(hashed(Purpose.DROPOUT, self.seed, state.global_step, args.process_index)[0] >> 1)
        torch.default_generator.manual_seed(seed)
        if args.device.type != "cpu":
            torch.get_device_module(args.device).manual_seed(seed)


class Pacing(TrainerCallback):
    def __init__(self, recipe: Recipe, budget: Budget, team: Team, can_evaluate: bool) -> None:
        self.recipe, self.budget, self.can_evaluate = recipe, budget, can_evaluate
        self.team, self.stop_request, self.stop_signal = team, StopRequest(), 0
        self.progress = self.saved_at = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.budget.read_clock(self.team)
        self.progress, self.saved_at = self.budget.progress(state.global_step), self.budget.seconds

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
        if not state.global_step:  # a large model's could use up the warm-up, or the whole budget
            self.budget.leave_out(metrics["eval_runtime"])

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        recipe, budget, step = self.recipe, self.budget, state.global_step
        self.stop_signal = budget.read_clock(self.team, self.stop_request.signal)
        before, self.progress = self.progress, budget.progress(step)
        state.epoch = budget.epoch(step)
        is_last = self.progress >= 1

        def is_due(strategy: str, every: float | None) -> bool:
            if strategy == "epoch":
                return int(state.epoch) > int(budget.epoch(step - 1))
            if strategy == "no" or every is None:
                return False
            return (
                step % every == 0
                if every >= 1
                else int(self.progress / every + 1e-9) > int(before / every + 1e-9)
            )

        overdue = budget.seconds - self.saved_at >= recipe.save_seconds
        is_wanted = is_last or overdue or is_due(recipe.save_strategy, recipe.save_steps)
        if self.stop_signal or (is_wanted and recipe.save_strategy != "no"):
            control.should_save, self.saved_at = True, budget.seconds
        may_evaluate = (state.epoch if recipe.eval_strategy == "epoch" else step) >= args.eval_delay
        if self.can_evaluate and (
            is_last or (may_evaluate and is_due(recipe.eval_strategy, recipe.eval_steps))
        ):
            control.should_evaluate = True
        if is_last or is_due(recipe.logging_strategy, recipe.logging_steps):
            control.should_log = True
        control.should_training_stop |= is_last or bool(self.stop_signal)


class MetricsFile(TrainerCallback):
    """One JSON object for each log and evaluation."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:  # drops the steps after the checkpoint, which are about to be redone
            write_text(self.path, "".join(map(self._line, state.log_history)))

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(self._line(state.log_history[-1]))

    @staticmethod
    def _line(entry: dict[str, Any]) -> str:
        if "train_runtime" in entry:  # the Trainer's closing summary
            return ""
        # JSON has no spelling for NaN or infinity.
        values = {key: value if math.isfinite(value) else None for key, value in entry.items()}
        return json.dumps({"step": entry["step"]} | values) + "\n"


class ProgressDisplay(TrainerCallback):
    """A bar on a terminal, and a line now and then wherever the output goes."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self.printed_at = budget, -math.inf
        self.bar: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.start = self.budget.seconds, self.budget.progress(state.global_step)
        self.bar = tqdm(
            total=1.0,
            initial=self.start[1],
            bar_format="{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
            disable=True if args.disable_tqdm or not state.is_world_process_zero else None,
            dynamic_ncols=True,
            mininterval=0.5,
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.update(self.budget.progress(state.global_step) - self.bar.n)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        step, progress = state.global_step, self.budget.progress(state.global_step)
        if "eval_loss" in logs:
            self._print(f"step {step:,}: held-out {describe_scores(logs, 'eval_')}")
        elif "loss" in logs:
            self.bar.set_postfix_str(f"step {step:,}, loss {logs['loss']:.3f}", refresh=False)
            if progress >= 1 or self.budget.seconds - self.printed_at >= SECONDS_BETWEEN_LINES:
                self.printed_at = self.budget.seconds
                left = (
                    (self.budget.seconds - self.start[0])
                    / max(progress - self.start[1], 1e-9)
                    * (1 - progress)
                )
                self._print(
                    f"step {step:,} ({progress:.0%}, {tqdm.format_interval(left)} left): "
                    f"{describe_scores(logs)}, {logs['tokens_per_second']:,.0f} tokens/s"
                )

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.close()

    def _print(self, line: str) -> None:
        with tqdm.external_write_mode():
            log.info(line)


def describe_scores(metrics: dict[str, float], prefix: str = "") -> str:
    def describe(task: str, label: str) -> str:
        shares = ("precision", "recall") if task == "rtd" else ("accuracy",)
        parts = [f"{share} {metrics[f'{prefix}{task}_{share}']:.1%}" for share in shares]
        loss = f"{label} loss {metrics[f'{prefix}{task}_loss']:.3f}"
        name, key = BASELINES.get(task, ("", ""))
        return ", ".join(
            [loss + (f" ({name} {metrics[prefix + key]:.3f})" if prefix + key in metrics else ""), *parts]
        )

    return "; ".join(
        describe(task, label) for task, label in TASK_LABELS.items() if f"{prefix}{task}_loss" in metrics
    )
