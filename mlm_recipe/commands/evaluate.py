"""`mlm-recipe evaluate`."""

import json
from collections.abc import Iterator
from typing import Any

from mlm_recipe.commands.terminal import aligned
from mlm_recipe.config.command_options import EvaluateOptions
from mlm_recipe.corpus.readers.locating import find_files
from mlm_recipe.evaluation.held_out import has_text, held_out_scores, with_own_text
from mlm_recipe.evaluation.likelihood import minimal_pair_scores
from mlm_recipe.evaluation.scorer import Scorer
from mlm_recipe.messages import RecipeError


def evaluate(model: str, keys: dict[str, Any], options: EvaluateOptions, as_json: bool) -> Iterator[str]:
    pairs = find_files(options.minimal_pairs, "minimal_pairs") if options.minimal_pairs else []
    scorer = Scorer(model, keys if pairs else with_own_text(model, keys))
    if not pairs and not has_text(scorer):
        raise RecipeError(
            "Name what to score the model on, with --eval_files, --dataset_name or --minimal_pairs."
        )
    metrics = held_out_scores(scorer, options.max_pseudo_sentences) if has_text(scorer) else {}
    if pairs:
        metrics |= {f"eval_{k}": v for k, v in minimal_pair_scores(scorer, pairs, options.max_pairs).items()}
    rows = [
        [key.removeprefix("eval_"), f"{value:,}" if isinstance(value, int) else f"{value:,.3f}"]
        for key, value in metrics.items()
    ]
    yield from [json.dumps(metrics)] if as_json else aligned(rows)
