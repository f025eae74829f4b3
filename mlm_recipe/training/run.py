"""One run, from its recipe to its finished folder."""

import copy
import os
import time
from typing import Any, Self

import torch
from accelerate.utils import broadcast_object_list
from transformers import set_seed

from mlm_recipe.collation.collator import RunCollator
from mlm_recipe.collation.stream import held_out_streams, training_stream
from mlm_recipe.collation.template import Template
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.preparing import Corpus, CorpusRequest
from mlm_recipe.files import write_json
from mlm_recipe.messages import RecipeError, count, log
from mlm_recipe.models.building import build_model
from mlm_recipe.models.counts import start_from_counts
from mlm_recipe.models.neighbours import look_at_neighbours
from mlm_recipe.models.pretraining import PretrainingModel
from mlm_recipe.training import arguments, checkpoints, hardware, planning
from mlm_recipe.training.budget import Budget
from mlm_recipe.training.run_folder import RESULTS_FILE, RunFolder
from mlm_recipe.training.run_trainer import RunTrainer
from mlm_recipe.training.schedules import stock_shape


class Run:
    """Making one checks all that can be checked before the long work, and writes nothing."""

    def __init__(self, recipe: Recipe) -> None:
        self.is_main = os.environ.get("RANK", "0") == "0"
        self.device = hardware.device_type(recipe)
        self.precision = hardware.choose_precision(recipe.precision, self.device)
        self.request = CorpusRequest(recipe)
        self.folder = RunFolder(recipe, self.request.fingerprint)
        self.recipe = recipe.replace(**self.folder.earlier_choices())
        self.trainer: RunTrainer | None = None
        self.args = arguments.training_arguments(recipe, self.device, self.precision)
        arguments.stated_batch_size(self.recipe)
        stock_shape(recipe, steps=1000)
        planning.check_model(self.recipe, self.request.given_tokenizer)
        if self.request.given_tokenizer is not None:
            Template.of(self.request.given_tokenizer, recipe.pair_task != "none").room(recipe.max_seq_length)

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

    def train(self, corpus: Corpus, other_results: dict[str, float]) -> dict[str, Any]:
        started = time.monotonic()
        hardware.keep_freed_memory()
        stream = training_stream(corpus.train, corpus.tokenizer, self.recipe)
        held_out = held_out_streams(corpus.held_out, corpus.tokenizer, self.recipe)
        checkpoint = checkpoints.newest_whole(self.folder.path)
        args = self.args

        workload = planning.Workload(
            corpus.tokenizer, stream.layout, sum(map(len, held_out)), args.device, self.precision
        )
        # Timing the hardware gives each process its own answer, so the first one's counts.
        [recipe] = broadcast_object_list([planning.plan(self.recipe, workload)])
        model = self._new_model(recipe, corpus, is_resumed=checkpoint is not None)
        arguments.lay_out_batches(args, recipe, model)
        if self.is_main:
            self.folder.claim()
            self.folder.record(recipe)

        tokenizer = copy.deepcopy(corpus.tokenizer)
        tokenizer.model_max_length = recipe.max_seq_length  # the saved model has seen no longer row
        collator = RunCollator.from_recipe(tokenizer, recipe)
        self.trainer = RunTrainer(
            model, args, recipe, Budget(recipe, stream.layout, started), collator, stream, held_out
        )
        self._announce(self.trainer, checkpoint)
        self.trainer.run(checkpoint)
        self.trainer.save_model()
        results = self.trainer.results() | other_results | {"precision": self.precision}
        if self.is_main:
            write_json(self.folder.path / RESULTS_FILE, results)
        return results

    def _new_model(self, recipe: Recipe, corpus: Corpus, is_resumed: bool) -> PretrainingModel:
        set_seed(recipe.seed)
        model = build_model(
            str(recipe.model_type),
            corpus.tokenizer,
            model_config=recipe.model_config,
            pair_task=recipe.pair_task,
            max_seq_length=recipe.max_seq_length,
        )
        model.stock.set_attn_implementation(hardware.attention_implementation(self.device, self.precision))
        if recipe.embedding_init == "counts" and not is_resumed:
            start_from_counts(model, corpus.train.ids, corpus.token_counts)
        if recipe.attention_init == "neighbours" and not is_resumed:
            look_at_neighbours(model)
        return model

    def _announce(self, trainer: RunTrainer, checkpoint: Any) -> None:
        recipe, args, config = trainer.recipe, trainer.args, trainer.model.config
        parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
        length = f"{recipe.max_seconds:g} seconds" if recipe.max_seconds else count(args.max_steps, "step")
        log.info(
            f"Model: {config.model_type}, {count(config.num_hidden_layers, 'layer')} of {config.hidden_size}, "
            f"{parameters:,} parameters.\n"
            f"Batch: {recipe.global_batch_size} × {recipe.max_seq_length} tokens (processes {args.world_size}, "
            f"passes {args.gradient_accumulation_steps}, rows a pass {args.per_device_train_batch_size}).\n"
            f"Optimizer: {recipe.optim}, learning_rate {recipe.learning_rate:g}"
            f"{f', muon_learning_rate {recipe.muon_learning_rate:g}' if recipe.optim == 'muon' else ''}.\n"
            f"Training for {length} on the {self.device} in {self.precision}. All settings: {self.folder.path / 'recipe.yaml'}"
        )
        if checkpoint is not None:
            log.info(f"Resuming from {checkpoint[0]}.")
