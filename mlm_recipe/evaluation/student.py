"""Sets a saved student beside its teacher: their speed and size, and how often classifiers agree."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.prepared import Corpus
from mlm_recipe.evaluation.search import PASSAGE_TOKENS
from mlm_recipe.models.embedder import Embedder
from mlm_recipe.models.pretrained import load_stock, stored_config
from mlm_recipe.models.teacher import answer_errors

TIMED_TEXTS, TIMED_CHARACTERS, TIMED_SECONDS = 256, 20_000, 0.5
ANSWERED_TEXTS, BATCH_SIZE = 500, 16


def beside_teacher(folder: Path, corpus: Corpus, recipe: Recipe) -> dict[str, float]:
    """Both are loaded as a user would load them."""
    timed, held_out = (
        [*map(corpus.tokenizer.decode, corpus.passages(side, most, PASSAGE_TOKENS))]
        for side, most in (("train", TIMED_TEXTS), ("held_out", ANSWERED_TEXTS))
    )
    timed, results, logits = timed[:: 1 + sum(map(len, timed)) // TIMED_CHARACTERS], dict[str, float](), []
    for prefix, name in (("", str(folder)), ("teacher_", str(recipe.teacher))):
        embedder = Embedder.load(name, recipe.prompts)
        results[f"{prefix}texts_per_second"] = _texts_per_second(embedder, timed)
        if held_out and recipe.main_objective.files.classifies:
            logits.append(_logits(name, embedder, held_out))
    results["teacher_parameters"] = embedder.encoder.num_parameters()
    if logits:
        _, agreement = answer_errors(
            logits[0], logits[1], embedder.encoder.config, logits[1].var(correction=0)
        )
        results |= {"eval_agreement": float(agreement.mean()), "eval_agreement_texts": len(held_out)}
    return results


def _texts_per_second(embedder: Embedder, texts: Sequence[str]) -> float:
    """On one core, in full precision, from strings to vectors."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        embedder.embed(texts[:2], "document")
        started, done = time.process_time(), 0
        while (seconds := time.process_time() - started) < TIMED_SECONDS:
            done += len(embedder.embed(texts, "document"))
    finally:
        torch.set_num_threads(threads)
    return done / seconds


@torch.no_grad()
def _logits(name: str, embedder: Embedder, texts: Sequence[str]) -> torch.Tensor:
    model, _ = load_stock(AutoModelForSequenceClassification, name, stored_config(name))
    ids, pad = embedder.tokenize(sorted(texts, key=len)), embedder.tokenizer.pad
    batches = ({"input_ids": ids[at : at + BATCH_SIZE]} for at in range(0, len(ids), BATCH_SIZE))
    return torch.cat(
        [model(**pad(each, padding_side="right", return_tensors="pt")).logits for each in batches]
    )
