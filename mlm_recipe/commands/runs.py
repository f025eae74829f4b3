"""Prints what `train`, `plan`, `compare`, `evaluate` and `fill-mask` return."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

import mlm_recipe
from mlm_recipe.api.scores import evaluation_stages
from mlm_recipe.commands.terminal import aligned, printable
from mlm_recipe.config.command_options import (
    CompareOptions,
    EvaluateOptions,
    FillMaskOptions,
    PlanOptions,
    TrainOptions,
)
from mlm_recipe.config.keys import GENERAL
from mlm_recipe.messages import count
from mlm_recipe.publishing.record import RunRecord
from mlm_recipe.training.distributed import is_main_process
from mlm_recipe.training.scores import describe_scores

SHOWN_EXAMPLES, NAME_WIDTH = 5, 30
UNITS = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}


def train(recipe: str | None, keys: dict[str, Any], options: TrainOptions, as_json: bool) -> Iterator[str]:
    result = mlm_recipe.train(recipe, **keys, dry_run=options.dry_run)
    if not is_main_process():
        return
    if as_json:
        yield json.dumps(result.metrics)
    elif options.dry_run:
        yield _estimates(result.metrics)
    else:
        yield from _summary(result.output_dir, result.metrics)


def _estimates(found: dict[str, Any]) -> str:
    epochs = f" ({found['epochs']:,.2f} epochs)" if found["epochs"] else ""
    return (
        f"\nAt {found['tokens_per_second']:,.0f} tokens a second, {found['tokens']:,} tokens{epochs} take "
        f"about {tqdm.format_interval(found['seconds'])}, without evaluations.\nPeak memory on "
        f"the {found['device']} was {found['peak_memory_megabytes']:,.0f} MB. Nothing was saved."
    )


def _changes(results: dict[str, Any], record: RunRecord) -> Iterator[str]:
    """By corpus and position, with what the loss was before the first step if that was measured."""
    name = record.objective.losses[0].label
    texts = (*record.recipe.get("corpora", ()), GENERAL)
    labels = {f"eval_{name}_{record.objective.name}_loss": f"on the {name} text" for name in texts}
    starts = (re.fullmatch(r"eval_from_position_(\d+)_loss", key) for key in results)
    for key, label in (labels | {x[0]: f"from position {x[1]}" for x in starts if x}).items():
        before = results.get(f"initial_{key}")
        if key in results:
            after = f"{results[key]:.3f}"
            loss = after if before is None else f"{before:.3f} before, {after} after"
            yield f"{name[0].upper()}{name[1:]} loss {label}: {loss}."


def _summary(folder: Path, results: dict[str, Any]) -> Iterator[str]:
    record = RunRecord.read(folder)
    yield f"\n{record.verdict()[1]}"
    if "eval_loss" in results:
        yield f"Held-out {describe_scores(results, 'eval_', is_judged=True)}."
    yield from _changes(results, record)
    yield f"Signal density: {results['signal_density']:.2f} of the training tokens were scored."
    for example in record.held_out_examples[:SHOWN_EXAMPLES]:
        yield "\n  " + printable(example.text)
        yield "  " + printable(f"guesses: {example.guess_list}; answer: {example.answer}")
    work = f"{count(results['step'], 'step')} on {results['train_tokens']:,} tokens"
    if "best_step" in results:
        yield f"\nThe saved weights, and these scores, are those of step {results['best_step']:,}, the best."
    yield f"\nAfter {work}, the model and its report.html are in {folder}"


def plan(recipe: str | None, keys: dict[str, Any], options: PlanOptions, as_json: bool) -> Iterator[str]:
    found = mlm_recipe.plan(recipe, **keys, **vars(options))
    if as_json:
        yield json.dumps(found)
        return
    from mlm_recipe.planning.estimate import SHOWN_KEYS

    yield f"Tokenizer: {found['tokenizer_type'] or 'given'}, {found['vocab_size']:,} tokens."
    if measured := found["sample_vocab_size"]:
        is_rough = found["tokenizer_type"] and measured < found["vocab_size"]
        yield (
            f"Text: {found['pieces_per_word']:.2f} pieces a word and {found['tokens_per_megabyte']:,.0f} "
            f"tokens a megabyte, and {found['corpus_tokens']:,} tokens in the corpus."
            + f" The sample can teach only {measured:,} tokens, so expect fewer pieces."
            * bool(is_rough)
        )
    else:
        yield "Text: taken to be like English. To measure yours, give a sample in --train_files."
    shape = f"{count(found['layers'], 'layer')} of {found['width']}"
    yield f"Model: {found['model_type']}, {shape}, {found['parameters']:,} parameters."
    settings = ", ".join(f"{key} {found[key]}" for key in SHOWN_KEYS[1:] if found[key] is not None)
    yield f"Settings: {settings}."
    yield (
        f"Work: {found['tokens']:,} tokens, {found['epochs']:,.2f} epochs, "
        f"about {count(found['steps'], 'step')}, {found['flops']:.2g} floating-point operations."
    )
    yield (
        f"Time: about {_duration(found['seconds'])} on {options.devices} × "
        f"{found['device']} in {found['precision']}, "
        f"at {found['tokens_per_second']:,.0f} tokens a second."
    )
    yield "The time and the speed are an estimate. On the machine itself, 'train --dry_run' measures them."


def _duration(seconds: float) -> str:
    unit = next((name for name, size in UNITS.items() if seconds >= 2 * size), "second")
    return f"{seconds / UNITS[unit]:,.1f} {unit}s"


def compare(
    recipes: list[str], keys: dict[str, Any], options: CompareOptions, as_json: bool
) -> Iterator[str]:
    found = mlm_recipe.compare(*recipes, **keys, **vars(options))
    if as_json:
        yield json.dumps(found)
        return
    yield from ["", *aligned(found["table"]), "", found["method"], ""]
    yield from (finding["text"] for finding in found["findings"])
    yield f"\nreport.html, comparison.md and comparison.json are in {found['output_dir']}"


def evaluate(model: str, keys: dict[str, Any], options: EvaluateOptions, as_json: bool) -> Iterator[str]:
    if as_json:
        yield json.dumps(mlm_recipe.evaluate(model, **keys, **vars(options)))
        return
    for scores in evaluation_stages(model, None, keys | vars(options)):
        for key, value in scores.items():
            shown = f"{value:,}" if isinstance(value, int) else f"{value:,.3f}"
            yield f"{printable(key.removeprefix('eval_')):<{NAME_WIDTH}} {shown:>12}"


def fill_mask(model: str, text: str, options: FillMaskOptions, as_json: bool) -> Iterator[str]:
    masks = mlm_recipe.fill_mask(model, text, **vars(options))
    if as_json:
        yield json.dumps(masks)
        return
    for number, guesses in enumerate(masks, start=1):
        rows = [[f"  {guess['token']}", f"{guess['probability']:.1%}"] for guess in guesses]
        yield from aligned([[f"Mask {number}", ""], *rows])
