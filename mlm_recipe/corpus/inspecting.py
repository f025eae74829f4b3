"""What can be told of a corpus from its text, and not from its tokens: signs that it was misread."""

import re
from collections.abc import Iterator
from typing import Any

from mlm_recipe.corpus.splitting import CorpusSplit, SplitSource
from mlm_recipe.corpus.tokenization.coverage import dropped_characters, stripped_share
from mlm_recipe.messages import count

SAMPLED_DOCUMENTS, SAMPLED_CHARACTERS, SHOWN_CHARACTERS = 200, 2000, 200
FEW_DOCUMENTS, MANY_LINES, COMMON_SHARE = 20, 100, 0.005


def inspect_text(corpus_split: CorpusSplit, tokenizer: Any) -> dict[str, Any]:
    first = corpus_split.sources[0]
    source, recipe = first.source, first.source.recipe
    documents = first.shards[0].documents()
    sample = [text[:SAMPLED_CHARACTERS] for text in documents[:SAMPLED_DOCUMENTS]]
    spread = [text[:SAMPLED_CHARACTERS] for text in documents[:: max(1, len(documents) // SAMPLED_DOCUMENTS)]]
    dropped_share, dropped = dropped_characters(sample, tokenizer)
    counted = [each for source in corpus_split.sources for each in source.findings.items()]
    counted += [
        ("Duplicate documents left out", corpus_split.duplicates * recipe.deduplicate),
        ("Training documents left out because they are also held out", corpus_split.leaked),
    ]
    notes = [f"{finding}: {times:,}." for finding, times in counted if times]
    if source.stretch:
        notes.append(
            f"Long documents are cut into stretches of {source.stretch:,} characters, to hold some out."
        )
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
        "doubts": list(_doubts(first, " ".join(sample))),
    }


def _doubts(read: SplitSource, sample: str) -> Iterator[str]:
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
