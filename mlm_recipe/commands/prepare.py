"""`mlm-recipe prepare`."""

import json

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.preparing import CorpusRequest
from mlm_recipe.corpus.units import MaskingUnits
from mlm_recipe.messages import count


def prepare(recipe: Recipe, as_json: bool) -> None:
    corpus = CorpusRequest(recipe).prepare()
    MaskingUnits(corpus.train, corpus.tokenizer, recipe)
    facts = {key: corpus.facts[key] for key in ("documents", "tokens", "token_digest")}
    facts |= {
        "held_out_documents": corpus.held_out.documents,
        "held_out_tokens": len(corpus.held_out.ids),
        "vocab_size": len(corpus.tokenizer),
        "folder": str(corpus.folder),
    }
    sizes = f"{count(facts['documents'], 'document')} and {count(facts['tokens'], 'token')}"
    print(json.dumps(facts) if as_json else f"Prepared {sizes} in {corpus.folder}")
