"""The trainer of a recipe: repeatable steps under any budget."""

import logging
import math
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback, TrainingArguments

from mlm_recipe.collation.held_out import ShuffledWords
from mlm_recipe.collation.masking import Masker
from mlm_recipe.collation.run_data import HeldOut
from mlm_recipe.messages import Stopped
from mlm_recipe.models.flops import flops_per_token
from mlm_recipe.models.pretraining import PretrainingModel
from mlm_recipe.optim.building import OWN_OPTIMIZERS, own_optimizer
from mlm_recipe.optim.schedules import Rates, rate_factor
from mlm_recipe.run_folder import METRICS_FILE
from mlm_recipe.training import memory, sharding
from mlm_recipe.training.batches import MicroBatches, RunLoader
from mlm_recipe.training.callbacks import MetricsFile, Pacing, ProgressDisplay, StepStart
from mlm_recipe.training.candidates import CandidateSampler
from mlm_recipe.training.health import Health
from mlm_recipe.training.metrics import mixed_metrics
from mlm_recipe.training.parts import RunParts
from mlm_recipe.training.resumable import ResumableTrainer


class RunTrainer(ResumableTrainer):
    def __init__(self, model: PretrainingModel, args: TrainingArguments, parts: RunParts) -> None:
        recipe, budget, team, tokenizer = parts.recipe, parts.budget, parts.team, parts.tokenizer
        self.candidates, drawn = model.config.vocab_size, recipe.softmax_candidates  # in the latest step
        self.sampler = (
            CandidateSampler(parts.token_counts, self.candidates, drawn, recipe.order_seed) if drawn else None
        )
        args.max_steps, args.learning_rate = budget.max_steps, recipe.learning_rate
        args.eval_on_start &= bool(parts.held_out) and parts.checkpoint is None
        self.pacing = Pacing(recipe, budget, team, bool(parts.held_out))
        self.metrics_file = MetricsFile(Path(args.output_dir, METRICS_FILE))
        self.masker = Masker.from_recipe(tokenizer, recipe)
        shares = args.gradient_accumulation_steps * args.world_size
        batches = MicroBatches(parts.feed.streams, self.masker, tokenizer.pad_token_id, shares)
        self.health = Health(recipe, budget, parts.baseline, model.config.vocab_size, bool(parts.held_out))
        callbacks = [
            StepStart(recipe.seed),
            self.pacing,
            self.metrics_file,
            ProgressDisplay(budget),
            self.health,
        ]
        super().__init__(
            model, args, parts, train_dataset=batches, eval_dataset=parts.held_out, callbacks=callbacks
        )
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        self.loader = RunLoader(batches, budget, self.args, lambda: self.state.global_step)

    def run(self) -> None:
        """To the end of the budget, unless it raises `Stopped`."""
        checkpoint = self.parts.checkpoint
        if checkpoint is not None:
            self._restore(checkpoint)
            if self.budget.progress(checkpoint.progress.step) >= 1:  # only the export is left
                self.metrics_file.on_train_begin(self.args, self.state, self.control)
                return
        # It would warn that the size of a pass has changed, which here is no part of the experiment.
        logging.getLogger("transformers.trainer_utils").setLevel(logging.ERROR)
        try:
            with self.pacing.stop_request:
                self.train(resume_from_checkpoint=checkpoint and str(checkpoint.folder))
        finally:
            self.loader.close()
        if self.pacing.progress < 1:
            raise Stopped(self.pacing.stop_signal, self.folder / f"checkpoint-{self.state.global_step}")
        self._gather_weights()

    # Setting up

    def _check_engine(self) -> None:
        if sharding.is_requested():
            sharding.set_up(self.accelerator, self._pretraining_model)
            self.is_fsdp_enabled = True

    def get_train_dataloader(self) -> Any:
        return self.loader

    def create_optimizer(self, *args: Any) -> Any:
        if self.recipe.optim in OWN_OPTIMIZERS:
            self.optimizer = own_optimizer(self._pretraining_model, self.recipe, self.args.mixed_precision)
        return super().create_optimizer(*args)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        self.lr_scheduler = Rates(self.optimizer, rate_factor(self.recipe, self.budget))
        return self.lr_scheduler

    def _prepare_for_training(self, *args: Any, **keys: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **keys)
        # One process can start again after running out of memory. Several would wait for each other.
        if self.team.size > 1 and not self.is_fsdp_enabled:
            rows = self.args.per_device_train_batch_size
            fits = memory.pass_fits(self._pretraining_model, self.masker, self.recipe, rows, self.accelerator)
            if not all(self.team.gather(fits)):
                raise memory.DoesNotFit
        return prepared

    # A step

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        counts = super()._get_num_items_in_batch(batch_samples, device)
        self._sums_before_step = dict(self._tally.sums)
        if self.sampler is not None:
            self.candidates = self.sampler.add_to(batch_samples, self.state.global_step, self.accelerator)
        return counts

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> float:
        """It is the same in every process, so they all skip the same steps."""
        norm, step = (
            float(sharding.whole(super()._get_grad_norm(model, grad_norm))),
            self.state.global_step + 1,
        )
        if not math.isfinite(norm):
            self._tally.sums = self._sums_before_step
            if not self.args.fp16:  # a loss scaler skips the step itself
                model.zero_grad()
            if problem := self.skipped.add(step, is_last=step >= self.args.max_steps):
                raise self.team.shared_error(problem)
        return norm

    def _training_metrics(self, totals: dict[str, float], seconds: float) -> dict[str, float]:
        density = (totals["mlm_count"] + totals["clm_count"]) / totals["positions"]
        configs = [network.config for network in self._pretraining_model.networks]
        flops = flops_per_token(configs, self.budget.length_changes[-1][1], density, self.candidates)
        speed = flops * (totals["positions"] - totals["padding"]) / seconds
        metrics = super()._training_metrics(totals, seconds)
        self._require_finite(metrics["loss"], "training loss")
        if not density and self.skipped.steps[-1:] == [self.state.global_step]:
            metrics["loss"] = math.nan  # every step since the last log was skipped
        utilisation = speed / (self.parts.top_speed * self.args.world_size)
        metrics["data_wait_share"], self.loader.waited = min(1.0, self.loader.waited / seconds), 0.0
        return metrics | {"model_flop_utilisation": utilisation, "skipped_steps": len(self.skipped.steps)}

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs["seconds"] = self.budget.seconds
        super().log(logs, start_time)
        self._require_finite(logs.get("eval_loss", 0), "held-out loss")

    # Evaluation

    def _held_out_metrics(self, data: list[HeldOut]) -> dict[str, float]:
        scoring = self._held_out_pass()
        parts = [(each.name, each.weight, scoring.text_totals(each.streams, self.masker)) for each in data]
        metrics = mixed_metrics(parts, self._pretraining_model.loss_weights)
        if self.parts.checks_word_order and self.budget.progress(self.state.global_step) >= 1:
            task = "clm" if self.recipe.objective == "clm" else "mlm"
            shuffled = scoring.totals(ShuffledWords(data[0].streams[0], self.masker, self.parts.tokenizer))
            losses = [
                each[f"{task}_loss_sum"] / max(1, each[f"{task}_count"]) for each in (shuffled, parts[0][2])
            ]
            metrics["word_order_gain"] = losses[0] - losses[1]
        return metrics | ({"word_frequency_loss": self.parts.baseline} if "loss" in metrics else {})
