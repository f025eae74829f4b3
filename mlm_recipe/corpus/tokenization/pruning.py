"""Cuts a tokenizer's vocabulary down to what a text needs, and enough that other text still reads."""

import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tokenizers import Tokenizer

from mlm_recipe.messages import RecipeError, log

MOST_USED, COMMON = 32768, 8192  # tokens of the text, and of those that come first in the vocabulary
SAMPLE_CHARACTERS, TEXTS_AT_ONCE = 20_000_000, 2000
ALPHABET_SHARE = 1e-4  # a character that is rarer than this brings no common tokens with it


def pruned(tokenizer: Any, texts: Sequence[str], prompts: Sequence[str], size: int | None) -> Any:
    """A text is split as before if its tokens are all kept. Any other falls back on shorter pieces."""
    from transformers import PreTrainedTokenizerFast

    described = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    ids = tokenizer.get_vocab()
    first = [token for prompt in prompts for token in tokenizer.tokenize(prompt)]
    kept = _kept_tokens(described, sorted(ids, key=ids.get), first, texts, size)
    log.info(f"The vocabulary keeps {len(kept):,} of the teacher's {len(tokenizer):,} tokens.")
    backend = with_only(described, sorted(kept, key=ids.get))
    return PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.special_tokens_map)


def with_only(described: Any, tokens: list[str]) -> Any:
    """Returns the backend that a parsed `tokenizer.json` describes, with only these tokens, in this order."""
    model, kept, ids = described["model"], set(tokens), {token: index for index, token in enumerate(tokens)}
    if model["type"] == "Unigram":
        if model["unk_id"] is not None:
            model["unk_id"] = ids[model["vocab"][model["unk_id"]][0]]
        model["vocab"] = [entry for entry in model["vocab"] if entry[0] in kept]
    else:
        model["vocab"] = {token: ids[token] for token in model["vocab"] if token in kept}
    if model["type"] == "BPE":
        model["merges"] = [pair for pair in model["merges"] if {*pair, _joined(model, *pair)} <= kept]
    for added in described["added_tokens"]:
        added["id"] = ids[added["content"]]
    _renumber(described["post_processor"] or {}, ids)
    return Tokenizer.from_str(json.dumps(described))


def _kept_tokens(
    described: Any, tokens: list[str], first: list[str], texts: Sequence[str], size: int | None
) -> set[str]:
    """`tokens` are in the order of their ids, which puts the common ones first."""
    model, backend = described["model"], Tokenizer.from_str(json.dumps(described))
    prefix, parts = model.get("continuing_subword_prefix") or "", defaultdict[str, list[str]](list)
    for pair in model.get("merges", ()):
        parts[_joined(model, *pair)] += pair
    letters = (x for x in tokens if len(x.removeprefix(prefix)) <= 1 or re.fullmatch("<0x..>", x))
    kept = {*letters, *(added["content"] for added in described["added_tokens"])}
    if size is not None and size < len(kept):
        raise RecipeError(
            f"vocab_size {size:,} is below the teacher's {len(kept):,} single characters and special tokens, "
            "without which other text could not be read. Raise it, or leave it out."
        )

    def with_parts(token: str) -> Iterator[str]:
        """BPE reaches a token only through the merges that lead to it."""
        if token not in kept:
            yield from (each for part in parts.get(token, ()) for each in with_parts(part))
            yield token

    used, characters = Counter[str](), Counter[str]()
    for at in range(0, len(texts), TEXTS_AT_ONCE):
        encoded = backend.encode_batch_fast(texts[at : at + TEXTS_AT_ONCE], add_special_tokens=False)
        used.update(token for each in encoded for token in map(backend.id_to_token, each.ids))
    for token, times in used.items():
        characters.update(dict.fromkeys(token, times))
    least = ALPHABET_SHARE * characters.total()
    alphabet = {*prefix, *(character for character, times in characters.items() if times > least)}
    common = [token for token in tokens if set(token) <= alphabet]
    needed = first + [token for token, _ in used.most_common()]
    for token in itertools.chain(
        *((needed, common, tokens) if size else (needed[:MOST_USED], common[:COMMON]))
    ):
        if len(kept) + len(new := set(with_parts(token))) <= (size or len(tokens)):
            kept |= new
    return kept


def _joined(model: Any, left: str, right: str) -> str:
    return left + right.removeprefix(model.get("continuing_subword_prefix") or "")


def _renumber(processor: Any, ids: dict[str, int]) -> None:
    """The special tokens that it puts around a text."""
    for inner in processor.get("processors", ()):
        _renumber(inner, ids)
    for role in processor.keys() & {"cls", "sep"}:
        processor[role][1] = ids[processor[role][0]]
    for special in processor.get("special_tokens", {}).values():
        special["ids"] = [ids[token] for token in special["tokens"]]
