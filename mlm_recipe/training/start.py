"""The stages before a run is built: its corpus, its sequences, any checkpoint to go on from, and its plan."""

import time
from dataclasses import dataclass, replace
from typing import Self

from mlm_recipe.collation.run_data import RunData
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.prepared import Corpus
from mlm_recipe.corpus.request import CorpusRequest
from mlm_recipe.corpus.samples import english_sample
from mlm_recipe.corpus.workers import Processes
from mlm_recipe.messages import log
from mlm_recipe.models.resize import extends
from mlm_recipe.planning.plan import Plan, make_plan
from mlm_recipe.planning.planner import Workload, can_learn_words, with_sequence_length
from mlm_recipe.run_folder import RunFolder
from mlm_recipe.training.checkpoints import (
    Checkpoint,
    agreed_checkpoint,
    check_budget_left,
    parent_checkpoint,
)
from mlm_recipe.training.distributed import ProcessGroup
from mlm_recipe.training.preflight import Setup, check_run


@dataclass(frozen=True)
class Start:
    """All that a run is planned and built from."""

    recipe: Recipe  # with its mined words and its sequence length settled
    setup: Setup
    data: RunData
    folder: RunFolder
    group: ProcessGroup
    checkpoint: Checkpoint | None
    time: float  # from which a budget of seconds counts

    def again(self) -> Self:
        """From now, and from the newest checkpoint that the run has saved since."""
        checkpoint = agreed_checkpoint(self.folder.path, self.group) or self.checkpoint
        return replace(self, checkpoint=checkpoint, time=time.monotonic())


def checked_setup(request: CorpusRequest, folder: RunFolder, group: ProcessGroup) -> Setup:
    """A run that goes on keeps what was chosen for it."""
    recipe = request.recipe.replace(**group.first(folder.earlier_choices))
    return group.each(check_run, recipe, request, group.size)


def prepare_start(setup: Setup, request: CorpusRequest, folder: RunFolder, group: ProcessGroup) -> Start:
    checkpoint = agreed_checkpoint(folder.path, group)
    recipe = settle_mined_words(setup, request, group, is_resumed=checkpoint is not None)
    if checkpoint and (stored := group.first(lambda: folder.stored)):
        group.each(request.go_on_from, stored["prepared"], checkpoint.folder)
    corpus = request.prepare(group)
    if len(set(group.gather((corpus.stats["token_digest"], corpus.folder.name)))) > 1:
        raise group.shared_error("The machines do not have the same text and tokenizer. Copy them again.")
    recipe, data = cut_sequences(recipe, setup, corpus, group)
    if (recipe.tasks or recipe.load_best_model_at_end) and not any(text.weight for text in data.held_out):
        raise group.shared_error(
            "tasks and load_best_model_at_end need evaluations, and those need held-out text. Give "
            "--eval_files, or a larger --validation_split_percentage."
        )
    if checkpoint is None and recipe.resume_from_checkpoint:
        checkpoint = group.each(parent_checkpoint, recipe, corpus)
    return Start(recipe, setup, data, folder, group, checkpoint, time.monotonic())


def settle_mined_words(
    setup: Setup, request: CorpusRequest, group: Processes, is_resumed: bool = False
) -> Recipe:
    """None in a run that is too short to learn them. One that goes on keeps its tokenizer, on any budget."""
    recipe = setup.recipe
    if request.mined_words is not None:
        return recipe
    if is_resumed or recipe.parent_records or not recipe.model_name_or_path:
        mines = recipe.mined_words is None
    else:
        mines = group.first(can_learn_words, recipe, setup.configs, setup.hardware, request.text_bytes)
        if not mines:
            log.info("This run is too short to learn new words, so none are mined.")
    if mines:
        return recipe
    request.mine_no_words()
    return recipe.replace(mined_words=0)


def cut_sequences(asked: Recipe, setup: Setup, corpus: Corpus, group: Processes) -> tuple[Recipe, RunData]:
    """With the recipe that states their length."""
    data = group.each(_run_data, asked, setup, corpus, group)
    # Timing the hardware gives each process its own answer, so the first one's counts.
    recipe = group.first(with_sequence_length, asked, workload(asked, setup, data))
    if recipe.max_seq_length not in data.streams:
        data = group.each(_run_data, recipe, setup, corpus, group)
    return recipe.replace(word_splitter=data.word_splitter), data


def _run_data(recipe: Recipe, setup: Setup, corpus: Corpus, group: Processes) -> RunData:
    """An adapted model with no general text is scored on English, as its own tokenizer reads that."""
    general, own = None, setup.trained_tokenizer
    if own is not None and recipe.main_objective.names_tokens and not recipe.general_files:
        if extends(corpus.tokenizer, own) and (general := english_sample(own)):
            log.info("With no general_files, forgetting is measured on a few English speeches.")
        else:
            log.info("To see what the model forgets, give general_files.")
    return RunData(corpus, recipe, setup.can_pack, general, group)


def workload(recipe: Recipe, setup: Setup, data: RunData) -> Workload:
    tokenizer, own = data.corpus.tokenizer, setup.trained_tokenizer
    stream = data.streams[recipe.max_seq_length]
    configs = setup.configs if recipe.model_name_or_path else None
    is_retokenized = own is not None and not extends(tokenizer, own)
    return Workload(tokenizer, stream, data.held_out_sequences, setup.hardware, configs, is_retokenized)


def plan_run(start: Start) -> Plan:
    recipe, data, group, resumed = start.recipe, start.data, start.group, start.checkpoint
    resumed_at = (resumed.progress.step, resumed.progress.rows) if resumed else (0, 0)
    plan = group.first(make_plan, recipe, workload(recipe, start.setup, data), data.streams, resumed_at)
    if resumed is not None:
        group.first(check_budget_left, plan, resumed, start.folder)
    return plan
