"""`mlm-recipe prepare`."""

import json
from collections.abc import Iterator
from typing import Any

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.boundaries.words import corpus_units
from mlm_recipe.corpus.request import CorpusRequest
from mlm_recipe.messages import count
from mlm_recipe.training.distributed import ProcessGroup

BAR_WIDTH = 30


def prepare(recipe: Recipe, as_json: bool) -> Iterator[str]:
    with ProcessGroup(recipe) as group:
        corpus = group.each(lambda: CorpusRequest(recipe)).prepare(group)
    if not group.is_main:
        return
    corpus_units([text.train for text in corpus.trained], corpus.tokenizer, recipe)
    if as_json:
        lone = {} if corpus.texts[0].name else corpus.texts[0].stats
        named = {text.name: text.stats | {"weight": text.weight} for text in corpus.texts if text.name}
        totals = {key: corpus.stats[key] for key in ("documents", "tokens", "token_digest")}
        where = {"vocab_size": len(corpus.tokenizer), "folder": str(corpus.folder)}
        yield json.dumps(lone | totals | where | ({"corpora": named} if named else {}))
        return
    for text in corpus.texts:
        yield from (text.name, *_report(text.stats))
    sizes = f"{count(corpus.stats['documents'], 'document')} and {count(corpus.stats['tokens'], 'token')}"
    yield f"\nPrepared {sizes} in {corpus.folder}"


def _report(stats: dict[str, Any]) -> Iterator[str]:
    lines = {
        "Documents": f"{stats['documents']:,}, of which {stats['held_out_documents']:,} held out",
        "Tokens": f"{stats['tokens']:,}, of which {stats['held_out_tokens']:,} held out",
        "Unknown tokens": f"{stats['unknown_share']:.2%}"
        + (f", but {x:.0%} of the characters are dropped" if (x := stats["dropped_share"]) > 0.005 else ""),
        "Pieces per word": f"{stats['pieces_per_word']:.2f}",
        "Duplicates": f"{count(stats['duplicate_documents'], 'document')}"
        f"{' (left out)' if stats['is_deduplicated'] else ''}; "
        f"{stats['repeated_share']:.1%} of the tokens are in repeated sentences",
        "Held-out overlap": f"{count(stats['documents_also_held_out'], 'document')} (left out); "
        f"{stats['held_out_overlap']:.1%} of its tokens are in sentences that are trained on",
    }
    yield from (f"  {name:<18}{value}" for name, value in lines.items())
    yield "  Documents by length in tokens"
    most = max((bucket["documents"] for bucket in stats["length_histogram"]), default=1)
    for bucket in stats["length_histogram"]:
        bar = "#" * -(-BAR_WIDTH * bucket["documents"] // most)
        yield f"    up to {bucket['up_to_tokens']:<12,}{bucket['documents']:>12,} {bar}".rstrip()
