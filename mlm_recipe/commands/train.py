"""`mlm-recipe train`."""

import json
import sys
from contextlib import redirect_stdout

from transformers.utils import logging as transformers_logging

from mlm_recipe.commands.terminal import printable
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.evaluation.baselines import word_frequency_loss
from mlm_recipe.evaluation.examples import filled_masks
from mlm_recipe.messages import log
from mlm_recipe.training.callbacks import describe_scores
from mlm_recipe.training.run import Run

EXAMPLES = 5


def train(recipe: Recipe, as_json: bool) -> None:
    transformers_logging.disable_progress_bar()  # there would be one for every load and save
    with redirect_stdout(sys.stderr), Run(recipe) as run:
        if (results := run.folder.results()) is not None:
            log.info(
                f"The run in {run.folder.path} is already finished. For a new one, choose another --output_dir."
            )
        else:
            corpus = run.request.prepare()
            baseline = (
                {"word_frequency_loss": word_frequency_loss(corpus)} if corpus.held_out.documents else {}
            )
            results = run.train(corpus, baseline)
    if not run.is_main:
        return
    if as_json:
        print(json.dumps(results))
        return
    print(
        f"\nThe model is in {run.folder.path}: {results['step']:,} steps on {results['train_tokens']:,} tokens."
    )
    if "eval_loss" in results:
        print(f"Held-out {describe_scores(results, 'eval_')}.")
        print(f"Guessing by word frequencies alone has a loss of {results['word_frequency_loss']:.3f}.")
    if run.trainer is not None and corpus.held_out.documents:
        for example in filled_masks(
            run.trainer.model.stock.eval(), corpus.tokenizer, corpus.held_out, EXAMPLES
        ):
            guesses = ", ".join(f"{word} {chance:.0%}" for word, chance in example.guesses)
            print(
                f"\n  {printable(example.text)}\n  {printable(f'guesses: {guesses}; answer: {example.answer}')}"
            )
