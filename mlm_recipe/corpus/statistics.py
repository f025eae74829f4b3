"""What a prepared text is like, and what in that spells trouble."""

import itertools
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from mlm_recipe.corpus.shards import ShardedText
from mlm_recipe.corpus.splits import CorpusSplit, is_among
from mlm_recipe.corpus.store import TokenSpan, TokenStore, run_hashes, run_starts
from mlm_recipe.corpus.tokenization.coverage import dropped_characters, stripped_share
from mlm_recipe.machine import usable_cores
from mlm_recipe.messages import count

BLOCK, MOST_THREADS = 1_000_000, 16
SHORTEST_SENTENCE, SAMPLED_SENTENCES = 5, 200_000  # shorter ones repeat in any text
LENGTH_EDGES = 4 ** np.arange(1, 16)
SAMPLED_DOCUMENTS, SAMPLED_CHARACTERS, SHOWN_CHARACTERS = 200, 2000, 200
FEW_DOCUMENTS, MANY_LINES, COMMON_SHARE = 20, 100, 0.005
LOST_SHARE, MANY_PIECES, REPEATED_SHARE, OVERLAP_SHARE = 0.02, 2.5, 0.25, 0.1  # more is warned of


def inspect_text(corpus_split: CorpusSplit, tokenizer: Any) -> dict[str, Any]:
    """What only the text can tell, and not its tokens."""
    first = corpus_split.texts[0]
    source, recipe = first.source, first.source.recipe
    documents = first.shards[0].documents()
    sample = [text[:SAMPLED_CHARACTERS] for text in documents[:SAMPLED_DOCUMENTS]]
    spread = [text[:SAMPLED_CHARACTERS] for text in documents[:: max(1, len(documents) // SAMPLED_DOCUMENTS)]]
    dropped_share, dropped = dropped_characters(sample, tokenizer)
    counted = [each for text in corpus_split.texts for each in text.findings.items()]
    counted += [
        ("Duplicate documents left out", corpus_split.duplicates * recipe.deduplicate),
        ("Training documents left out because they are also held out", corpus_split.leaked),
    ]
    notes = [f"{finding}: {times:,}." for finding, times in counted if times]
    if source.stretch:
        notes.append(f"Long documents are cut into parts of {source.stretch:,} characters, to hold some out.")
    return {
        "first_document": sample[0][:SHOWN_CHARACTERS],
        "whole_documents": first.whole_documents,
        "stretch": source.stretch,
        "dropped_share": dropped_share,
        "dropped_characters": dropped,
        "stripped_share": stripped_share(tokenizer, spread),
        "duplicate_documents": corpus_split.duplicates,
        "is_deduplicated": recipe.deduplicate,
        "documents_also_held_out": corpus_split.leaked,
        "is_sample": corpus_split.train is not None and source.is_sample,
        "notes": notes,
        "doubts": list(_signs_of_misreading(first, " ".join(sample))),
    }


def _signs_of_misreading(read: ShardedText, sample: str) -> Iterator[str]:
    is_guessed = read.source.recipe.document_separator == "auto"
    by_blank_lines = is_guessed and any("blank_line" in finding for finding in read.findings)
    if by_blank_lines and read.whole_documents <= min(FEW_DOCUMENTS, read.lines / MANY_LINES):
        yield (
            f"Blank lines cut {count(read.lines, 'line')} into only "
            f"{count(read.whole_documents, 'document')}. If each line is a document, set "
            "--document_separator line. If this is right, set blank_line."
        )
    for mark in ("<unk>", "[UNK]"):
        if (share := sample.count(mark) / len(re.findall(r"\S+", sample))) > COMMON_SHARE:
            yield (
                f"{mark} is common in the text: {share:.1%} of its words. It is learned as ordinary text, "
                "so use a raw form of this corpus if there is one."
            )


def _in_threads(work: Callable[[Any], Any], blocks: Iterator[Any]) -> Iterator[Any]:
    """In order, and a few at a time. NumPy lets the threads run side by side."""
    with ThreadPoolExecutor(threads := min(MOST_THREADS, usable_cores())) as pool:
        while some := list(itertools.islice(blocks, 2 * threads)):
            yield from pool.map(work, some)


def count_tokens(store: TokenStore, size: int) -> np.ndarray:
    blocks = (store.ids[start : start + BLOCK] for start in range(0, len(store.ids), BLOCK))
    return sum(_in_threads(lambda ids: np.bincount(ids, minlength=size), blocks), np.zeros(size, np.int64))


def measure(train: TokenStore, held_out: TokenStore, unknown_id: int | None) -> dict[str, Any]:
    lengths, tokens, words, unknown = np.zeros(len(LENGTH_EDGES) + 1, dtype=np.int64), 0, 0, 0
    for store in (train, held_out):
        for start in range(0, store.documents, BLOCK):
            sizes = np.diff(store.document_starts[start : start + BLOCK + 1])
            lengths += np.bincount(np.searchsorted(LENGTH_EDGES, sizes), minlength=len(lengths))
        for span in store.spans(BLOCK):
            tokens += len(span.ids)
            words += int(np.count_nonzero(span.opens_word))
            unknown += 0 if unknown_id is None else int(np.count_nonzero(span.ids == unknown_id))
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


def _sentences(
    store: TokenStore, most_tokens: int | None = None, shortest: int = SHORTEST_SENTENCE
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields, block by block, the hashes and sizes of the sentences of at least `shortest` tokens."""

    def of(span: TokenSpan) -> tuple[np.ndarray, np.ndarray]:
        starts = run_starts(span.opens_sentence)
        sizes = np.diff(starts, append=len(span.ids))
        return run_hashes(span.ids, starts)[sizes >= shortest], sizes[sizes >= shortest]

    return _in_threads(of, store.spans(BLOCK, most_tokens))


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


def trained_shares(train: TokenStore, texts: TokenStore) -> np.ndarray:
    """Returns, for each document of `texts`, the share of its tokens in sentences that `train` holds too."""
    starts = texts.sentence_starts[:-1]
    if not len(starts):
        return np.zeros(texts.documents)
    asked, sizes = run_hashes(texts.ids, starts), np.diff(texts.sentence_starts)
    is_seen = np.zeros(len(asked), dtype=bool)
    for hashes, _ in _sentences(train, shortest=0):
        is_seen |= is_among(asked, np.sort(hashes))
    owners = np.searchsorted(texts.document_starts, starts, side="right") - 1
    return np.bincount(owners, sizes * is_seen, texts.documents) / np.maximum(
        1, np.diff(texts.document_starts)
    )


def troubles(stats: dict[str, Any], is_tokenizer_given: bool) -> Iterator[str]:
    yield from stats["doubts"]
    if stats["unknown_share"] > LOST_SHARE:
        yield (
            f"{stats['unknown_share']:.0%} of the tokens are unknown to the tokenizer and cannot be "
            "learned. --tokenizer_type lossless, with no tokenizer_name, trains one that knows them all."
        )
    if (dropped := stats["dropped_share"]) > LOST_SHARE:
        yield (
            f"The tokenizer drops {dropped:.0%} of the characters with no sign, such as "
            f"{' '.join(stats['dropped_characters'])}. --tokenizer_type lossless, with no tokenizer_name, "
            "trains one that keeps them."
        )
    if (stripped := stats["stripped_share"]) > LOST_SHARE:
        yield (
            f"The tokenizer strips marks: {stripped:.0%} of the letters lose one, so words that differ only "
            "by their marks become the same. --tokenizer_type lossless, with no tokenizer_name, trains a "
            "new tokenizer that keeps them."
        )
    if stats["pieces_per_word"] > MANY_PIECES and is_tokenizer_given:
        yield (
            f"The tokenizer cuts a word into {stats['pieces_per_word']:.1f} pieces on average, so it may not "
            "suit this text. Add words with --mined_words, or train one with --tokenizer_type lossless and "
            "no tokenizer_name."
        )
    copies = stats["duplicate_documents"] / max(1, stats["documents"]) if not stats["is_deduplicated"] else 0
    if (share := max(stats["repeated_share"], copies)) > REPEATED_SHARE:
        yield (
            f"The text is {'mostly' if share > 0.5 else 'in part'} duplicates: {share:.0%} of it repeats "
            "earlier text, which the model will learn by heart. --deduplicate drops repeated documents."
        )
    if stats["held_out_overlap"] > OVERLAP_SHARE:
        yield (
            f"{stats['held_out_overlap']:.0%} of the held-out text is in sentences that are trained on "
            "too, so held-out scores will flatter the model. Give --eval_files from another source."
        )
    if stats["documents"] >= 100 and stats["tokens"] < 8 * stats["documents"]:
        yield (
            "The documents average under 8 tokens, which leaves the model little context. If they were cut "
            "too finely, set --document_separator."
        )
