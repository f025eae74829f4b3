"""`mlm-recipe train`."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mlm_recipe.commands.terminal import printable
from mlm_recipe.config.command_options import TrainOptions
from mlm_recipe.config.mixture import corpus_recipes
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.prepared import Corpus
from mlm_recipe.corpus.statistics import troubles
from mlm_recipe.dry_run import estimate
from mlm_recipe.evaluation.examples import FilledMask, filled_masks
from mlm_recipe.files import read_json, write_json, write_text
from mlm_recipe.messages import count, log
from mlm_recipe.models.language import KINDS
from mlm_recipe.pretrain import Run
from mlm_recipe.publishing.card import render_card, replace_card
from mlm_recipe.publishing.hub import check_login, push_model
from mlm_recipe.publishing.record import FINDINGS_FILE, FINDINGS_VERSION, RunRecord
from mlm_recipe.publishing.report import REPORT_FILE, render_report
from mlm_recipe.publishing.tracking import Tracking
from mlm_recipe.training.callbacks import describe_scores
from mlm_recipe.training.results import final_results
from mlm_recipe.training.run_trainer import RunTrainer

SHOWN_EXAMPLES, RECORDED_EXAMPLES = 5, 10


def train(recipe: Recipe, options: TrainOptions, as_json: bool) -> Iterator[str]:
    if options.dry_run:
        if found := estimate(recipe):
            yield json.dumps(found) if as_json else _estimates(found)
    elif outcome := run_recipe(recipe):
        yield from [json.dumps(outcome[0])] if as_json else _summary(recipe, *outcome)


def run_recipe(recipe: Recipe) -> tuple[dict[str, Any], list[FilledMask]] | None:
    """The results and some examples, in the main process."""
    folder, examples = Path(str(recipe.output_dir)).expanduser(), list[FilledMask]()
    repo_id = recipe.hub_model_id or folder.resolve().name
    with Run(recipe) as run:
        if recipe.push_to_hub:
            run.team.first(lambda: check_login(repo_id))
        if (results := run.results) is not None:
            log.info("This run is already finished. To go on, give it a larger budget.")
        else:
            trackers = (recipe.report_to or []) if run.team.is_main else []
            with run.team.each(
                lambda: Tracking(trackers, lambda: (run.recipe, run.folder.run_id))
            ) as tracking:
                run.callbacks.append(tracking)
                corpus = run.prepare()
                trainer = run.train(corpus)
                results = final_results(trainer)
                examples = run.team.first(partial(_describe_run, trainer, corpus, results))
                run.finish(results)
                tracking.finish(results, examples)
    if not run.team.is_main:
        return None
    if recipe.push_to_hub:
        log.info(f"Uploaded to {push_model(folder, repo_id, not recipe.hub_private_repo)}")
    return results, examples


def _describe_run(trainer: RunTrainer, corpus: Corpus, results: dict[str, Any]) -> list[FilledMask]:
    """Writes the findings, the model card and the report."""
    text, folder, recipe = corpus.trained[0], trainer.folder, trainer.recipe
    store = text.held_out if text.held_out.documents else text.train
    examples = filled_masks(trainer.plain_model, trainer.processing_class, store, RECORDED_EXAMPLES)
    is_given = bool(recipe.tokenizer_name or recipe.model_name_or_path)
    findings = {
        "format_version": FINDINGS_VERSION,
        "warnings": [
            *trainer.health.diagnose(trainer.state.log_history, 1).values(),
            *(trouble for each in corpus.trained for trouble in troubles(each.stats, is_given)),
        ],
        "corpora": {each.name: each.stats for each in corpus.texts},
        "examples_from": "held-out" if store is text.held_out else "training",
        "examples": [example._asdict() for example in examples],
    }
    earlier = RunRecord.read(folder)
    record = earlier.finished(results, findings)
    card = render_card(read_json(folder / "config.json"), record)
    mark = replace_card(folder, card, earlier.findings.get("card"))
    write_json(folder / FINDINGS_FILE, findings | {"card": mark})
    write_text(folder / REPORT_FILE, render_report([record]))
    return examples if store is text.held_out else []


def _estimates(found: dict[str, Any]) -> str:
    epochs = f" ({found['epochs']:,.2f} epochs)" if found["epochs"] else ""
    return (
        f"\nAt {found['tokens_per_second']:,.0f} tokens a second, {found['tokens']:,} tokens{epochs} take "
        f"about {tqdm.format_interval(found['seconds'])}, without evaluations.\nThe trial's peak memory on "
        f"the {found['device']} was {found['peak_memory_megabytes']:,.0f} MB. Nothing was saved."
    )


def _changes(results: dict[str, Any], recipe: Recipe) -> Iterator[str]:
    """The loss on each corpus, with what it was before the first step if that was measured."""
    for name in dict.fromkeys(["", *(entry.name for entry in corpus_recipes(recipe))]):
        key = "_".join(filter(None, ("eval", name, recipe.objective, "loss")))
        before = results.get(f"initial_{key}")
        if key in results and (name or before is not None):
            after = f"{results[key]:.3f}"
            loss = after if before is None else f"{before:.3f} before, {after} after"
            yield f"Loss on the {name or 'held-out'} text: {loss}."


def _summary(recipe: Recipe, results: dict[str, Any], examples: list[FilledMask]) -> Iterator[str]:
    folder = Path(str(recipe.output_dir)).expanduser()
    yield f"\n{RunRecord.read(folder).verdict()[1]}"
    if "eval_loss" in results:
        yield f"Held-out {describe_scores(results, 'eval_')}."
    yield from _changes(results, recipe)
    if kinds := [kind for kind in KINDS if f"eval_mlm_{kind}_loss" in results]:
        losses = ", ".join(f"{kind} {results[f'eval_mlm_{kind}_loss']:.3f}" for kind in kinds)
        yield f"The loss by what became of a target: {losses}."
    for example in examples[:SHOWN_EXAMPLES]:
        yield "\n  " + printable(example.text)
        yield "  " + printable(f"guesses: {example.guess_list}; answer: {example.answer}")
    work = f"{count(results['step'], 'step')} on {results['train_tokens']:,} tokens"
    yield f"\nAfter {work}, the model and its report.html are in {folder}"
