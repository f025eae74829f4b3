"""Writes what a finished run leaves: its model, findings, card, report and results."""

from contextlib import suppress
from typing import Any

from mlm_recipe.corpus.statistics import troubles
from mlm_recipe.evaluation.examples import FilledMask, filled_masks
from mlm_recipe.evaluation.working_length import working_length
from mlm_recipe.files import filling, read_json, write_json, write_text
from mlm_recipe.messages import RecipeError, log
from mlm_recipe.migrate import FINDINGS_VERSION
from mlm_recipe.models.portability import version_4_trouble
from mlm_recipe.models.saving import export, ready_for_finetuning
from mlm_recipe.publishing.card import render_card, replace_card
from mlm_recipe.publishing.record import RunRecord
from mlm_recipe.publishing.report import REPORT_FILE, render_report
from mlm_recipe.publishing.trackers import Tracking
from mlm_recipe.run_folder import RunFolder
from mlm_recipe.run_outputs import FINDINGS_FILE
from mlm_recipe.training.run import Run
from mlm_recipe.training.scores import forgetting

RECORDED_EXAMPLES = 10


def publish(run: Run, folder: RunFolder, tracking: Tracking) -> dict[str, Any]:
    """Work for the main process, whose results all get."""
    return run.group.first(_publish, run, folder, tracking)


def _publish(run: Run, folder: RunFolder, tracking: Tracking) -> dict[str, Any]:
    model, tokenizer, recipe = run.checkpointing.whole_model, run.trainer.processing_class, run.plan.recipe
    run.load_best()
    results = run.results()
    if not recipe.model_name_or_path:
        tokenizer.model_max_length = working_length(model, run.corpus, recipe)
    if recipe.ready_for_finetuning:
        ready_for_finetuning(model)
    results["parameters"] = model.stock.num_parameters()
    with filling(folder.path) as draft:
        export(model, tokenizer, draft)
    examples = _describe(run, results)
    folder.finish(results)
    tracking.finish(results, examples)
    return results


def _describe(run: Run, results: dict[str, Any]) -> list[FilledMask]:
    """Returns the examples, if they are of held-out text."""
    corpus, recipe, trainer = run.corpus, run.plan.recipe, run.trainer
    text, folder = corpus.trained[0], recipe.folder
    store = text.held_out if text.held_out.documents else text.train
    examples = filled_masks(run.checkpointing.whole_model, trainer.processing_class, store, RECORDED_EXAMPLES)
    is_given, last = bool(recipe.tokenizer_source), run.best_step or trainer.state.global_step
    history = [entry for entry in trainer.state.log_history if entry["step"] <= last]
    findings = {
        "format_version": FINDINGS_VERSION,
        "warnings": [
            *run.health.diagnose(history, 1).values(),
            *forgetting(results),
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
    earlier = RunRecord.read(folder)
    record = earlier.finished(results, findings)
    if trouble := version_4_trouble(read_json(folder / "config.json")):
        log.warning(trouble)
    card = render_card(folder, record)
    mark = replace_card(folder, card, earlier.findings.get("card"))
    write_json(folder / FINDINGS_FILE, findings | {"card": mark})
    write_text(folder / REPORT_FILE, render_report([record]))
    return record.held_out_examples
