"""One run, from its recipe to its finished folder."""

import copy
import os
import time
from typing import Any, Self

import torch
from accelerate.utils import broadcast_object_list
from transformers import set_seed

from mlm_recipe.collation.stream import Stream, held_out_streams, training_stream
from mlm_recipe.collation.template import Template
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.preparing import Corpus, CorpusRequest
from mlm_recipe.corpus.tokenizer import maskable_table
from mlm_recipe.corpus.units import MaskingUnits
from mlm_recipe.files import write_json
from mlm_recipe.messages import RecipeError, count, log
from mlm_recipe.models.building import new_model
from mlm_recipe.models.counts import start_from_counts
from mlm_recipe.models.neighbours import look_at_neighbours
from mlm_recipe.models.pretraining import PretrainingModel
from mlm_recipe.training import arguments, checkpoints, hardware, planning
from mlm_recipe.training.budget import Budget
from mlm_recipe.training.run_folder import RESULTS_FILE, RunFolder
from mlm_recipe.training.run_trainer import RunData, RunTrainer
from mlm_recipe.training.schedules import stock_shape
from mlm_recipe.training.shapes import checked_config


class Run:
    """Making one checks all that can be checked before the long work, and writes nothing."""

    def __init__(self, recipe: Recipe) -> None:
        self.is_main = os.environ.get("RANK", "0") == "0"
        self.device = hardware.device_type(recipe)
        self.precision = hardware.choose_precision(recipe.precision, self.device)
        self.request = CorpusRequest(recipe)
        self.folder = RunFolder(recipe, self.request.fingerprint)
        self.recipe = recipe.replace(**self.folder.earlier_choices())
        self.args = arguments.training_arguments(recipe, self.device, self.precision)
        arguments.stated_batch_size(self.recipe)
        stock_shape(recipe, steps=1000)
        config = checked_config(self.recipe, self.request.given_tokenizer)
        arguments.check_computation(self.args, recipe, config)
        if (tokenizer := self.request.given_tokenizer) is not None:
            Template.of(tokenizer, recipe.pair_task != "none").room(recipe.phases[0][0])
            maskable_table(tokenizer, recipe.never_mask)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: Any, _: Any) -> None:
        self.folder.lock.release()
        if error is None and torch.distributed.is_initialized():
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()
        if isinstance(error, torch.OutOfMemoryError):
            raise RecipeError(
                "The device ran out of memory. Lower --per_device_train_batch_size, which leaves the "
                "experiment as it is, or add --activation_checkpointing."
            ) from None

    def train(self, corpus: Corpus) -> RunTrainer:
        trainer = self.set_up(corpus)
        checkpoint = checkpoints.newest_whole(self.folder.path)
        if checkpoint is not None:
            log.info(f"Resuming from {checkpoint[0]}.")
        trainer.run(checkpoint)
        trainer.save_model()
        return trainer

    def finish(self, results: dict[str, Any]) -> None:
        if self.is_main:
            write_json(self.folder.path / RESULTS_FILE, results)

    def set_up(self, corpus: Corpus) -> RunTrainer:
        """Starts the clock, makes the open choices and claims the folder."""
        units = MaskingUnits(corpus.train, corpus.tokenizer, self.recipe)
        self.recipe = self.recipe.replace(word_splitter=units.splitter)
        started = time.monotonic()
        hardware.keep_freed_memory()
        hardware.fit_threads_to_quota()
        streams: dict[int, Stream] = {
            length: training_stream(units.store, corpus.tokenizer, self.recipe, length)
            for length, _ in self.recipe.phases
        }
        held_out = held_out_streams(corpus.held_out, corpus.tokenizer, self.recipe)
        args = self.args

        top_speed = hardware.matrix_speed(args.device, self.precision)
        workload = planning.Workload(
            corpus.tokenizer,
            streams[self.recipe.max_seq_length],
            sum(map(len, held_out)),
            self.device,
            self.precision,
            args.world_size,
            top_speed,
        )
        # Timing the hardware gives each process its own answer, so the first one's counts.
        [recipe] = broadcast_object_list([planning.plan(self.recipe, workload)])
        model = self._new_model(recipe, corpus, is_resumed=bool(checkpoints.checkpoints_in(self.folder.path)))
        arguments.lay_out_batches(args, recipe, model.config)
        if self.is_main:
            self.folder.claim()
            self.folder.record(recipe)

        tokenizer = copy.deepcopy(corpus.tokenizer)
        tokenizer.model_max_length = recipe.max_seq_length  # the saved model has seen no longer row
        data = RunData(streams, held_out, tokenizer, corpus.token_counts)
        trainer = RunTrainer(model, args, recipe, Budget(recipe, streams, started), data, top_speed)
        self._announce(trainer)
        return trainer

    def _new_model(self, recipe: Recipe, corpus: Corpus, is_resumed: bool) -> PretrainingModel:
        set_seed(recipe.seed)
        model = new_model(recipe, corpus.tokenizer, recipe.max_seq_length)
        if recipe.attn_implementation != "auto":
            for network in model.networks:
                network.stock.set_attn_implementation(recipe.attn_implementation)
        if recipe.embedding_init == "counts" and not is_resumed:
            start_from_counts(model, corpus.train.ids, corpus.token_counts)
        if recipe.attention_init == "neighbours" and not is_resumed:
            look_at_neighbours(model)
        return model

    def _announce(self, trainer: RunTrainer) -> None:
        recipe, args, batches = trainer.recipe, trainer.args, trainer.budget.batches
        config = trainer.model.config
        parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
        shape = f"{count(config.num_hidden_layers, 'layer')} of {config.hidden_size}"
        log.info(f"Model: {config.model_type}, {shape}, {parameters:,} parameters.")
        for generator in trainer.model.networks[1:]:
            depth = count(generator.config.num_hidden_layers, "layer")
            log.info(f"Those include a generator of {depth} of {generator.config.hidden_size}.")
        if recipe.seq_length_phases:
            short = ", ".join(f"{length} until {end:.0%}" for length, end in recipe.phases[:-1])
            log.info(f"Row length: {short} of the budget, then {recipe.max_seq_length}.")
        growth = f", growing from {batches.initial_size} rows" if batches.stages else ""
        log.info(
            f"Batch: {batches.size} × {recipe.max_seq_length} tokens{growth} (processes {args.world_size}, "
            f"passes {args.gradient_accumulation_steps}, rows a pass {args.per_device_train_batch_size})."
        )
        keys = ("optim", "learning_rate", "muon_learning_rate", "softmax_candidates")
        log.info(
            f"Settings: {', '.join(f'{key} {getattr(recipe, key)}' for key in keys if getattr(recipe, key))}."
        )
        log.info(f"All of them are in {self.folder.path / 'recipe.yaml'}.")
        length = f"{recipe.max_seconds:g} seconds" if recipe.max_seconds else count(args.max_steps, "step")
        log.info(f"Training for {length} on the {self.device} in {self.precision}.")
