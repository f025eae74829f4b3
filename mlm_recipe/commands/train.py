"""`mlm-recipe train`."""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from transformers.utils import logging as transformers_logging

from mlm_recipe.commands.terminal import printable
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
        if (results := run.folder.results()) is not None:
            log.info("This run is already finished. For a new one, choose another --output_dir.")
        else:
            corpus = run.request.prepare()
            trainer = run.train(corpus)
            results = trainer.results()
            if corpus.held_out.documents:
                results["word_frequency_loss"] = word_frequency_loss(
                    corpus, None if recipe.objective == "clm" else recipe.never_mask
                )
            run.finish(results)
            if recipe.objective != "clm":
                filler = trainer.model.networks[-1].stock.eval()
                examples += filled_masks(filler, trainer.processing_class, corpus.held_out, EXAMPLES)
    if run.is_main:
        print(json.dumps(results) if as_json else "\n".join(_summary(run.folder.path, results, examples)))


def _summary(folder: Path, results: dict[str, Any], examples: list[FilledMask]) -> Iterator[str]:
    yield f"\nThe model is in {folder}: {results['step']:,} steps on {results['train_tokens']:,} tokens."
    if "eval_loss" in results:
        yield f"Held-out {describe_scores(results, 'eval_')}."
        yield f"Guessing by word frequencies alone has a loss of {results['word_frequency_loss']:.3f}."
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
