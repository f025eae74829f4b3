"""What a prepared text is like, and what in that spells trouble."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from mlm_recipe.corpus.splitting import is_among
from mlm_recipe.corpus.store import Stretch, TokenStore, run_hashes
from mlm_recipe.machine import usable_cores

BLOCK, MOST_THREADS = 1_000_000, 16
SHORTEST_SENTENCE, SAMPLED_SENTENCES = 5, 200_000  # shorter ones repeat in any text
LENGTH_EDGES = 4 ** np.arange(1, 16)
WORRYING = {"unknown_share": 0.02, "pieces_per_word": 2.5, "repeated_share": 0.25, "held_out_overlap": 0.1}


def _in_threads(work: Callable[[Any], Any], blocks: Iterator[Any]) -> Iterator[Any]:
    """In order, and a few at a time. NumPy lets the threads run side by side."""
    with ThreadPoolExecutor(threads := min(MOST_THREADS, usable_cores())) as pool:
        while some := list(itertools.islice(blocks, 2 * threads)):
            yield from pool.map(work, some)


def count_tokens(store: TokenStore, size: int) -> np.ndarray:
    blocks = (store.ids[start : start + BLOCK] for start in range(0, len(store.ids), BLOCK))
    return sum(
        _in_threads(lambda ids: np.bincount(ids, minlength=size), blocks), np.zeros(size, dtype=np.int64)
    )


def measure(train: TokenStore, held_out: TokenStore, unknown_id: int | None) -> dict[str, Any]:
    lengths, tokens, words, unknown = np.zeros(len(LENGTH_EDGES) + 1, dtype=np.int64), 0, 0, 0
    for store in (train, held_out):
        for start in range(0, store.documents, BLOCK):
            sizes = np.diff(store.document_starts[start : start + BLOCK + 1])
            lengths += np.bincount(np.searchsorted(LENGTH_EDGES, sizes), minlength=len(lengths))
        for stretch in store.stretches(BLOCK):
            tokens += len(stretch.ids)
            words += int(np.count_nonzero(stretch.opens_word))
            unknown += 0 if unknown_id is None else int(np.count_nonzero(stretch.ids == unknown_id))
    used = np.flatnonzero(lengths)
    return {
        "documents": train.documents + held_out.documents,
        "tokens": tokens,
        "held_out_documents": held_out.documents,
        "held_out_tokens": len(held_out.ids),
        "length_histogram": [
            {"up_to_tokens": 4 ** (n + 1), "documents": int(lengths[n])}
            for n in (range(used[0], used[-1] + 1) if len(used) else ())
        ],
        "unknown_share": unknown / max(1, tokens),
        "pieces_per_word": tokens / max(1, words),
    } | _repetition(train, held_out)


def _sentences(store: TokenStore, most_tokens: int | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Hashes and sizes."""

    def of(stretch: Stretch) -> tuple[np.ndarray, np.ndarray]:
        starts = np.append(0, np.flatnonzero(stretch.opens_sentence[1:]) + 1)
        sizes = np.diff(starts, append=len(stretch.ids))
        return run_hashes(stretch.ids, starts)[sizes >= SHORTEST_SENTENCE], sizes[sizes >= SHORTEST_SENTENCE]

    return _in_threads(of, store.stretches(BLOCK, most_tokens))


def _repetition(train: TokenStore, held_out: TokenStore) -> dict[str, float]:
    """Shares of tokens: in training sentences that repeat, and in held-out ones that are trained on."""
    none = np.zeros((2, 0), dtype=np.int64)
    asked, asked_sizes = np.hstack([none, *_sentences(held_out, 4 * BLOCK)])
    order = np.argsort(asked)
    asked, asked_sizes = asked[order], asked_sizes[order]
    # Sampled by hash, so that all copies of a sentence are in or out together and memory stays bounded.
    one_in, sample, total = 1 + len(train.sentence_starts) // SAMPLED_SENTENCES, [none], 0
    is_seen = np.zeros(len(asked), dtype=bool)
    for hashes, sizes in _sentences(train):
        total += int(sizes.sum())
        distinct, first = np.unique(hashes, return_index=True)
        is_seen |= is_among(asked, distinct)
        sample.append(np.stack([distinct, sizes[first]])[:, (distinct >> 20) % one_in == 0])
    hashes, sizes = np.hstack(sample)
    distinct_tokens = one_in * int(sizes[np.unique(hashes, return_index=True)[1]].sum())
    return {
        "repeated_share": max(0, total - distinct_tokens) / max(1, len(train.ids)),
        "held_out_overlap": float(asked_sizes[is_seen].sum() / max(1, asked_sizes.sum())),
    }


def troubles(stats: dict[str, Any], is_tokenizer_given: bool) -> Iterator[str]:
    worries = {name for name, limit in WORRYING.items() if stats[name] > limit}
    yield from stats["doubts"]
    if "unknown_share" in worries:
        yield (
            f"{stats['unknown_share']:.0%} of the tokens are unknown to the tokenizer and cannot be "
            "learned. --tokenizer_type bpe, with no tokenizer_name, trains one that knows every character."
        )
    if (dropped := stats["dropped_share"]) > WORRYING["unknown_share"]:
        yield (
            f"The tokenizer drops {dropped:.0%} of the characters with no sign, such as "
            f"{' '.join(stats['dropped_characters'])}. --tokenizer_type bpe, with no tokenizer_name, "
            "trains one that keeps them."
        )
    if (stripped := stats.get("stripped_share", 0)) > WORRYING["unknown_share"]:
        yield (
            f"The tokenizer strips marks: {stripped:.0%} of the letters lose one, so words that differ only "
            "by their marks become the same. --tokenizer_type wordpiece, with no tokenizer_name, trains a "
            "new tokenizer that keeps them."
        )
    if "pieces_per_word" in worries and is_tokenizer_given:
        yield (
            f"The tokenizer cuts a word into {stats['pieces_per_word']:.1f} pieces on average, so it may not "
            "suit this text. Add words with --mined_words, or train one with --tokenizer_type bpe and no "
            "tokenizer_name."
        )
    copies = stats["duplicate_documents"] / max(1, stats["documents"]) if not stats["is_deduplicated"] else 0
    if (share := max(stats["repeated_share"], copies)) > WORRYING["repeated_share"]:
        yield (
            f"The text is {'mostly' if share > 0.5 else 'in part'} duplicates: {share:.0%} of it repeats "
            "earlier text, which the model will learn by heart. --deduplicate drops repeated documents."
        )
    if "held_out_overlap" in worries:
        yield (
            f"{stats['held_out_overlap']:.0%} of the held-out text is in sentences that are trained on "
            "too, so held-out scores will flatter the model. Give --eval_files from another source."
        )
    if stats["documents"] >= 100 and stats["tokens"] < 8 * stats["documents"]:
        yield (
            "The documents average under 8 tokens, which leaves the model little context. If they were cut "
            "too finely, set --document_separator."
        )
