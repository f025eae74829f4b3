"""Documents, queries and what each query should find: from files, or made from the documents alone."""

import itertools
import random
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlm_recipe.config.command_options import EvaluateOptions
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.readers.decoding import tidy
from mlm_recipe.corpus.readers.labelled import read_records
from mlm_recipe.corpus.readers.locating import find_files
from mlm_recipe.corpus.readers.records import (
    SAMPLED_RECORDS,
    BadRecord,
    choose_column,
    named_column,
    plain_name,
    record_text,
)
from mlm_recipe.corpus.readers.sources import FileSource
from mlm_recipe.files import user_path
from mlm_recipe.messages import RecipeError, count, log

IDS, TEXTS = ("id", "_id", "doc_id", "docid"), ("text", "contents", "content", "body", "query", "question")
QRELS_COLUMNS = ("query-id", "corpus-id", "score")
# Simpler than the corpus's rules, which find no sentences in lower-cased text.
SENTENCE_BREAK = re.compile(r"(?<=[.!?।؟])\s+(?![\s\d,;:)])|(?<=[。！？])|\n\s*\n")
SHORTEST_QUERY, LONGEST_QUERY = 20, 400  # characters
MOST_QUERIES, MOST_QUERIES_A_DOCUMENT = 1000, 3


class Collection(NamedTuple):
    documents: list[str]
    queries: list[str]
    relevant: list[dict[int, float]]  # for each query, gains by document number; a missing one's is negative


def sentence_collection(asking: Sequence[str], others: Sequence[str] = ()) -> Collection:
    """Sentences are taken out of the `asking` documents, and look for what is left of them."""
    draw, found = random.Random(0), Collection([], [], [])
    split = [_parts(text) for text in dict.fromkeys(asking)]
    holders = Counter(x for parts in (*split, *map(_parts, others)) for x in {*map(str.casefold, parts)})
    for parts in draw.sample(split, len(split)):
        usable = [part for part in dict.fromkeys(parts) if SHORTEST_QUERY <= len(part) <= LONGEST_QUERY]
        usable = [part for part in usable if holders[part.casefold()] == 1]  # or it has no one answer
        wanted = min(MOST_QUERIES_A_DOCUMENT, (len(parts) + 1) // 3, MOST_QUERIES - len(found.queries))
        taken = draw.sample(usable, min(wanted, len(usable)))
        rest = " ".join(part for part in parts if part not in taken)
        for query in (
            part for part in taken if rest and part.casefold().strip(".!? ") not in rest.casefold()
        ):
            found.queries.append(query)
            found.relevant.append({len(found.documents): 1.0})
        found.documents.append(rest or " ".join(parts))
    found.documents.extend(others)
    return found


def _parts(text: str) -> list[str]:
    """Its sentences, or the halves of a lone one."""
    parts = [" ".join(part.split()) for part in SENTENCE_BREAK.split(text) if part.strip()]
    if len(parts) != 1 or (half := len(words := text.split()) // 2) == 0:
        return parts
    return [" ".join(words[:half]), " ".join(words[half:])]


def read_collection(options: EvaluateOptions, recipe: Recipe) -> Collection:
    if not (documents := options.documents):
        raise RecipeError("queries and qrels need the texts to search. Name them with --documents.")
    laid_out = [_laid_out(pattern) for pattern in documents]
    documents = [file for files, _ in laid_out for file in files]
    queries = options.queries or [own for _, own in laid_out if own]
    if not options.queries and len(queries) > 1:
        raise RecipeError(
            f"{' and '.join(queries)} each belong to a collection of their own. Score one at a time, or name "
            "the queries to use with --queries."
        )
    if queries:
        return _judged_collection(documents, queries, options.qrels, recipe)
    if options.qrels:
        raise RecipeError("qrels needs the texts of the queries. Name them with --queries.")
    if not (found := sentence_collection([*FileSource(documents, "documents", recipe)])).queries:
        raise RecipeError("No document has a sentence of its own to look for it with. Give --queries.")
    if len(found.documents) == 1:
        raise RecipeError("There is only one document. Give more, or a finer --document_separator.")
    log.info(
        f"With no queries, {count(len(found.queries), 'sentence')} look for the rest of their documents."
    )
    return found


def _laid_out(pattern: str) -> tuple[list[str], str | None]:
    """Returns the documents and any queries of a folder in BEIR's layout, and any other pattern as it is."""
    folder = user_path(pattern)
    if not any([*folder.glob("corpus.jsonl*"), *folder.glob("documents.jsonl*")]):
        return [pattern], None
    queries = sorted(folder.glob("queries.jsonl*"))
    files = find_files([pattern], "documents")
    documents = [
        path for path in files if path not in queries and "qrels" not in str(path.relative_to(folder))
    ]
    return list(map(str, documents)), str(queries[0]) if queries else None


class _Record(NamedTuple):
    path: Path
    line: int
    fields: Mapping[str, Any]

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def get(self, *names: str) -> Any:
        return self.fields.get(named_column(self.fields, names) or "")

    def need(self, *names: str) -> Any:
        if named_column(self.fields, names) is None:
            raise RecipeError(f"{self.where}, has no '{names[0]}', only: {', '.join(self.fields)}. Add it.")
        return self.get(*names)


def _records(patterns: list[str], key: str, recipe: Recipe, columns: Sequence[str]) -> list[_Record]:
    found = [
        _Record(path, line, fields)
        for path in find_files(patterns, key, text_column=recipe.text_column)
        for line, fields in read_records(path, recipe.encoding, columns, skips_bad=recipe.skip_bad_records)
        if any(value not in (None, "") for value in fields.values())
    ]
    if not found:
        raise RecipeError(f"{', '.join(patterns)} has no records. Check --{key}.")
    return found


def _texts(records: list[_Record], asked: str | None) -> Iterator[str]:
    """Yields each record's text as a corpus would have it, after any title, as in BEIR."""
    for path, group in itertools.groupby(records, lambda record: record.path):
        own = list(group)
        sample = [record.fields for record in own[:SAMPLED_RECORDS]]
        usual = named_column((name for fields in sample for name in fields), TEXTS)
        column = choose_column(sample, asked, str(path)) if asked or not usual else usual
        for record in own:
            try:
                text = record_text(record.fields, column)
            except BadRecord as problem:
                raise RecipeError(f"{record.where}, {problem}. Mend it.") from None
            title = record.get("title") if plain_name(column) != "title" else None
            yield tidy(f"{title} {text}" if isinstance(title, str) else text)


def _id(value: Any) -> str:
    """So that 7, 7.0 and "7" are one."""
    return re.sub(r"^(\d+)\.0+$", r"\1", str(value).strip())


def _judged_collection(
    documents: list[str], queries: list[str], qrels: str | None, recipe: Recipe
) -> Collection:
    found, numbers, texts = Collection([], [], []), dict[str, int](), (recipe.text_column or "text", *TEXTS)
    records = _records(documents, "documents", recipe, texts)
    for record, text in zip(records, _texts(records, recipe.text_column), strict=True):
        if numbers.setdefault(name := _id(record.need(*IDS)), len(found.documents)) < len(found.documents):
            raise RecipeError(f"{record.where}, repeats the id '{name}'. Give each document its own.")
        found.documents.append(text)
    asked = _records(queries, "queries", recipe, texts)
    is_listed = not qrels and any(named_column(record.fields, ["relevant"]) for record in asked)
    judged = {} if is_listed else _qrels(qrels, find_files(queries, "queries")[0].parent, recipe)
    query_column = named_column(asked[0].fields, [recipe.text_column] if recipe.text_column else [])
    for record, text in zip(asked, _texts(asked, query_column), strict=True):
        gains = _listed(record, numbers) if is_listed else judged.get(_id(record.need(*IDS, "query_id")), {})
        if gains:
            found.queries.append(text)
            found.relevant.append({numbers.get(name, -1 - n): gains[name] for n, name in enumerate(gains)})
    is_missing = [number < 0 for gains in found.relevant for number in gains]
    if all(is_missing):
        raise RecipeError("No query names the id of a document as relevant. Check that the ids are the same.")
    for key, own in (("documents", found.documents), ("queries", found.queries)):
        if blank := own.count(""):
            log.warning(f"{blank:,} of the {len(own):,} {key} have no text.")
    if any(is_missing):
        log.warning(f"The documents lack {count(sum(is_missing), 'relevant id')}, which no search can find.")
    if left_out := len(asked) - len(found.queries):
        log.info(f"{left_out:,} of the {len(asked):,} queries have no relevant document, and are left out.")
    return found


def _listed(record: _Record, numbers: Mapping[str, int]) -> dict[str, float]:
    """A table's cell holds one id, or several in any of the usual spellings of a list."""
    value = record.get("relevant")
    if isinstance(value, str) and _id(value) not in numbers:
        value = re.findall(r"[^\s,;|\[\]'\"]+", value)
    if isinstance(value, Mapping):
        raise RecipeError(f"{record.where}, needs a list of ids in 'relevant'. Give grades with --qrels.")
    return {_id(name): 1.0 for name in (value if isinstance(value, list) else [value]) if name is not None}


def _qrels(given: str | None, folder: Path, recipe: Recipe) -> dict[str, dict[str, float]]:
    path = given or str(folder / "qrels/test.tsv")
    if not given and not Path(path).is_file():
        raise RecipeError(
            f"The queries have no 'relevant' ids, and there is no {path}. Add those, or name a table of "
            f"{', '.join(QRELS_COLUMNS)} with --qrels."
        )
    judged: dict[str, dict[str, float]] = {}
    for record in _records([path], "qrels", recipe, QRELS_COLUMNS):
        query, document, score = map(record.need, QRELS_COLUMNS)
        if not re.fullmatch(r"-?\d+(\.\d*)?([eE][+-]?\d\d?)?", str(score).strip()):
            raise RecipeError(f"{record.where}, has the score '{score}', which is not a number. Mend it.")
        if float(score) > 0:
            judged.setdefault(_id(query), {})[_id(document)] = float(score)
    return judged
