"""One run, top to bottom: check, prepare, plan, build, train, export, report."""

import copy
import time
from collections.abc import Callable, Sequence
from typing import Any

from accelerate.utils import release_memory
from transformers import TrainerCallback

from mlm_recipe.collation.collator import recipe_collator
from mlm_recipe.collation.run_data import RunData
from mlm_recipe.config.recipe import RECIPE_FILE, Recipe
from mlm_recipe.corpus.english import english_sample
from mlm_recipe.corpus.preparing import CorpusRequest
from mlm_recipe.evaluation.working_length import working_length
from mlm_recipe.files import filling
from mlm_recipe.finetune.run_tasks import task_metrics, watched_tasks
from mlm_recipe.messages import log
from mlm_recipe.models.backbones import longest_sequence
from mlm_recipe.models.builder import starting_model
from mlm_recipe.models.pooling import with_length_limit
from mlm_recipe.models.resize import extends
from mlm_recipe.models.saving import export, ready_for_finetuning
from mlm_recipe.planning.budget import Budget
from mlm_recipe.planning.mining import can_learn_words
from mlm_recipe.planning.plan import Plan, make_plan
from mlm_recipe.planning.planner import Workload, with_sequence_length
from mlm_recipe.planning.regularisation import advise_on_text
from mlm_recipe.publishing.describing import describe_run
from mlm_recipe.publishing.tracking import Tracking, check_trackers
from mlm_recipe.run_folder import RunFolder
from mlm_recipe.training.arguments import training_arguments
from mlm_recipe.training.batches import PlannedBatches
from mlm_recipe.training.branching import keep_parent_records, parent_checkpoint
from mlm_recipe.training.callbacks.best import check_best_metric
from mlm_recipe.training.callbacks.progress import announce
from mlm_recipe.training.candidates import candidate_sampler
from mlm_recipe.training.checking import Checked, check_run
from mlm_recipe.training.checkpoints import Checkpoint, agreed_checkpoint, check_budget_left
from mlm_recipe.training.devices import measure_hardware
from mlm_recipe.training.distributed import ProcessGroup
from mlm_recipe.training.held_out import HeldOutTexts
from mlm_recipe.training.memory import is_out_of_memory, smaller_plan
from mlm_recipe.training.metrics import position_bands
from mlm_recipe.training.process_settings import borrowed_torch
from mlm_recipe.training.run import Run
from mlm_recipe.training.trainer import PretrainingTrainer
from mlm_recipe.training.tuning import tuned_plan


@borrowed_torch()
def pretrain(
    request: CorpusRequest, folder: RunFolder, group: ProcessGroup, callbacks: Sequence[TrainerCallback]
) -> dict[str, Any]:
    """Every process runs this, and gets the results. `group.first` is work for the main one alone."""
    pretraining = Pretraining(request, folder, group)
    plan = pretraining.plan()
    with Tracking(plan.recipe, folder.run_id, group.is_main) as tracking:

        def ready(run: Run) -> None:
            announce(run.plan, run.trainer.model, pretraining.checkpoint)
            advise_on_text(plan.recipe, plan.epochs)
            log.info(f"Every setting is in {folder.path / RECIPE_FILE}.")
            run.add_callbacks([tracking, *callbacks])
            if tasks := pretraining.tasks:
                run.trainer.eval_dataset.score_tasks = lambda: task_metrics(tasks, run, group)

        run = pretraining.train(plan, ready)

        def publish() -> dict[str, Any]:
            model, tokenizer = run.checkpointing.whole_model, run.trainer.processing_class
            run.load_best()
            results = run.results()
            if not plan.recipe.model_name_or_path:
                tokenizer.model_max_length = working_length(model, run.corpus, plan.recipe)
            if plan.recipe.ready_for_finetuning:
                ready_for_finetuning(model)
            with filling(folder.path) as draft:
                export(model, tokenizer, draft)
            examples = describe_run(run, results)
            folder.finish(results)
            tracking.finish(results, examples)
            return results

        return group.first(publish)


class Pretraining:
    """Making one checks the recipe, prepares its corpus and starts the clock."""

    def __init__(self, request: CorpusRequest, folder: RunFolder, group: ProcessGroup) -> None:
        self.folder, self.group = folder, group
        recipe = request.recipe.replace(**group.first(folder.earlier_choices))
        self.checked: Checked = group.each(lambda: check_run(recipe, request, group.size))
        group.first(lambda: check_trackers(recipe))
        self.tasks = group.each(lambda: watched_tasks(recipe.tasks or ()))
        check_best_metric(recipe, self.tasks)
        if request.mined_words is None and not group.first(lambda: self._mines_words(request)):
            self.checked = self.checked._replace(recipe=self.checked.recipe.replace(mined_words=0))
            request.mine_no_words()
        own = agreed_checkpoint(folder.path, group)
        if own and (stored := group.first(lambda: folder.stored)):
            group.each(lambda: request.go_on_from(stored["prepared"], own.folder))
        self.corpus = request.prepare(group)
        if len(set(group.gather((self.corpus.stats["token_digest"], self.corpus.folder.name)))) > 1:
            raise group.shared_error("The machines do not have the same text and tokenizer. Copy them again.")
        self.data = group.each(lambda: self._data(self.checked.recipe))
        if (recipe.tasks or recipe.load_best_model_at_end) and not any(x.weight for x in self.data.held_out):
            raise group.shared_error(
                "tasks and load_best_model_at_end need evaluations, and those need held-out text. Give "
                "--eval_files, or a larger --validation_split_percentage."
            )
        self.started = time.monotonic()
        self.checkpoint: Checkpoint | None = self._starting_checkpoint(own)

    def _mines_words(self, request: CorpusRequest) -> bool:
        """A run that goes on keeps its tokenizer, whatever its budget is now."""
        recipe, configs = self.checked.recipe, self.checked.trained_configs
        if self.folder.earlier_choices() or recipe.parent_records or configs is None:
            return recipe.mined_words is None
        hardware = measure_hardware(self.checked.device, self.checked.precision, self.group.size)
        if not (can_learn := can_learn_words(recipe, configs, hardware, request.text_bytes)):
            log.info("This run is too short to learn new words, so none are mined.")
        return can_learn

    def _starting_checkpoint(self, own: Checkpoint | None) -> Checkpoint | None:
        recipe = self.checked.recipe
        if own is None and recipe.resume_from_checkpoint:
            return self.group.each(lambda: parent_checkpoint(recipe, self.corpus))
        return own

    def _data(self, recipe: Recipe) -> RunData:
        """An adapted model with no general text is scored on English, as its own tokenizer reads that."""
        general, own = None, self.checked.trained_tokenizer
        if own is not None and not recipe.general_files:
            if extends(self.corpus.tokenizer, own) and (general := english_sample(own)):
                log.info("With no general_files, forgetting is measured on a few English speeches.")
            else:
                log.info("To see what the model forgets, give general_files.")
        return RunData(self.corpus, recipe, self.checked.can_pack, general, self.group)

    def plan(self) -> Plan:
        checked = self.checked
        tokenizer, own = self.corpus.tokenizer, checked.trained_tokenizer
        is_retokenized = own is not None and not extends(tokenizer, own)
        hardware = measure_hardware(checked.device, checked.precision, self.group.size)

        def workload(recipe: Recipe) -> Workload:
            stream, held_out = self.data.streams[recipe.max_seq_length], self.data.held_out_sequences
            return Workload(tokenizer, stream, held_out, hardware, checked.trained_configs, is_retokenized)

        # Timing the hardware gives each process its own answer, so the first one's counts.
        recipe = self.group.first(lambda: with_sequence_length(checked.recipe, workload(checked.recipe)))
        if recipe.max_seq_length not in self.data.streams:
            self.data = self.group.each(lambda: self._data(recipe))
        recipe = recipe.replace(word_splitter=self.data.word_splitter)
        resumed_at = (
            (self.checkpoint.progress.step, self.checkpoint.progress.rows) if self.checkpoint else (0, 0)
        )
        plan = self.group.first(lambda: make_plan(recipe, workload(recipe), self.data.streams, resumed_at))
        if (resumed := self.checkpoint) is not None:
            is_branching = resumed.folder.parent != self.folder.path
            if is_branching or self.group.first(lambda: self.folder.has_new_budget):
                may_be_spent = not is_branching and not self.group.first(lambda: self.folder.is_finished)
                self.group.each(lambda: check_budget_left(plan, resumed, may_be_spent))
        return plan

    def build(self, plan: Plan) -> Run:
        """The collator, the model and the Trainer. The folder is claimed once the model stands."""
        recipe, corpus, resumed = plan.recipe, self.corpus, self.checkpoint
        origin = self.checked.trained_tokenizer, resumed and resumed.folder
        model = self.group.each(lambda: starting_model(recipe, corpus, *origin))
        self.group.first(lambda: self.folder.claim(recipe, corpus.stats["token_digest"], corpus.folder.name))
        self.group.first(lambda: keep_parent_records(recipe, corpus))
        tokenizer = copy.copy(corpus.tokenizer)
        if not recipe.model_name_or_path:
            tokenizer.model_max_length = recipe.max_seq_length  # the model has seen no longer sequence
        elif recipe.max_seq_length > (known := self._trained_length()):
            tokenizer.model_max_length = recipe.max_seq_length
            model.pooling_files = with_length_limit(model.pooling_files, recipe.max_seq_length)
            model.networks[-1].position_bands = position_bands(recipe.max_seq_length)
            log.info(f"The model's context grows from {known:,} to {recipe.max_seq_length:,} tokens.")
        else:
            tokenizer.model_max_length = known
        plan = tuned_plan(plan, model, collator := recipe_collator(tokenizer, recipe), self.group)
        budget = Budget(recipe, plan.batches, self.data.streams, self.started)
        candidates = candidate_sampler(recipe, corpus, model.config.vocab_size, self.group)
        trainer = PretrainingTrainer(
            model,
            training_arguments(plan, self.data.held_out, is_resumed=resumed is not None),
            collator,
            train_dataset=PlannedBatches(budget, resumed.progress.step if resumed else 0, candidates),
            eval_dataset=HeldOutTexts(
                self.data, recipe, lambda: budget.progress(trainer.state.global_step) >= 1
            ),
        )
        return Run(trainer, plan, self.data, self.group, resumed)

    def _trained_length(self) -> int:
        assert self.checked.trained_configs is not None
        return longest_sequence(self.checked.trained_configs[0], self.checked.trained_tokenizer)

    def train(self, plan: Plan, when_built: Callable[[Run], None]) -> Run:
        """After running out of memory, it goes on from the last checkpoint with smaller micro-batches."""
        while True:
            try:
                when_built(run := self.build(plan))
                plan = run.plan
                run.train()
                return run
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                plan, run = smaller_plan(plan), None
            release_memory()
            self.started = time.monotonic()
            self.checkpoint = self._starting_checkpoint(agreed_checkpoint(self.folder.path, self.group))
