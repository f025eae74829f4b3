"""Fills a corpus's folder with its tokens, counts and facts."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlm_recipe.config.mixture import Entry
from mlm_recipe.corpus import facts as text_facts
from mlm_recipe.corpus.encoding import DocumentEncoder
from mlm_recipe.corpus.prepared import CORPUS_VERSION, COUNTS_FILE, FACTS_FILE, HASHES_FILE
from mlm_recipe.corpus.store import TokenStore
from mlm_recipe.corpus.survey import TextSurvey, held_out_hashes
from mlm_recipe.corpus.tokenizer import id_count
from mlm_recipe.corpus.writing import JOURNAL_FILE, SIDES, CorpusWriter, store_folder
from mlm_recipe.files import write_json
from mlm_recipe.messages import RecipeError


def fill_corpus(
    draft: Path, surveys: Sequence[TextSurvey], entries: Sequence[Entry], tokenizer: Any, workers: int
) -> None:
    id_type = "<u2" if id_count(tokenizer) <= 2**16 else "<u4"
    with CorpusWriter(draft, surveys, id_type) as writer:
        token_digest = writer.write(DocumentEncoder(tokenizer), workers)
    texts = [
        _measure(draft, number, survey, entry.recipe.deduplicate, id_type, tokenizer)
        for number, (survey, entry) in enumerate(zip(surveys, entries, strict=True))
    ]
    np.save(draft / HASHES_FILE, held_out_hashes(surveys))
    facts = {"format_version": CORPUS_VERSION, "id_type": id_type, "token_digest": token_digest}
    write_json(draft / FACTS_FILE, facts | {"texts": texts})
    (draft / JOURNAL_FILE).unlink(missing_ok=True)


def _measure(
    draft: Path, number: int, survey: TextSurvey, is_deduplicated: bool, id_type: str, tokenizer: Any
) -> dict[str, Any]:
    unknown = tokenizer.unk_token_id
    train, held_out = (TokenStore.open(store_folder(draft, number, side), id_type) for side in SIDES)
    counts = text_facts.count_tokens(train, id_count(tokenizer))
    if survey.train and counts.sum() == (0 if unknown is None else counts[unknown]):
        shutil.rmtree(draft, ignore_errors=True)
        raise RecipeError(
            f"No text was found in {survey.train.source.name} that the tokenizer knows. Use another "
            "tokenizer, or train one with --tokenizer_type bpe."
        )
    np.save(draft / str(number) / COUNTS_FILE, counts)
    facts = text_facts.measure(train, held_out, unknown)
    left_out = {
        "Duplicate documents left out": survey.duplicates * is_deduplicated,
        "Training documents left out because they are also held out": survey.leaked,
        "Documents skipped because they gave no token": survey.kept - facts["documents"],
    }
    notes = [note for source in survey.sources for note in source.notes]
    return facts | {
        "duplicate_documents": survey.duplicates,
        "is_deduplicated": is_deduplicated,
        "documents_also_held_out": survey.leaked,
        "is_sample": survey.train is not None and survey.train.source.is_sample,
        "notes": notes + [f"{reason}: {times:,}." for reason, times in left_out.items() if times],
    }
