"""Scores a trained model on held-out text, with the masks that a run uses."""

from pathlib import Path
from typing import Any

from mlm_recipe.collation.sampler import held_out_streams
from mlm_recipe.collation.template import Template
from mlm_recipe.config.command_options import TEXT_KEYS, EvaluateOptions
from mlm_recipe.config.loading import load_recipe
from mlm_recipe.config.recipe import RECIPE_FILE
from mlm_recipe.corpus.preparing import CorpusRequest
from mlm_recipe.corpus.statistics import count_tokens
from mlm_recipe.corpus.tokenization.tokenizer import id_count
from mlm_recipe.evaluation.likelihood import minimal_pair_scores, pseudo_perplexities, sample_sentences
from mlm_recipe.evaluation.overlap import overlap_rule_accuracy
from mlm_recipe.evaluation.scorer import Scorer
from mlm_recipe.messages import RecipeError

SOURCES = ("eval_files", "train_files", "dataset_name")
MASK_KEYS = ("never_mask", "eval_mlm_probability", "eval_mask_replace_prob", "eval_random_replace_prob")


def with_own_text(model: str, keys: dict[str, Any]) -> dict[str, Any]:
    """Where no text is named, a run is scored as it was in training."""
    path = Path(model, RECIPE_FILE).expanduser()
    if any(keys.get(key) for key in SOURCES) or not path.is_file():
        return keys
    stored = load_recipe(path).to_dict()
    if stored["objective"] == "mlm":  # a generator has no pair head
        keys = {"pair_task": stored["pair_task"]} | keys
    return {
        key: stored[key] for key in (*TEXT_KEYS, *MASK_KEYS, "deduplicate", "streaming") if key in stored
    } | keys


def model_scores(
    model: str, keys: dict[str, Any], options: EvaluateOptions, pairs: list[Path]
) -> dict[str, float]:
    scorer = Scorer(model, keys if pairs else with_own_text(model, keys))
    has_text = any(getattr(scorer.recipe, key) for key in SOURCES)
    if not pairs and not has_text:
        raise RecipeError(
            "Name what to score the model on, with --eval_files, --dataset_name or --minimal_pairs."
        )
    metrics = held_out_scores(scorer, options.max_pseudo_sentences) if has_text else {}
    if pairs:
        metrics |= {f"eval_{k}": v for k, v in minimal_pair_scores(scorer, pairs, options.max_pairs).items()}
    return metrics


def held_out_scores(scorer: Scorer, pseudo_sentences: int) -> dict[str, float]:
    recipe, tokenizer = scorer.recipe, scorer.tokenizer
    request = CorpusRequest(recipe, only_held_out=True)
    [text] = request.prepare().texts
    if not text.held_out.documents:
        raise RecipeError("There is no held-out text that the tokenizer knows. Give some with --eval_files.")
    sequences, *pairs = held_out_streams(
        text.held_out, tokenizer, recipe, not scorer.model.backbone.is_general
    )
    metrics = scorer.held_out_metrics([sequences, *pairs]) | {"unknown_share": text.stats["unknown_share"]}
    for stream in pairs:
        counts = count_tokens(text.held_out, id_count(tokenizer))
        metrics["overlap_rule_accuracy"] = overlap_rule_accuracy(
            stream, Template.of(tokenizer, pair=True), counts
        )
    if pseudo_sentences:
        sentences = sample_sentences(
            request.corpus_splits[0].held_out_documents(), pseudo_sentences, recipe.language
        )
        metrics |= pseudo_perplexities(scorer, sentences)
    return {f"eval_{name}": value for name, value in metrics.items()}
