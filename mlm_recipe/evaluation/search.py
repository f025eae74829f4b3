"""nDCG@10 of a model's vectors, of BM25 and of both: for `evaluate`, and for a run that trains vectors."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
import regex
from torch.nn.functional import normalize

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.prepared import Corpus
from mlm_recipe.evaluation.search_collection import Collection, sentence_collection
from mlm_recipe.messages import count, log
from mlm_recipe.models.embedder import Embedder
from mlm_recipe.models.model import PretrainingModel
from mlm_recipe.objectives.base import FEWEST_QUERIES
from mlm_recipe.planning.hardware import Hardware
from mlm_recipe.training import devices

DISCOUNTS = 1 / np.log2(np.arange(10) + 2)
SCORE = "eval_search_ndcg"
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


def held_out_collection(corpus: Corpus) -> Collection:
    """Sentences of held-out documents look for those, among training documents too."""
    asking = corpus.passages("held_out", HELD_OUT_DOCUMENTS, PASSAGE_TOKENS)
    others = corpus.passages("train", SEARCHED_DOCUMENTS - len(asking), PASSAGE_TOKENS)
    return sentence_collection(*([*map(corpus.tokenizer.decode, part)] for part in (asking, others)))


def warn_of_few_queries(recipe: Recipe, corpus: Corpus) -> None:
    """Before a run whose weights would be given up."""
    is_guarded = (recipe.main_objective.search_reference or [None])[0] == "initial"
    if is_guarded and len(held_out_collection(corpus).queries) < FEWEST_QUERIES:
        log.warning(
            f"The held-out text has fewer than {FEWEST_QUERIES} sentences to judge search by, so this run "
            "will save the original weights. Give more text, or a larger --validation_split_percentage."
        )


def judge_search(
    model: PretrainingModel, tokenizer: Any, corpus: Corpus, hardware: Hardware
) -> dict[str, float]:
    """The scores of a trained model and of its `search_reference`. It may change the model's weights."""
    (word, name), collection = model.objective.search_reference, held_out_collection(corpus)
    device, is_guarded = devices.current_device(hardware.device), word == "initial"
    encoder = model.stock.base_model.eval()
    reference = Embedder.load(name, model.recipe.prompts, device)
    has_bm25 = all(map(find_spec, ("bm25s", "sklearn")))  # a prepared corpus trains without them

    def scored(embedder: Embedder) -> dict[str, float]:
        with devices.autocast(embedder.encoder.device, hardware.precision):
            return search_scores(embedder, collection, has_bm25) if collection.queries else {}

    trained, before = Embedder(encoder, tokenizer, model.pooling_files), scored(reference)
    scores, found = scored(trained), {f"{word}_{SCORE}": before[SCORE]} if before else {}
    if not is_guarded:
        return scores | found
    found |= {"trained_search_ndcg": scores[SCORE]} if scores else {}
    if len(collection.queries) >= FEWEST_QUERIES:
        if scores[SCORE] > before[SCORE]:
            return scores | found | {"trained_weight_share": 1.0}
        _move_towards(encoder, reference.encoder, 0.5)
        if (scores := scored(trained))[SCORE] > before[SCORE]:
            return scores | found | {"trained_weight_share": 0.5}
    _move_towards(encoder, reference.encoder, 1.0)
    return before | found | {"trained_weight_share": 0.0}


def _move_towards(encoder: Any, original: Any, share: float) -> None:
    for name, weight in encoder.named_parameters():
        weight.data.lerp_(original.get_parameter(name).data.to(weight.device), share)
