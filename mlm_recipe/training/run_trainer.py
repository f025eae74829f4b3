"""`PretrainingTrainer` for a recipe: repeatable steps under any budget, saved so that they resume exactly."""

import copy
import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PrinterCallback, ProgressCallback, TrainerState, TrainingArguments

from mlm_recipe.collation.feed import Feed, HeldOut
from mlm_recipe.collation.masking import Batch, Masker
from mlm_recipe.collation.randomness import Purpose, hashed
from mlm_recipe.collation.shuffling import ShuffledWords
from mlm_recipe.collation.stream import RowStream
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.messages import Stopped
from mlm_recipe.models.exporting import export
from mlm_recipe.models.flops import flops_per_token
from mlm_recipe.models.pretraining import PretrainingModel
from mlm_recipe.training import memory, sharding
from mlm_recipe.training.batches import MicroBatches, RunLoader
from mlm_recipe.training.budget import Budget
from mlm_recipe.training.callbacks import MetricsFile, Pacing, ProgressDisplay
from mlm_recipe.training.candidates import CandidateSampler
from mlm_recipe.training.checkpoints import Checkpoint, Progress, new_checkpoint
from mlm_recipe.training.health import Health
from mlm_recipe.training.optimizers import OWN_OPTIMIZERS, own_optimizer
from mlm_recipe.training.processes import Team
from mlm_recipe.training.run_folder import METRICS_FILE
from mlm_recipe.training.schedules import Rates, rate_factor
from mlm_recipe.training.skipping import ADVICE, SkippedSteps
from mlm_recipe.training.tally import mixed_metrics
from mlm_recipe.training.trainer import PretrainingTrainer

STATE_FILE, OPTIMIZER_FILE = "trainer_state.json", "optimizer.pt"


@dataclass(frozen=True)
class RunParts:
    recipe: Recipe
    budget: Budget
    feed: Feed
    held_out: list[HeldOut]
    tokenizer: Any
    token_counts: np.ndarray
    baseline: float  # the loss of word frequencies
    checks_word_order: bool
    expected_tokens: float
    flops_per_token: float  # expected over the run
    top_speed: float  # one process's best rate of floating-point operations
    team: Team
    checkpoint: Checkpoint | None  # whose weights the model already has


class RunTrainer(PretrainingTrainer):
    def __init__(self, model: PretrainingModel, args: TrainingArguments, parts: RunParts) -> None:
        recipe, budget, tokenizer = parts.recipe, parts.budget, parts.tokenizer
        self.parts, self.recipe, self.budget, self.team = parts, recipe, budget, parts.team
        self.folder, self.candidates = Path(args.output_dir), model.config.vocab_size  # in the latest step
        drawn = recipe.softmax_candidates
        self.sampler = (
            CandidateSampler(parts.token_counts, self.candidates, drawn, recipe.order_seed) if drawn else None
        )
        # What is exported. Under FSDP it is a whole copy, in the main process's ordinary memory.
        self.plain_model = copy.deepcopy(model) if sharding.is_requested() and self.team.is_main else model
        self._model_to_shard = model
        args.max_steps, args.learning_rate = budget.max_steps, recipe.learning_rate
        args.eval_on_start &= bool(parts.held_out) and parts.checkpoint is None
        self.pacing = Pacing(recipe, budget, self.team, bool(parts.held_out))
        self.metrics_file = MetricsFile(self.folder / METRICS_FILE)
        self.masker = Masker.from_recipe(tokenizer, recipe)
        shares = args.gradient_accumulation_steps * args.world_size
        batches = MicroBatches(parts.feed.streams, self.masker, tokenizer.pad_token_id, shares)
        self.health = Health(recipe, budget, parts.baseline, model.config.vocab_size, bool(parts.held_out))
        callbacks = [self.pacing, self.metrics_file, ProgressDisplay(budget), self.health]
        super().__init__(model, args, None, batches, parts.held_out, tokenizer, callbacks=callbacks)
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        self.loader = RunLoader(batches, budget, self.args, lambda: self.state.global_step)
        self.skipped = SkippedSteps([], is_scaled=args.fp16)

    def run(self) -> None:
        """To the end of the budget, unless it raises `Stopped`."""
        checkpoint = self.parts.checkpoint
        if checkpoint is not None:
            self.parts.feed.restore(checkpoint.progress.streams)
            self._tokens_trained, self.skipped.steps = (
                checkpoint.progress.tokens,
                checkpoint.progress.skipped_steps,
            )
            if self.budget.progress(checkpoint.progress.step) >= 1:  # only the export is left
                self.state = TrainerState.load_from_json(checkpoint.folder / STATE_FILE)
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

    def results(self) -> dict[str, Any]:
        """The last log and evaluation, and the run's totals."""
        latest: dict[str, Any] = {}
        for entry in self.state.log_history:
            if "train_runtime" not in entry:
                latest |= entry
            if not entry["step"]:
                latest |= {f"initial_{key}": value for key, value in entry.items() if key.startswith("eval_")}
        if "eval_loss" in latest:
            latest["word_frequency_loss"] = self.parts.baseline
        training_seconds = self.budget.seconds - (self.budget.setup_seconds or 0)
        return {key: value if math.isfinite(value) else None for key, value in latest.items()} | {
            "train_loss": latest["loss"] if math.isfinite(latest["loss"]) else None,
            "train_runtime": latest["seconds"],
            "train_tokens": self._tokens_trained,
            "tokens_per_second": self._tokens_trained / training_seconds,
            "train_flops": self._tokens_trained * self.parts.flops_per_token,
            "targets_per_gigaflop": 1e9 * self.recipe.signal_density / self.parts.flops_per_token,
            "parameters": sum(weight.numel() for weight in self.plain_model.parameters()),
            "skipped_steps": len(self.skipped.steps),
            "world_size": self.args.world_size,
            "distributed_type": self.accelerator.distributed_type.value,
            "precision": self.args.mixed_precision.replace("no", "fp32"),
        }

    # Setting up

    def _check_engine(self) -> None:
        if sharding.is_requested():
            sharding.set_up(self.accelerator, self._model_to_shard)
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
        """Also begins the step. Its rate and its dropout follow from its number, so neither is saved."""
        step = self.state.global_step
        self.lr_scheduler.set_step(step)
        seed = int(hashed(Purpose.DROPOUT, self.recipe.seed, step, self.team.rank)[0] >> 1)
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        counts = super()._get_num_items_in_batch(batch_samples, device)
        self._sums_before_step = dict(self._tally.sums)
        if self.sampler is not None:
            self.candidates = self.sampler.add_to(batch_samples, step, self.accelerator)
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

    def _require_finite(self, value: float, name: str) -> None:
        if not math.isfinite(value):
            raise self.team.shared_error(
                f"The {name} is not finite at step {self.state.global_step:,}. {ADVICE}"
            )

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs["seconds"] = self.budget.seconds
        super().log(logs, start_time)
        self._require_finite(logs.get("eval_loss", 0), "held-out loss")

    # Evaluation

    def _held_out_metrics(self, data: list[HeldOut]) -> dict[str, float]:
        parts = [(each.name, each.weight, self._held_out_totals(each.streams)) for each in data]
        metrics = mixed_metrics(parts, self._pretraining_model.loss_weights)
        if self.parts.checks_word_order and self.budget.progress(self.state.global_step) >= 1:
            task = "clm" if self.recipe.objective == "clm" else "mlm"
            shuffled = super()._held_out_totals(ShuffledWords(data[0].streams[0], self.processing_class))
            losses = [
                each[f"{task}_loss_sum"] / max(1, each[f"{task}_count"]) for each in (shuffled, parts[0][2])
            ]
            metrics["word_order_gain"] = losses[0] - losses[1]
        return metrics | ({"word_frequency_loss": self.parts.baseline} if "loss" in metrics else {})

    def _held_out_batch(self, data: RowStream | ShuffledWords, positions: range) -> Batch:
        masker = self.masker.held_out()
        return (
            data.batch(masker, positions)
            if isinstance(data, ShuffledWords)
            else masker.batch(data.read(positions))
        )

    def _held_out_totals(self, data: list[RowStream]) -> dict[str, float]:
        totals = super()._held_out_totals(data[0])
        for pairs in data[1:]:
            found = super()._held_out_totals(pairs)
            totals |= {name: value for name, value in found.items() if name.startswith("pair_")}
        return totals

    # Checkpoints

    def _gather_weights(self) -> None:
        if self.is_fsdp_enabled:
            sharding.copy_weights(self._pretraining_model, self.plain_model if self.team.is_main else None)
        size = self.team.first(lambda: float(torch.nn.utils.get_total_norm(self.plain_model.parameters())))
        self._require_finite(size, "size of the weights")

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step, budget = self.state.global_step, self.budget
        self._gather_weights()
        optimizer_state = sharding.whole_optimizer_state(self.optimizer, is_kept=self.team.is_main)
        progress = Progress(
            step,
            budget.batches.first_row(step),
            budget.seconds,
            budget.setup_seconds or 0,
            self._tokens_trained,
            self._tally.totals(self.accelerator) | {"seconds": time.monotonic() - self._tally_start},
            self.skipped.steps,
            [change for change in budget.length_changes if change[0] < step],
            self.parts.feed.state(),
        )

        def write() -> None:
            with new_checkpoint(self.folder, progress, self.recipe.save_total_limit) as draft:
                export(self.plain_model, self.processing_class, draft)
                torch.save(optimizer_state, draft / OPTIMIZER_FILE)
                self._save_scaler(str(draft))
                self.state.save_to_json(draft / STATE_FILE)

        self.team.first(write)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        saved = torch.load(Path(checkpoint, OPTIMIZER_FILE), map_location="cpu", weights_only=True)
        sharding.load_optimizer_state(self.optimizer, saved)
        assert self.parts.checkpoint is not None
        unlogged = dict(self.parts.checkpoint.progress.unlogged)
        self._tally_start -= unlogged.pop("seconds")
        self._tally.add(unlogged if self.team.is_main else {})

    def _load_scaler(self, checkpoint: str) -> None:
        if self.accelerator.scaler is not None:  # the precision may have changed since
            super()._load_scaler(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights were loaded before they could be sharded."""

    def _load_rng_state(self, checkpoint: str) -> None:
        """Each step seeds itself."""
