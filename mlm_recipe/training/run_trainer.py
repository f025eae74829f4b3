"""`PretrainingTrainer` for a recipe: repeatable batches, any budget, and atomic checkpoints."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PrinterCallback, ProgressCallback, TrainerState, TrainingArguments

from mlm_recipe.collation.feed import Feed, HeldOut
from mlm_recipe.collation.masking import Batch, Masker
from mlm_recipe.collation.stream import RowStream
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.files import unfinished
from mlm_recipe.messages import RecipeError
from mlm_recipe.models.flops import flops_per_token
from mlm_recipe.models.pretraining import PretrainingModel
from mlm_recipe.training import checkpoints
from mlm_recipe.training.batches import MicroBatches, RunLoader
from mlm_recipe.training.budget import Budget
from mlm_recipe.training.callbacks import MetricsFile, Pacing, ProgressDisplay
from mlm_recipe.training.candidates import CandidateSampler
from mlm_recipe.training.optimizers import OWN_OPTIMIZERS, own_optimizer
from mlm_recipe.training.run_folder import METRICS_FILE
from mlm_recipe.training.schedules import rate_factor
from mlm_recipe.training.tally import FIELDS, to_metrics
from mlm_recipe.training.trainer import PretrainingTrainer

STATE_FILE = "trainer_state.json"


@dataclass(frozen=True)
class RunData:
    feed: Feed
    held_out: list[HeldOut]
    tokenizer: Any
    token_counts: np.ndarray


class RunTrainer(PretrainingTrainer):
    def __init__(
        self,
        model: PretrainingModel,
        args: TrainingArguments,
        recipe: Recipe,
        budget: Budget,
        data: RunData,
        top_speed: float,
    ) -> None:
        """`top_speed` is one process's best rate of floating-point operations."""
        self.recipe, self.budget, self.top_speed = recipe, budget, top_speed
        self.feed = data.feed
        self.folder = Path(args.output_dir)
        vocab_size, drawn = model.config.vocab_size, recipe.softmax_candidates
        self.sampler = (
            CandidateSampler(data.token_counts, vocab_size, drawn, recipe.order_seed) if drawn else None
        )
        self.candidates = vocab_size  # in the latest step
        args.max_steps, args.learning_rate = budget.max_steps, recipe.learning_rate
        args.eval_on_start &= bool(data.held_out)
        callbacks = [
            Pacing(recipe, budget, bool(data.held_out)),
            MetricsFile(self.folder / METRICS_FILE),
            ProgressDisplay(budget),
        ]
        masker = Masker.from_recipe(data.tokenizer, recipe)
        self.held_out_masker = masker.held_out()
        shares = args.gradient_accumulation_steps * args.world_size
        batches = MicroBatches(data.feed.streams, masker, data.tokenizer.pad_token_id, shares)
        super().__init__(model, args, None, batches, data.held_out, data.tokenizer, callbacks=callbacks)
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)

    def run(self, checkpoint: tuple[Path, checkpoints.Progress] | None) -> None:
        if checkpoint is None:
            self.train()
            return
        folder, progress = checkpoint
        self.budget.resume(progress.seconds, progress.setup_seconds)
        self.budget.length_changes = progress.length_changes
        self.feed.restore(progress.streams)
        self._tokens_trained, self.args.eval_on_start = progress.tokens, False
        if progress.is_last:  # only the export is left
            self._load_from_checkpoint(str(folder))
            self.state = TrainerState.load_from_json(folder / STATE_FILE)
        else:
            self.train(resume_from_checkpoint=str(folder))

    def results(self) -> dict[str, Any]:
        """The last log and evaluation, and the run's totals."""
        latest: dict[str, Any] = {}
        for entry in self.state.log_history:
            if "train_runtime" not in entry:
                latest |= entry
            if not entry["step"]:
                latest |= {f"initial_{key}": value for key, value in entry.items() if key.startswith("eval_")}
        training_seconds = self.budget.seconds - (self.budget.setup_seconds or 0)
        return latest | {
            "train_loss": latest["loss"],
            "train_runtime": latest["seconds"],
            "train_tokens": self._tokens_trained,
            "tokens_per_second": self._tokens_trained / training_seconds,
            "world_size": self.args.world_size,
            "precision": self.args.mixed_precision.replace("no", "fp32"),
        }

    def get_train_dataloader(self) -> Any:
        return RunLoader(self.train_dataset, self.budget, self.args, lambda: self.state.global_step)

    def create_optimizer(self, *args: Any) -> Any:
        if self.recipe.optim in OWN_OPTIMIZERS:
            self.optimizer = own_optimizer(self._pretraining_model, self.recipe, self.args.mixed_precision)
        return super().create_optimizer(*args)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, rate_factor(self.recipe, self.budget)
        )
        return self.lr_scheduler

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        counts = super()._get_num_items_in_batch(batch_samples, device)
        if self.sampler is not None:
            self.candidates = self.sampler.add_to(batch_samples, self.state.global_step, self.accelerator)
        return counts

    def _speed_metrics(self, totals: dict[str, float], seconds: float) -> dict[str, float]:
        density = (totals["mlm_count"] + totals["clm_count"]) / totals["positions"]
        configs = [network.config for network in self._pretraining_model.networks]
        flops = flops_per_token(configs, self.budget.length_changes[-1][1], density, self.candidates)
        speed = flops * (totals["positions"] - totals["padding"]) / seconds
        utilisation = speed / (self.top_speed * self.args.world_size)
        return super()._speed_metrics(totals, seconds) | {"model_flop_utilisation": utilisation}

    def _held_out_metrics(self, data: list[HeldOut]) -> dict[str, float]:
        """Of each named corpus, and of all together as their weights mix them."""
        weights, metrics = self._pretraining_model.loss_weights, dict[str, float]()
        parts = [(each, self._held_out_totals(each.streams)) for each in data]
        mixed, tokens = (
            dict.fromkeys(FIELDS, 0.0),
            sum(totals["real_tokens"] for each, totals in parts if each.weight),
        )
        for each, totals in parts:
            for name, value in totals.items():
                mixed[name] += value * (each.weight * tokens / max(1, totals["real_tokens"]))
            if each.name:
                metrics |= {
                    f"{each.name}_{name}": value for name, value in to_metrics(totals, weights).items()
                }
        return (to_metrics(mixed, weights) if tokens else {}) | metrics

    def _held_out_batch(self, data: RowStream, positions: range) -> Batch:
        return self.held_out_masker.batch(data.read(positions))

    def _held_out_totals(self, data: list[RowStream]) -> dict[str, float]:
        totals = super()._held_out_totals(data[0])
        for pairs in data[1:]:
            totals |= {
                name: value
                for name, value in super()._held_out_totals(pairs).items()
                if name.startswith("pair_")
            }
        return totals

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs["seconds"] = self.budget.seconds
        super().log(logs, start_time)
        if "loss" in logs and not (math.isfinite(logs["loss"]) and self._has_finite_weights()):
            raise RecipeError(
                f"The loss or the weights are not finite by step {self.state.global_step:,}, so the run has "
                "stopped; earlier checkpoints are kept. Lower the learning rate or lengthen the warm-up, in "
                "a new output_dir."
            )

    def _has_finite_weights(self) -> bool:
        return bool(torch.nn.utils.get_total_norm(self._pretraining_model.parameters()).isfinite())

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = self.folder / f"checkpoint-{self.state.global_step}"
        draft = unfinished(folder)
        if self.args.should_save:
            for leftover in self.folder.glob(unfinished(Path("checkpoint-*")).name):
                shutil.rmtree(leftover)
            draft.mkdir()
        self.accelerator.wait_for_everyone()
        for save in (self._save, self._save_optimizer_and_scheduler, self._save_scaler, self._save_rng_state):
            save(str(draft))
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            self.state.save_to_json(draft / STATE_FILE)
            budget, is_last = self.budget, self.budget.progress(self.state.global_step) >= 1
            checkpoints.seal(
                draft,
                checkpoints.Progress(
                    budget.seconds,
                    budget.setup_seconds or 0,
                    self._tokens_trained,
                    is_last,
                    [change for change in budget.length_changes if change[0] < self.state.global_step],
                    self.feed.state(),
                ),
            )
            shutil.rmtree(folder, ignore_errors=True)  # a damaged one from before a resume
            draft.rename(folder)
            checkpoints.remove_old(folder, self.recipe.save_total_limit)
