"""One run, from its recipe to its finished folder."""

import copy
import gc
import time
from typing import Any, Self

import torch
from accelerate.utils import release_memory

from mlm_recipe.collation.run_data import Feed, held_out_sets
from mlm_recipe.collation.template import Template
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.prepared import Corpus
from mlm_recipe.corpus.preparing import CorpusRequest
from mlm_recipe.corpus.tokenization.tokenizer import maskable_table
from mlm_recipe.corpus.unigram import unigram_loss
from mlm_recipe.files import filling
from mlm_recipe.messages import RecipeError, Stopped, count, log
from mlm_recipe.models.backbones import backbone_of
from mlm_recipe.models.exporting import export
from mlm_recipe.models.pretrained import model_identity
from mlm_recipe.models.vocabulary import own_tokenizer
from mlm_recipe.optim.schedules import stock_shape
from mlm_recipe.planning import planner as planning
from mlm_recipe.planning.budget import Budget
from mlm_recipe.planning.shapes import checked_configs, with_supported_packing
from mlm_recipe.run_folder import RECIPE_FILE, RunFolder, wait_until_visible
from mlm_recipe.training import arguments, checkpoints, devices, sharding
from mlm_recipe.training.distributed import Team
from mlm_recipe.training.memory import DoesNotFit
from mlm_recipe.training.parts import RunParts
from mlm_recipe.training.run_trainer import RunTrainer
from mlm_recipe.training.starting import announce, starting_model

MOST_PIECES_PER_WORD = 4


class Run:
    """Making one checks all that can be checked before the long work, and writes nothing.

    Only the main process has a `folder`. `results` are those of a run that has already finished.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.device = recipe, devices.device_type(recipe)
        self.precision = devices.choose_precision(recipe.precision, self.device)
        sharding.check_launcher(recipe, arguments.world_size())
        self.args = arguments.training_arguments(recipe, self.device, self.precision)
        self.team = Team()
        self.team.each(self._open_sources)
        self.results, choices = self.team.first(self._open_folder)
        self.recipe = self.recipe.replace(**choices)
        self.team.each(self._check)
        self.callbacks: list[Any] = []
        self.most_rows: int | None = None  # in a forward pass, once more have not fitted

    def _open_sources(self) -> None:
        self.recipe = with_supported_packing(self.recipe)
        self.request = CorpusRequest(self.recipe)

    def _open_folder(self) -> tuple[dict[str, Any] | None, dict[str, Any]]:
        origins = filter(None, (self.recipe.model_name_or_path, self.recipe.generator_name_or_path))
        starting_point = {"starting model": " ".join(map(model_identity, origins))}
        self.folder = RunFolder(self.recipe, self.request.fingerprint | starting_point)
        return self.folder.results(), self.folder.earlier_choices()

    def _check(self) -> None:
        recipe, tokenizer = self.recipe, self.request.given_tokenizer
        arguments.stated_batch_size(recipe)
        stock_shape(recipe, steps=1000)
        self.configs, self.own_tokenizer = checked_configs(recipe, tokenizer), None
        arguments.check_computation(self.args, recipe, self.configs[0])
        if name := recipe.model_name_or_path:
            self.own_tokenizer = own_tokenizer(name, tokenizer, recipe.objective, self.configs[0].vocab_size)
        if tokenizer is not None:
            Template.of(tokenizer, recipe.pair_task != "none").room(recipe.phases[0][0])
            maskable_table(tokenizer, None if self.request.adds_words else recipe.never_mask)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: Any, _: Any) -> None:
        if self.team.is_main:
            self.folder.lock.release()
        if error is None or isinstance(error, Stopped):
            self.team.leave()

    def prepare(self) -> Corpus:
        """The main process goes first, so that with a shared cache the others find the work done."""
        found: list[Corpus] = []
        self.team.first(lambda: found.append(self.request.prepare()))
        corpus = self.team.each(lambda: found[0] if found else self.request.prepare())
        if len(set(self.team.gather(corpus.stats["token_digest"]))) > 1:
            raise self.team.shared_error(
                "The machines do not have the same text and tokenizer. Copy them again."
            )
        return corpus

    def fit(self, corpus: Corpus, is_quiet: bool = False) -> RunTrainer:
        """After running out of memory, it goes on from the last checkpoint with smaller passes."""
        while True:
            try:
                trainer = self.set_up(corpus)
                if is_quiet:
                    trainer.remove_callback(trainer.health)
                else:
                    announce(trainer)
                    log.info(f"Every setting is in {trainer.folder / RECIPE_FILE}.")
                trainer.run()
                return trainer
            except torch.OutOfMemoryError as error:
                self._shrink(can_go_on=self.team.size == 1 or isinstance(error, DoesNotFit))
            trainer = None  # type: ignore[assignment]
            gc.collect()
            release_memory()

    def train(self, corpus: Corpus) -> RunTrainer:
        trainer = self.fit(corpus)

        def save() -> None:
            with filling(self.folder.path) as draft:
                export(trainer.plain_model, trainer.processing_class, draft)

        self.team.first(save)
        return trainer

    def _shrink(self, can_go_on: bool) -> None:
        rows = max(
            self.args.per_device_train_batch_size,
            0 if self.team.size > 1 else self.args.per_device_eval_batch_size,
        )
        if rows == 1 or not can_go_on:
            fix = "Add --gradient_checkpointing, or shrink the model or max_seq_length"
            if rows > 1:
                fix = f"Run it again with --per_device_train_batch_size {rows // 2}, for the same experiment"
            raise RecipeError(
                f"The device ran out of memory with {count(rows, 'row')} in a pass. {fix}."
            ) from None
        self.most_rows = rows // 2
        log.warning(
            f"The device ran out of memory. Going on with at most {count(self.most_rows, 'row')} in a pass."
        )

    def set_up(self, corpus: Corpus) -> RunTrainer:
        """Starts the clock, makes the open choices and claims the folder."""
        team, args = self.team, self.args
        feed = team.each(lambda: Feed(corpus, self.recipe))
        started = time.monotonic()
        devices.keep_freed_memory()
        devices.fit_threads_to_quota()
        held_out = held_out_sets(corpus, self.recipe, not backbone_of(self.configs[0].model_type).is_general)
        workload = planning.Workload(
            corpus.tokenizer,
            feed.streams[self.recipe.max_seq_length],
            sum(len(stream) for each in held_out for stream in each.streams),
            self.device,
            self.precision,
            args.world_size,
            devices.matrix_speed(args.device, self.precision),
            self.configs if self.recipe.model_name_or_path else None,
        )
        # Timing the hardware gives each process its own answer, so the first one's counts.
        recipe = team.first(
            lambda: planning.plan(self.recipe.replace(word_splitter=feed.word_splitter), workload)
        )
        checkpoint = team.first(lambda: checkpoints.newest_whole(self.folder.path))
        if checkpoint is not None:
            team.each(lambda: wait_until_visible(checkpoint.folder))
        model = team.each(lambda: starting_model(recipe, corpus, self.own_tokenizer, checkpoint))
        arguments.lay_out_batches(args, recipe, model.config, self.most_rows)
        team.first(lambda: self.folder.claim(recipe, corpus.stats["token_digest"]))
        self.recipe = recipe

        tokenizer = copy.deepcopy(corpus.tokenizer)
        if not recipe.model_name_or_path:
            tokenizer.model_max_length = recipe.max_seq_length  # the saved model has seen no longer row
        budget = Budget(recipe, feed.streams, started, checkpoint and checkpoint.progress)
        outlook = planning.outlook(recipe, workload)
        parts = RunParts(
            recipe=recipe,
            budget=budget,
            feed=feed,
            held_out=held_out,
            tokenizer=tokenizer,
            token_counts=corpus.token_counts,
            baseline=unigram_loss(corpus, None if recipe.objective == "clm" else recipe.never_mask),
            # Not where a "word" is a phrase or a gene, whose inside is much of what there is to learn.
            checks_word_order=not recipe.model_name_or_path
            and corpus.texts[0].stats["pieces_per_word"] < MOST_PIECES_PER_WORD,
            expected_tokens=outlook.tokens,
            flops_per_token=outlook.flops_per_token,
            top_speed=workload.flops_per_second,
            team=team,
            checkpoint=checkpoint,
        )
        trainer = RunTrainer(model, args, parts)
        for callback in self.callbacks:
            trainer.add_callback(callback)
        return trainer

    def finish(self, results: dict[str, Any]) -> None:
        self.team.first(lambda: self.folder.finish(results))
