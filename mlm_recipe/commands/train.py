"""`mlm-recipe train`."""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any

from transformers.utils import logging as transformers_logging

from mlm_recipe.commands.terminal import printable
from mlm_recipe.config.mixture import corpus_recipes
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.evaluation.baselines import word_frequency_loss
from mlm_recipe.evaluation.examples import FilledMask, filled_masks
from mlm_recipe.messages import log
from mlm_recipe.models.language import KINDS
from mlm_recipe.training.callbacks import describe_scores
from mlm_recipe.training.run import Run

EXAMPLES = 5


def train(recipe: Recipe, as_json: bool) -> None:
    transformers_logging.disable_progress_bar()  # there would be one for every load and save
    examples: list[FilledMask] = []
    with redirect_stdout(sys.stderr), Run(recipe) as run:
        if (results := run.results) is not None:
            log.info("This run is already finished. To go on, give it a larger budget.")
        else:
            corpus = run.prepare()
            trainer = run.train(corpus)
            results = trainer.results()
            baseline = word_frequency_loss(corpus, None if recipe.objective == "clm" else recipe.never_mask)
            results |= {} if baseline is None else {"word_frequency_loss": baseline}
            run.finish(results)
            if recipe.objective != "clm" and run.team.is_main:
                filler = trainer.plain_model.networks[-1].stock.eval()
                examples += filled_masks(
                    filler, trainer.processing_class, corpus.trained[0].held_out, EXAMPLES
                )
    if run.team.is_main:
        print(json.dumps(results) if as_json else "\n".join(_summary(recipe, results, examples)))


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
    work = f"{results['step']:,} steps on {results['train_tokens']:,} tokens"
    yield f"\nThe model is in {recipe.output_dir}: {work}."
    if "eval_loss" in results:
        yield f"Held-out {describe_scores(results, 'eval_')}."
        yield f"Guessing by word frequencies alone has a loss of {results['word_frequency_loss']:.3f}."
    yield from _changes(results, recipe)
    if "eval_rtd_loss" in results:
        yield (
            f"Knowing only that {results['eval_replaced_share']:.1%} of the tokens are replaced has a "
            f"detection loss of {results['eval_rtd_baseline_loss']:.3f}."
        )
    if kinds := [kind for kind in KINDS if f"eval_mlm_{kind}_loss" in results]:
        losses = ", ".join(f"{kind} {results[f'eval_mlm_{kind}_loss']:.3f}" for kind in kinds)
        yield f"The loss by what became of a target: {losses}."
    for example in examples:
        guesses = ", ".join(f"{word} {chance:.0%}" for word, chance in example.guesses)
        yield "\n  " + printable(example.text)
        yield "  " + printable(f"guesses: {guesses}; answer: {example.answer}")
