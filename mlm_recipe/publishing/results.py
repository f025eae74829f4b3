"""Writes what a finished run leaves: its model, findings, card, report and results."""

import itertools
import math
import statistics
from contextlib import suppress
from typing import Any

from mlm_recipe.corpus.statistics import troubles
from mlm_recipe.evaluation.examples import FilledMask, filled_masks
from mlm_recipe.evaluation.search import judge_search
from mlm_recipe.evaluation.student import beside_teacher
from mlm_recipe.evaluation.working_length import working_length
from mlm_recipe.files import read_json
from mlm_recipe.messages import RecipeError, log
from mlm_recipe.migrate import FINDINGS_VERSION
from mlm_recipe.models.portability import version_4_trouble
from mlm_recipe.models.pretrained import had_no_head
from mlm_recipe.models.saving import export, ready_for_finetuning
from mlm_recipe.publishing.card import CARD_FILE, render_card
from mlm_recipe.publishing.record import RunRecord
from mlm_recipe.publishing.report import REPORT_FILE, render_report
from mlm_recipe.publishing.trackers import Tracking
from mlm_recipe.run_folder import RunFolder
from mlm_recipe.run_outputs import FINDINGS_FILE
from mlm_recipe.storage.drafts import write_json, write_text
from mlm_recipe.storage.outputs import output_folder
from mlm_recipe.training.checkpoints import verified_progress
from mlm_recipe.training.metrics import comparable_loss
from mlm_recipe.training.run import Run
from mlm_recipe.training.scores import forgetting, is_closing_summary

RECORDED_EXAMPLES = 10
RANDOM_HEAD = (
    "Its head started at random, so no loss shows whether the encoder is now better or worse than the one "
    "given. Compare them with 'finetune --baseline', or with 'evaluate --documents'."
)


def publish(run: Run, folder: RunFolder, tracking: Tracking) -> dict[str, Any]:
    """Work for the main process, whose results all get."""
    return run.group.first(_publish, run, folder, tracking)


def _publish(run: Run, folder: RunFolder, tracking: Tracking) -> dict[str, Any]:
    model, tokenizer, recipe = run.checkpointing.whole_model, run.trainer.processing_class, run.plan.recipe
    results = _results(run, _load_best(run))
    if model.objective.search_reference:
        results |= judge_search(model, tokenizer, run.corpus, run.plan.hardware)
    if recipe.teacher:
        tokenizer.model_max_length = model.objective.longest
    elif not recipe.model_name_or_path:
        tokenizer.model_max_length = working_length(model, run.corpus, recipe)
    if recipe.ready_for_finetuning:
        ready_for_finetuning(model)
    results["parameters"] = model.stock.num_parameters()
    with output_folder(folder.path) as draft:
        export(model, tokenizer, draft)
    if recipe.teacher:
        results |= beside_teacher(folder.path, run.corpus, recipe)
    examples = _describe(run, results)
    folder.finish(results)
    tracking.finish(results, examples)
    return results


def _load_best(run: Run) -> int | None:
    """Into the model that is exported, if the recipe asks for that. Returns its step."""
    step = run.checkpointing.best.step(run.trainer.state)
    if step not in (None, run.trainer.state.global_step):
        if verified_progress(checkpoint := run.plan.recipe.folder / f"checkpoint-{step}") is None:
            raise RecipeError(f"The best checkpoint, {checkpoint}, is damaged. Restore it, or delete it.")
        run.checkpointing.whole_model.load_weights(checkpoint)
    return step


def _results(run: Run, best_step: int | None) -> dict[str, Any]:
    """The last log, the evaluation of the exported weights, and the run's totals."""
    trainer, plan, budget = run.trainer, run.plan, run.budget
    tokens = trainer.interval.tokens_before
    latest: dict[str, Any] = {}
    for entry in trainer.state.log_history:
        if not is_closing_summary(entry):
            latest |= entry
        if not entry["step"]:
            latest |= {f"initial_{key}": value for key, value in entry.items() if key.startswith("eval_")}
    for entry in (each for each in trainer.state.log_history if each["step"] == best_step):
        latest |= {key: value for key, value in entry.items() if key.startswith("eval_")}
        latest["best_step"] = best_step
    if "eval_loss" in latest and plan.recipe.main_objective.names_tokens:
        latest["word_frequency_loss"] = trainer.eval_dataset.unigram_loss
    latest = {key: value if math.isfinite(value) else None for key, value in latest.items()}
    return latest | {
        "train_loss": comparable_loss(latest, trainer.model.objectives),
        "signal_density": _mean_signal_density(trainer.state.log_history),
        "train_runtime": latest["seconds"],
        "train_tokens": tokens,
        "tokens_per_second": tokens / (budget.seconds - (budget.setup_seconds or 0)),
        "train_flops": tokens * plan.flops_per_token,
        "targets_per_gigaflop": 1e9 * plan.recipe.signal_density / plan.flops_per_token,
        "trained_parameters": sum(weight.numel() for weight in run.checkpointing.whole_model.parameters()),
        "skipped_steps": len(run.skipping.steps),
        "world_size": trainer.args.world_size,
        "distributed_type": trainer.accelerator.distributed_type.value,
        "precision": plan.hardware.precision,
        "fast_paths": " ".join(sorted(trainer.model.paths_in_use)),
    }


def _mean_signal_density(history: list[dict[str, Any]]) -> float:
    """Returns the measured signal density of the whole run. Each log counts by the steps that it covers."""
    logs = [entry for entry in history if "signal_density" in entry]
    steps = [
        later - earlier for earlier, later in itertools.pairwise([0, *(entry["step"] for entry in logs)])
    ]
    return statistics.fmean([entry["signal_density"] for entry in logs], steps)


def _describe(run: Run, results: dict[str, Any]) -> list[FilledMask]:
    """Returns the examples, if they are of held-out text."""
    corpus, recipe, trainer = run.corpus, run.plan.recipe, run.trainer
    text, folder = corpus.trained[0], recipe.folder
    store = text.held_out if text.held_out.documents else text.train
    examples = filled_masks(run.checkpointing.whole_model, trainer.processing_class, store, RECORDED_EXAMPLES)
    is_given, last = bool(recipe.tokenizer_source), results.get("best_step", trainer.state.global_step)
    history = [entry for entry in trainer.state.log_history if entry["step"] <= last]
    is_adapted = bool(recipe.model_name_or_path)
    findings = {
        "format_version": FINDINGS_VERSION,
        "warnings": [
            *run.health.diagnose(history, 1).values(),
            *forgetting(results),
            *[RANDOM_HEAD] * (is_adapted and "initial_eval_loss" not in results and had_no_head(recipe)),
            *(trouble for each in corpus.trained for trouble in troubles(each.stats, is_given)),
        ],
        "corpora": {each.name: each.stats for each in corpus.texts},
        "examples_from": "held-out" if store is text.held_out else "training",
        "examples": [example._asdict() for example in examples],
    }
    with suppress(FileNotFoundError):
        try:
            read_json(folder / FINDINGS_FILE)
        except RecipeError:  # it is written anew below
            (folder / FINDINGS_FILE).unlink()
    record = RunRecord.read(folder).finished(results, findings)
    if trouble := version_4_trouble(read_json(folder / "config.json")):
        log.warning(trouble)
    card, report = render_card(folder, record), render_report([record])
    with output_folder(folder) as draft:
        write_text(draft / CARD_FILE, card)
        write_json(draft / FINDINGS_FILE, findings)
        write_text(draft / REPORT_FILE, report)
    return record.held_out_examples
