"""nDCG@10 of a model's vectors, of BM25 and of both: for `evaluate`, and for a run that trains vectors."""

import operator
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import regex
import torch

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.prepared import Corpus
from mlm_recipe.evaluation.search_collection import Collection, sentence_collection
from mlm_recipe.evidence import FEWEST_EXAMPLES, Interval, jackknife_interval
from mlm_recipe.messages import count, log
from mlm_recipe.models.embedder import Embedder
from mlm_recipe.models.model import PretrainingModel
from mlm_recipe.models.saving import export
from mlm_recipe.planning.hardware import Hardware
from mlm_recipe.training import devices

DISCOUNTS = 1 / np.log2(np.arange(10) + 2)
SCORE = "eval_search_ndcg"
QUERIES_AT_ONCE = 64
K1, B = 1.2, 0.75
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
WORD = regex.compile(rf"[^\W{UNSPACED}]{{2,}}")
LETTER_PAIR = regex.compile(rf"[{UNSPACED}]{{2}}")  # stands for a word in a script without spaces
HELD_OUT_DOCUMENTS, SEARCHED_DOCUMENTS, PASSAGE_TOKENS = 250, 500, 192


def _terms(text: str) -> list[str]:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    terms = WORD.findall(text.lower()) + LETTER_PAIR.findall(text, overlapped=True)
    return [term for term in terms if term not in ENGLISH_STOP_WORDS]


def _bm25(collection: Collection) -> Iterator[np.ndarray]:
    """For each query, the scores of all documents."""
    import bm25s

    index = bm25s.BM25(k1=K1, b=B)
    index.index([_terms(text) or [" "] for text in collection.documents], show_progress=False)
    for query in collection.queries:
        yield index.get_scores_from_ids(index.get_tokens_ids(_terms(query)))


def _similarities(embedder: Embedder, collection: Collection) -> Iterator[np.ndarray]:
    """For each query, the scores of all documents, by the model's own measure, such as the dot product."""
    documents = embedder.embed(collection.documents, "document")
    for queries in embedder.embed(collection.queries, "query").split(QUERIES_AT_ONCE):
        with torch.autocast("cpu", enabled=False):
            scores = embedder.model.similarity(queries, documents)
        yield from scores.numpy()


def ndcg(scores: np.ndarray, gains: dict[int, float]) -> float:
    """Ties fall in a fixed shuffled order, so that a query with no known word gains nothing by luck."""
    near = np.flatnonzero(scores >= np.sort(scores)[-len(DISCOUNTS) :][0])
    ranked = sorted(np.random.default_rng(0).permutation(near), key=lambda number: -scores[number])
    found, best = [gains.get(number, 0) for number in ranked], sorted(gains.values(), reverse=True)
    return float(sum(map(np.multiply, found, DISCOUNTS)) / sum(map(np.multiply, best, DISCOUNTS)))


def _standard(scores: np.ndarray) -> np.ndarray:
    return (scores - scores.mean()) / (scores.std() + 1e-9)


def _query_scores(embedder: Embedder, collection: Collection, with_bm25: bool) -> dict[str, np.ndarray]:
    """Returns each query's nDCG@10, under the name of each ranking's metric."""
    found: dict[str, list[float]] = {}
    words = _bm25(collection) if with_bm25 else None
    for similarities, gains in zip(_similarities(embedder, collection), collection.relevant, strict=True):
        rankings: dict[str, Any] = {"ndcg": similarities}
        if words is not None:
            rankings["bm25_ndcg"] = next(words)
            rankings["both_ndcg"] = sum(map(_standard, rankings.values()))
        for name, scores in rankings.items():
            found.setdefault(f"eval_search_{name}", []).append(ndcg(scores, gains))
    return {name: np.array(values) for name, values in found.items()}


def _summary(by_query: dict[str, np.ndarray], collection: Collection) -> dict[str, float]:
    sizes = {
        "eval_search_queries": len(collection.queries),
        "eval_search_documents": len(collection.documents),
    }
    return {name: float(np.mean(values)) for name, values in by_query.items()} | sizes


def search_scores(embedder: Embedder, collection: Collection) -> dict[str, float]:
    return _summary(_query_scores(embedder, collection, with_bm25=True), collection)


def model_search_scores(name: str, collection: Collection, recipe: Recipe) -> dict[str, float]:
    device = devices.current_device(devices.device_type(recipe))
    embedder = Embedder.load(name, recipe.prompts, device)
    if not recipe.has_open_length:
        embedder.limit_length(recipe.max_seq_length)
    log.info(
        f"Embedding {count(len(collection.documents), 'document')}, to {embedder.longest:,} tokens each."
    )
    with devices.autocast(device, devices.choose_precision(recipe.precision, device.type)):
        return search_scores(embedder, collection)


def held_out_collection(corpus: Corpus) -> Collection:
    """Sentences of held-out documents look for those, among training documents too."""
    asking = corpus.passages("held_out", HELD_OUT_DOCUMENTS, PASSAGE_TOKENS)
    others = corpus.passages("train", SEARCHED_DOCUMENTS - len(asking), PASSAGE_TOKENS)
    return sentence_collection(*([*map(corpus.tokenizer.decode, part)] for part in (asking, others)))


def warn_of_few_queries(recipe: Recipe, corpus: Corpus) -> None:
    """Before a run whose weights would be given up."""
    is_guarded = (recipe.main_objective.search_reference or [None])[0] == "initial"
    if is_guarded and len(held_out_collection(corpus).queries) < FEWEST_EXAMPLES:
        log.warning(
            f"The held-out text has fewer than {FEWEST_EXAMPLES} sentences to judge search by, so this run "
            "will save the original weights. Give more text, or a larger --validation_split_percentage."
        )


def judge_search(
    model: PretrainingModel, tokenizer: Any, corpus: Corpus, hardware: Hardware
) -> dict[str, float]:
    """Returns the scores of a trained model and of its `search_reference`.

    A model that was adapted from that reference gets its first weights back, unless it is clearly better.
    """
    (word, name), collection = model.objective.search_reference, held_out_collection(corpus)
    device, is_guarded = devices.current_device(hardware.device), word == "initial"
    encoder = model.stock.base_model.eval()
    reference = Embedder.load(name, model.recipe.prompts, device)
    has_bm25 = all(map(find_spec, ("bm25s", "sklearn")))  # a prepared corpus trains without them

    def scored(embedder: Embedder) -> dict[str, np.ndarray]:
        with devices.autocast(embedder.encoder.device, hardware.precision):
            return _query_scores(embedder, collection, has_bm25)

    def scored_as_saved() -> dict[str, np.ndarray]:
        """The library loads only from a folder."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            export(model, tokenizer, Path(folder))
            return scored(Embedder.load(folder, device=device))

    if not collection.queries:
        if not is_guarded:
            return {}
        _move_towards(encoder, reference.encoder, 1.0)
        return {"trained_weight_share": 0.0}
    before, after = scored(reference), scored_as_saved()
    found = {f"{word}_{SCORE}": float(before[SCORE].mean())}
    if not is_guarded:
        share = _paired_interval(lambda own, theirs: own / max(theirs, 1e-9), after, before, collection)
        return _summary(after, collection) | found | (share.as_metrics("eval_search_share") if share else {})

    found["trained_search_ndcg"] = float(after[SCORE].mean())
    gain = _paired_interval(operator.sub, after, before, collection)
    found |= gain.as_metrics("eval_search_gain") if gain else {}
    if gain and gain.outcome() == "better":
        return _summary(after, collection) | found | {"trained_weight_share": 1.0}
    # Half of the way keeps more of what the model knew, and may gain more steadily.
    _move_towards(encoder, reference.encoder, 0.5)
    gain = _paired_interval(operator.sub, halfway := scored_as_saved(), before, collection)
    if gain and gain.outcome() == "better":
        found |= gain.as_metrics("eval_search_gain")
        return _summary(halfway, collection) | found | {"trained_weight_share": 0.5}
    _move_towards(encoder, reference.encoder, 1.0)
    return _summary(before, collection) | found | {"trained_weight_share": 0.0}


def _paired_interval(
    compare: Callable[[float, float], float],
    own: dict[str, np.ndarray],
    theirs: dict[str, np.ndarray],
    collection: Collection,
) -> Interval | None:
    """Returns the interval of a comparison of two models' mean scores on the same held-out sentences.

    The sentences of one document succeed or fail together, so they are left out together.
    """
    documents = np.array([min(gains) for gains in collection.relevant])

    def compared(rows: Any) -> float:
        return compare(float(own[SCORE][rows].mean()), float(theirs[SCORE][rows].mean()))

    groups = np.unique(documents)
    without_each = [compared(documents != document) for document in groups] if len(groups) > 1 else []
    return jackknife_interval(compared(slice(None)), without_each, len(documents))


def _move_towards(encoder: Any, original: Any, share: float) -> None:
    for name, weight in encoder.named_parameters():
        weight.data.lerp_(original.get_parameter(name).data.to(weight.device), share)
