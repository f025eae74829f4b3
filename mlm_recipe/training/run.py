"""One run, from its recipe to its finished folder."""

import copy
import os
import time
from typing import Any, Self

import torch
from accelerate.utils import broadcast_object_list
from transformers import set_seed

from mlm_recipe.collation.feed import Feed, held_out_sets
from mlm_recipe.collation.template import Template
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.preparing import Corpus, CorpusRequest
from mlm_recipe.corpus.tokenizer import maskable_table
from mlm_recipe.files import write_json
from mlm_recipe.messages import RecipeError, count, log
from mlm_recipe.models.backbones import backbone_of, shape_of
from mlm_recipe.models.building import new_model
from mlm_recipe.models.counts import start_from_counts
from mlm_recipe.models.neighbours import look_at_neighbours
from mlm_recipe.models.pretrained import model_identity, pretrained_model
from mlm_recipe.models.pretraining import PretrainingModel
from mlm_recipe.models.vocabulary import own_tokenizer
from mlm_recipe.training import arguments, checkpoints, hardware, planning
from mlm_recipe.training.budget import Budget
from mlm_recipe.training.run_folder import RESULTS_FILE, RunFolder
from mlm_recipe.training.run_trainer import RunData, RunTrainer
from mlm_recipe.training.schedules import stock_shape
from mlm_recipe.training.shapes import checked_configs, with_rows_that_fit


class Run:
    """Making one checks all that can be checked before the long work, and writes nothing."""

    def __init__(self, recipe: Recipe) -> None:
        self.is_main = os.environ.get("RANK", "0") == "0"
        self.device = hardware.device_type(recipe)
        self.precision = hardware.choose_precision(recipe.precision, self.device)
        recipe = with_rows_that_fit(recipe)
        self.request = CorpusRequest(recipe)
        origins = filter(None, (recipe.model_name_or_path, recipe.generator_name_or_path))
        starting_point = {"starting model": " ".join(map(model_identity, origins))}
        self.folder = RunFolder(recipe, self.request.fingerprint | starting_point)
        self.recipe = recipe.replace(**self.folder.earlier_choices())
        self.args = arguments.training_arguments(recipe, self.device, self.precision)
        arguments.stated_batch_size(self.recipe)
        stock_shape(recipe, steps=1000)
        self.configs = checked_configs(self.recipe, self.request.given_tokenizer)
        arguments.check_computation(self.args, recipe, self.configs[0])
        if name := recipe.model_name_or_path:
            given = self.request.given_tokenizer
            self.own_tokenizer = own_tokenizer(name, given, recipe.objective, self.configs[0].vocab_size)
        if (tokenizer := self.request.given_tokenizer) is not None:
            Template.of(tokenizer, recipe.pair_task != "none").room(recipe.phases[0][0])
            maskable_table(tokenizer, None if self.request.adds_words else recipe.never_mask)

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
        if self.checkpoint is not None:
            log.info(f"Resuming from {self.checkpoint[0]}.")
        trainer.run(self.checkpoint)
        trainer.save_model()
        return trainer

    def finish(self, results: dict[str, Any]) -> None:
        if self.is_main:
            write_json(self.folder.path / RESULTS_FILE, results)

    def set_up(self, corpus: Corpus) -> RunTrainer:
        """Starts the clock, makes the open choices and claims the folder."""
        feed = Feed(corpus, self.recipe)
        self.recipe = self.recipe.replace(word_splitter=feed.word_splitter)
        self.checkpoint = checkpoints.newest_whole(self.folder.path)
        started = time.monotonic()
        hardware.keep_freed_memory()
        hardware.fit_threads_to_quota()
        held_out = held_out_sets(corpus, self.recipe, not backbone_of(self.configs[0].model_type).is_general)
        args = self.args

        top_speed = hardware.matrix_speed(args.device, self.precision)
        workload = planning.Workload(
            corpus.tokenizer,
            feed.streams[self.recipe.max_seq_length],
            sum(len(stream) for each in held_out for stream in each.streams),
            self.device,
            self.precision,
            args.world_size,
            top_speed,
            self.configs if self.recipe.model_name_or_path else None,
        )
        # Timing the hardware gives each process its own answer, so the first one's counts.
        [recipe] = broadcast_object_list([planning.plan(self.recipe, workload)])
        model = self._new_model(recipe, corpus)
        arguments.lay_out_batches(args, recipe, model.config)
        if self.is_main:
            self.folder.claim()
            self.folder.record(recipe)

        tokenizer = copy.deepcopy(corpus.tokenizer)
        if not recipe.model_name_or_path:
            tokenizer.model_max_length = recipe.max_seq_length  # the saved model has seen no longer row
        data = RunData(feed, held_out, tokenizer, corpus.token_counts)
        trainer = RunTrainer(model, args, recipe, Budget(recipe, feed.streams, started), data, top_speed)
        self._announce(trainer)
        return trainer

    def _new_model(self, recipe: Recipe, corpus: Corpus) -> PretrainingModel:
        set_seed(recipe.seed)
        is_resumed, tokenizer = self.checkpoint is not None, corpus.tokenizer
        if not recipe.model_name_or_path:
            model = new_model(recipe, tokenizer, recipe.max_seq_length)
        elif self.checkpoint is not None:
            model = pretrained_model(recipe, str(self.checkpoint[0]), tokenizer, tokenizer)
        else:
            model = pretrained_model(recipe, recipe.model_name_or_path, tokenizer, self.own_tokenizer)
        if recipe.attn_implementation != "auto":
            for network in model.networks:
                network.stock.set_attn_implementation(recipe.attn_implementation)
        if recipe.embedding_init == "counts" and not is_resumed:
            start_from_counts(
                model, [(text.train.ids, text.weight) for text in corpus.trained], corpus.token_counts
            )
        if recipe.attention_init == "neighbours" and not is_resumed:
            look_at_neighbours(model)
        return model

    def _announce(self, trainer: RunTrainer) -> None:
        recipe, args, batches = trainer.recipe, trainer.args, trainer.budget.batches
        config = trainer.model.config
        parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
        shape = f"{count(shape_of(config).layers, 'layer')} of {shape_of(config).width}"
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
