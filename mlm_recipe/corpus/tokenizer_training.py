"""Trains a WordPiece, byte-level BPE or Unigram tokenizer that keeps every accent and mark."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import BertTokenizer, PreTrainedTokenizerFast

from mlm_recipe.messages import RecipeError

Texts = Callable[[], Iterator[str]]

SPECIAL_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
SPECIALS = list(SPECIAL_TOKENS.values())


def train_tokenizer(texts: Texts, kind: str, vocab_size: int, lowercase: bool) -> Any:
    """`texts` gives a fresh iterator at each call. Small corpora yield fewer than `vocab_size` tokens."""
    tokenizer = {"wordpiece": _wordpiece, "bpe": _bpe, "unigram": _unigram}[kind](
        texts, vocab_size, lowercase
    )
    if len(tokenizer) > vocab_size:
        raise _too_small(vocab_size, len(tokenizer))
    return tokenizer


def _too_small(vocab_size: int, needed: int) -> RecipeError:
    return RecipeError(
        f"vocab_size {vocab_size:,} is too small: single characters and special tokens alone take "
        f"{needed:,}. Raise it."
    )


def _wordpiece(texts: Texts, vocab_size: int, lowercase: bool) -> Any:
    settings = {"do_lower_case": lowercase, "strip_accents": False}
    blank = BertTokenizer(**settings).backend_tokenizer

    def vocabulary(size: int, reserved: list[str]) -> dict[str, int]:
        backend = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        backend.normalizer, backend.pre_tokenizer = blank.normalizer, blank.pre_tokenizer
        trainer = trainers.WordPieceTrainer(vocab_size=size, special_tokens=reserved, show_progress=False)
        backend.train_from_iterator(texts(), trainer)
        return dict(backend.get_vocab())

    # The trainer numbers '##x' pieces in hash order and breaks ties by number, so its result varies
    # between runs. Reserving those pieces in sorted order fixes it.
    continuations = sorted(token for token in vocabulary(0, []) if token.startswith("##"))
    return BertTokenizer(vocab=vocabulary(vocab_size, SPECIALS + continuations), **settings)


def _bpe(texts: Texts, vocab_size: int, lowercase: bool) -> Any:
    backend = Tokenizer(models.BPE())
    backend.normalizer = _normalizer(lowercase)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts(), trainer)
    return _wrap(backend)


def _unigram(texts: Texts, vocab_size: int, lowercase: bool) -> Any:
    backend = Tokenizer(models.Unigram())
    backend.normalizer = _normalizer(lowercase)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    backend.decoder = decoders.Metaspace()
    characters = {c for text in texts() for c in set(text.lower() if lowercase else text) if not c.isspace()}
    if (needed := len(characters | {"▁"}) + len(SPECIALS)) > vocab_size:
        raise _too_small(vocab_size, needed)
    trainer = trainers.UnigramTrainer(
        vocab_size=vocab_size, special_tokens=SPECIALS, unk_token="[UNK]", show_progress=False
    )
    backend.train_from_iterator(texts(), trainer)
    # The trainer's sums and its scores for the rarest characters depend on hash order. Coarser scores
    # and a sorted vocabulary take that out.
    learned = json.loads(backend.to_str())["model"]["vocab"][len(SPECIALS) :]
    floor = min(score for _, score in learned)
    rare = floor + 1e-4 * len(characters)
    pieces = sorted((piece, round(floor if score <= rare else score, 3)) for piece, score in learned)
    backend.model = models.Unigram([(token, 0.0) for token in SPECIALS] + pieces, SPECIALS.index("[UNK]"))
    return _wrap(backend)


def _normalizer(lowercase: bool) -> Any:
    return normalizers.Sequence([normalizers.NFC(), *([normalizers.Lowercase()] if lowercase else [])])


def _wrap(backend: Any) -> Any:
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(token, backend.token_to_id(token)) for token in ("[CLS]", "[SEP]")],
    )
    roles: dict[str, Any] = {f"{role}_token": token for role, token in SPECIAL_TOKENS.items()}
    # A masked word takes its leading space with it, so the mask must take it when typed too.
    roles["mask_token"] = AddedToken("[MASK]", lstrip=True, special=True, normalized=False)
    backend.add_special_tokens([roles["mask_token"]])
    return PreTrainedTokenizerFast(tokenizer_object=backend, **roles)
