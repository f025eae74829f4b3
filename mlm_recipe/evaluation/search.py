"""nDCG@10 of a model's vectors, of BM25 and of both: for `evaluate`, and for a run that trains vectors."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
import regex
from torch.nn.functional import normalize

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.prepared import Corpus
from mlm_recipe.corpus.store import TokenStore
from mlm_recipe.evaluation.search_collection import Collection, sentence_collection
from mlm_recipe.messages import count, log
from mlm_recipe.models.embedder import Embedder
from mlm_recipe.models.model import PretrainingModel
from mlm_recipe.planning.hardware import Hardware
from mlm_recipe.training import devices

DISCOUNTS = 1 / np.log2(np.arange(10) + 2)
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


def _cosines(embedder: Embedder, collection: Collection) -> Iterator[np.ndarray]:
    documents = normalize(embedder.embed(collection.documents, "document")).numpy()
    return (documents @ query for query in normalize(embedder.embed(collection.queries, "query")).numpy())


def ndcg(scores: np.ndarray, gains: dict[int, float]) -> float:
    """Ties fall in a fixed shuffled order, so that a query with no known word gains nothing by luck."""
    near = np.flatnonzero(scores >= np.sort(scores)[-len(DISCOUNTS) :][0])
    ranked = sorted(np.random.default_rng(0).permutation(near), key=lambda number: -scores[number])
    found, best = [gains.get(number, 0) for number in ranked], sorted(gains.values(), reverse=True)
    return float(sum(map(np.multiply, found, DISCOUNTS)) / sum(map(np.multiply, best, DISCOUNTS)))


def _standard(scores: np.ndarray) -> np.ndarray:
    return (scores - scores.mean()) / (scores.std() + 1e-9)


def search_scores(embedder: Embedder, collection: Collection, with_bm25: bool = True) -> dict[str, float]:
    found: dict[str, list[float]] = {}
    words = _bm25(collection) if with_bm25 else None
    for cosines, gains in zip(_cosines(embedder, collection), collection.relevant, strict=True):
        rankings = {"ndcg": np.nan_to_num(cosines)}
        if words is not None:
            rankings["bm25_ndcg"] = next(words)
            rankings["both_ndcg"] = sum(map(_standard, rankings.values()))
        for name, scores in rankings.items():
            found.setdefault(f"eval_search_{name}", []).append(ndcg(scores, gains))
    sizes = {
        "eval_search_queries": len(collection.queries),
        "eval_search_documents": len(collection.documents),
    }
    return {name: float(np.mean(values)) for name, values in found.items()} | sizes


def model_search_scores(name: str, collection: Collection, recipe: Recipe) -> dict[str, float]:
    device = devices.current_device(devices.device_type(recipe))
    embedder = Embedder.load(name, recipe.prompts, device)
    if not recipe.has_open_length:
        embedder.longest = min(embedder.longest, recipe.max_seq_length)
    log.info(
        f"Embedding {count(len(collection.documents), 'document')}, to {embedder.longest:,} tokens each."
    )
    with devices.autocast(device, devices.choose_precision(recipe.precision, device.type)):
        return search_scores(embedder, collection)


def _passages(store: TokenStore, tokenizer: Any, most: int) -> list[str]:
    """Evenly spread. Each is a document's start, or a later part of one where there are too few."""
    edges = store.document_starts
    starts = edges[:-1]
    if 5 * store.documents < most and len(store.ids) > 4 * PASSAGE_TOKENS * store.documents:
        starts = np.union1d(starts, np.arange(0, len(store.ids), 2 * PASSAGE_TOKENS))
    starts = starts[np.linspace(0, len(starts) - 1, min(most, len(starts))).astype(int)]
    ends = np.minimum(starts + PASSAGE_TOKENS, edges[np.searchsorted(edges, starts, side="right")])
    return [tokenizer.decode(store.ids[start:end].tolist()) for start, end in zip(starts, ends, strict=True)]


def held_out_collection(corpus: Corpus) -> Collection:
    """Sentences of held-out documents look for those, among training documents too."""

    def passages(side: str, most: int) -> list[str]:
        shares = [(getattr(text, side), round(most * text.weight)) for text in corpus.trained]
        return [each for store, share in shares for each in _passages(store, corpus.tokenizer, share)]

    asking = passages("held_out", HELD_OUT_DOCUMENTS)
    return sentence_collection(asking, passages("train", SEARCHED_DOCUMENTS - len(asking)))


def judge_search(
    model: PretrainingModel, tokenizer: Any, corpus: Corpus, hardware: Hardware
) -> dict[str, float]:
    """The scores of a trained model, and of its objective's `search_reference`."""
    (word, name), collection = model.objective.search_reference, held_out_collection(corpus)
    if not collection.queries:
        return {}
    encoder = model.stock.base_model.eval()
    reference = Embedder.load(name, model.recipe.prompts, encoder.device)
    with devices.autocast(encoder.device, hardware.precision):
        before = search_scores(reference, collection, with_bm25=False)["eval_search_ndcg"]
        has_bm25 = all(map(find_spec, ("bm25s", "sklearn")))  # a prepared corpus trains without them
        scores = search_scores(Embedder(encoder, tokenizer, model.pooling_files), collection, has_bm25)
    return scores | {f"{word}_eval_search_ndcg": before}
