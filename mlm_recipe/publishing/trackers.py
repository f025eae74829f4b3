"""Sends a run's metrics to Weights & Biases or TensorBoard, from the main process, if the recipe asks."""

import importlib.util
import math
import os
from collections.abc import Sequence
from typing import Any

from transformers import TrainerCallback

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.evaluation.examples import FilledMask
from mlm_recipe.messages import RecipeError, log, summary
from mlm_recipe.training.scores import is_closing_summary

STEP = "train/global_step"


def _named(logs: dict[str, Any]) -> dict[str, float]:
    return {
        f"eval/{key[5:]}" if key.startswith("eval_") else f"train/{key}": value for key, value in logs.items()
    }


class WeightsAndBiases:
    def __init__(self, recipe: Recipe, run_id: str, first_step: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.is_callers = wandb.run is not None
        if self.is_callers:  # it stays open, and its own settings and charts stay as they are
            self.run = wandb.run
            self.run.config.update({"mlm_recipe": recipe.to_dict()}, allow_val_change=True)
            return
        folder = recipe.folder
        settings: dict[str, Any] = {
            "project": recipe.project or os.environ.get("WANDB_PROJECT", "mlm-recipe"),
            "name": recipe.trainer_options.get("run_name") or folder.resolve().name,
            "id": run_id,
            "dir": folder,
            "config": recipe.to_dict(),
            "allow_val_change": True,  # a budget can grow
            "settings": wandb.Settings(console="off", disable_git=True, save_code=False, quiet=True),
        }
        problem = None
        if os.environ.get("WANDB_MODE", "online") == "online":
            try:
                if wandb.login(prompt=False, verify=False):
                    self.run = wandb.init(**settings, resume="allow")
                else:
                    problem = "There is no Weights & Biases login"
            except Exception as error:
                problem = f"Weights & Biases cannot be reached ({type(error).__name__})"
        else:
            self.run = wandb.init(**settings)
        if problem:
            log.warning(
                f"{problem}, so the run is logged offline. 'wandb sync' uploads {folder / 'wandb'} later."
            )
            self.run = wandb.init(**settings, mode="offline")
        self.run.define_metric("*", step_metric=STEP)

    def log(self, step: int, logs: dict[str, Any]) -> None:
        self.run.log(_named(logs) | {STEP: step})

    def finish(self, results: dict[str, Any], rows: list[list[str]]) -> None:
        import wandb

        if rows:
            table = wandb.Table(["text", "answer", "guesses"], rows)
            self.run.log({"predictions": table, STEP: results["step"]})
        self.run.summary.update(results)

    def close(self, has_failed: bool) -> None:
        if not self.is_callers:
            self.run.finish(exit_code=int(has_failed))


class TensorBoard:
    def __init__(self, recipe: Recipe, run_id: str, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Steps past the checkpoint are about to be done again.
        folder = recipe.folder / "tensorboard"
        self.writer = SummaryWriter(str(folder), purge_step=first_step + 1 if first_step else None)
        self.writer.add_text("recipe", _as_code(f"{key}: {value}" for key, value in recipe.to_dict().items()))

    def log(self, step: int, logs: dict[str, Any]) -> None:
        for name, value in _named(logs).items():
            self.writer.add_scalar(name, math.nan if value is None else value, step)

    def finish(self, results: dict[str, Any], rows: list[list[str]]) -> None:
        if rows:
            self.writer.add_text("predictions", _as_code(map(" | ".join, rows)), results["step"])

    def close(self, has_failed: bool) -> None:
        self.writer.close()


def _as_code(lines: Any) -> str:
    """TensorBoard reads text as Markdown."""
    return "\n".join(f"    {' '.join(line.split())}" for line in lines)


TRACKERS = {"wandb": WeightsAndBiases, "tensorboard": TensorBoard}


def check_trackers(recipe: Recipe) -> None:
    for name in sorted(TRACKERS.keys() & (recipe.report_to or ())):
        if importlib.util.find_spec(name) is None:
            raise RecipeError(f"report_to {name} needs its package. Run 'pip install {name}'.")


class Tracking(TrainerCallback):
    """A tracker that fails never ends a run."""

    def __init__(self, recipe: Recipe, run_id: str, is_main: bool) -> None:
        self.recipe, self.run_id, self.open = recipe, run_id, list[Any]()
        self.waiting = [name for name in recipe.report_to or () if name in TRACKERS and is_main]

    def _start(self, step: int) -> None:
        while self.waiting:
            name = self.waiting.pop()
            try:
                self.open.append(TRACKERS[name](self.recipe, self.run_id, step))
            except Exception as error:
                log.warning(
                    f"{name} did not start ({summary(error)}). The metrics are still in metrics.jsonl."
                )

    def _tell(self, method: str, *arguments: Any) -> None:
        for tracker in list(self.open):
            try:
                getattr(tracker, method)(*arguments)
            except Exception as error:
                self.open.remove(tracker)
                log.warning(f"{type(tracker).__name__} failed ({summary(error)}), and gets no more metrics.")

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._start(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if not is_closing_summary(logs):
            self._tell("log", state.global_step, logs)

    def finish(self, results: dict[str, Any], examples: Sequence[FilledMask]) -> None:
        self._start(results["step"])
        # Examples quote the user's text, and a list in the results names the user's classes.
        shared = examples if self.recipe.report_examples else ()
        figures = {key: value for key, value in results.items() if not isinstance(value, list)}
        self._tell("finish", figures, [[each.text, each.answer, each.guess_list] for each in shared])

    def __enter__(self) -> "Tracking":
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        self._tell("close", kind is not None)
