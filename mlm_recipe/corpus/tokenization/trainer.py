"""Trains a WordPiece, byte-level BPE, Unigram or character tokenizer that keeps every accent and mark."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.shards import sample_cost
from mlm_recipe.corpus.tokenization.tokenizer import set_template
from mlm_recipe.machine import interruptible
from mlm_recipe.messages import RecipeError, log

SPECIAL_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
SPECIALS = list(SPECIAL_TOKENS.values())
# Every kind cuts a longer word, such as a genome: trainers are quadratic in it, and WordPiece gives up.
RUN = "{1,64}"
# As GPT-2 splits, except that marks and joiners stay in their word, as Hindi, Thai and Persian need.
LETTERS = r"\p{L}\p{M}\x{200c}\x{200d}"
WORDS = rf"'(?:[stmd]|re|ve|ll)| ?[{LETTERS}]{RUN}| ?\p{{N}}{RUN}| ?[^\s\p{{N}}{LETTERS}]{RUN}"
WORDS += rf"|\s{RUN}(?!\S)|\s{RUN}"
MOST_TOKENS, FEWEST_MERGED, BYTES_PER_TOKEN = 24576, 256, 200
CHARACTERS_FOR_MOST, GROWTH = 45e6, 0.8
MOST_RESIDUES, CHARACTERS_PER_TOKEN = 32, 4.5


def chosen_settings(recipe: Recipe, texts: Sequence[str]) -> tuple[str, int, bool]:
    """The arguments of `train_tokenizer`."""
    usual = "character" if recipe.vocab_size is None and _has_no_words(texts) else "wordpiece"
    kind = recipe.tokenizer_type or usual
    lowercase = kind != "character" if recipe.lowercase is None else recipe.lowercase
    return kind, recipe.vocab_size or _fitting_size(texts, kind), lowercase


def _fitting_size(texts: Sequence[str], kind: str) -> int:
    """In a small text most of a large vocabulary is seen once or twice, and can only be learned by heart."""
    learnable = _learnable(sum(len(text.encode()) for text in texts), sum(map(sample_cost, texts)))
    if learnable >= MOST_TOKENS:
        return MOST_TOKENS
    alphabet = 256 if kind == "bpe" else len(set().union(*texts)) * (2 if kind == "wordpiece" else 1)
    return min(MOST_TOKENS, alphabet + max(FEWEST_MERGED, learnable))


def likely_vocab_size(corpus_tokens: int) -> int:
    """For English text that is not at hand."""
    characters = round(CHARACTERS_PER_TOKEN * corpus_tokens)
    return min(MOST_TOKENS, FEWEST_MERGED + _learnable(characters, characters))


def _learnable(size: int, characters: float) -> int:
    """`size` is in bytes. Few, since endings that are pieces of their own carry over to new words."""
    return min(size // BYTES_PER_TOKEN, round(MOST_TOKENS * (characters / CHARACTERS_FOR_MOST) ** GROWTH))


def _has_no_words(texts: Sequence[str]) -> bool:
    """As in DNA and proteins, where a longer token is an accident of where the text was cut."""
    sample = "".join(text[:10_000] for text in texts[:100])
    return len(set(sample)) <= MOST_RESIDUES and sample.count(" ") < len(sample) / 100


def train_tokenizer(texts: Sequence[str], kind: str, vocab_size: int, lowercase: bool) -> Any:
    """Small corpora yield fewer than `vocab_size` tokens."""
    log.info(f"Training a {'lower-case ' * lowercase}{kind} tokenizer of up to {vocab_size:,} tokens.")
    normalizer = normalizers.Sequence([normalizers.NFC(), *([normalizers.Lowercase()] if lowercase else [])])
    train = {"wordpiece": _wordpiece, "bpe": _bpe, "unigram": _unigram, "character": _character}[kind]
    backend = interruptible(lambda: train(texts, vocab_size, normalizer))
    if backend.get_vocab_size() > vocab_size:
        raise _too_small(vocab_size, backend.get_vocab_size())
    return _wrap(backend)


def _too_small(vocab_size: int, needed: int) -> RecipeError:
    return RecipeError(
        f"vocab_size {vocab_size:,} is too small: single characters and special tokens alone take "
        f"{needed:,}. Raise it."
    )


def _backend(model: Any, normalizer: Any, splits: list[Any], decoder: Any) -> Any:
    backend = Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizers.Sequence(splits)
    backend.decoder = decoder
    return backend


def _fit(backend: Any, texts: Sequence[str], size: int, reserved: list[str], **settings: Any) -> Any:
    kind = type(backend.model.get_trainer())
    trainer = kind(vocab_size=size, special_tokens=reserved, show_progress=False, **settings)
    backend.train_from_iterator(texts, trainer)
    return backend


def _split_at(pattern: str) -> Any:
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def _wordpiece(texts: Sequence[str], vocab_size: int, normalizer: Any) -> Any:
    # BERT's, without the steps that drop accents and joiners.
    spacing = normalizers.BertNormalizer(clean_text=False, strip_accents=False, lowercase=False)
    spaced = normalizers.Sequence([*(normalizer[n] for n in range(len(normalizer))), spacing])
    splits = [pre_tokenizers.BertPreTokenizer(), _split_at(f".{RUN}")]

    def blank(vocabulary: dict[str, int]) -> Any:
        return _backend(models.WordPiece(vocabulary, unk_token="[UNK]"), spaced, splits, decoders.WordPiece())

    # The trainer numbers '##x' pieces in hash order and breaks ties by number, so its result varies
    # between runs. Reserving those pieces in sorted order fixes it.
    continuations = sorted(x for x in _fit(blank({}), texts, 0, []).get_vocab() if x.startswith("##"))
    return blank(_fit(blank({}), texts, vocab_size, SPECIALS + continuations).get_vocab())


def _bpe(texts: Sequence[str], vocab_size: int, normalizer: Any) -> Any:
    splits = [_split_at(WORDS), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    backend = _backend(models.BPE(), normalizer, splits, decoders.ByteLevel())
    return _fit(backend, texts, vocab_size, SPECIALS, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())


def _unigram(texts: Sequence[str], vocab_size: int, normalizer: Any) -> Any:
    splits = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(), _split_at(f".{RUN}")]
    backend = _backend(models.Unigram(), normalizer, splits, decoders.Metaspace())
    characters = {c for c in _characters(texts, normalizer) if not c.isspace()}
    if (needed := len(characters | {"▁"}) + len(SPECIALS)) > vocab_size:
        raise _too_small(vocab_size, needed)
    _fit(backend, texts, vocab_size, SPECIALS, unk_token="[UNK]")
    # The trainer's sums and its scores for the rarest characters depend on hash order. Coarser scores
    # and a sorted vocabulary take that out.
    learned = json.loads(backend.to_str())["model"]["vocab"][len(SPECIALS) :]
    floor = min(score for _, score in learned)
    rare = floor + 1e-4 * len(characters)
    pieces = sorted((piece, round(floor if score <= rare else score, 3)) for piece, score in learned)
    backend.model = models.Unigram([(token, 0.0) for token in SPECIALS] + pieces, SPECIALS.index("[UNK]"))
    return backend


def _character(texts: Sequence[str], vocab_size: int, normalizer: Any) -> Any:
    seen = _characters(texts, normalizer)
    common = sorted(seen, key=lambda character: (-seen[character], character))
    if (rare := len(common) + len(SPECIALS) - vocab_size) > 0:
        log.warning(f"vocab_size {vocab_size:,} leaves the {rare:,} rarest characters unknown.")
    vocabulary = {token: index for index, token in enumerate((SPECIALS + common)[:vocab_size])}
    model = models.BPE(vocabulary, [], unk_token="[UNK]")  # with no merges
    return _backend(model, normalizer, [_split_at(WORDS)], decoders.Fuse())


def _characters(texts: Sequence[str], normalizer: Any) -> Counter[str]:
    raw: Counter[str] = Counter()
    seen: Counter[str] = Counter()
    for text in texts:
        raw.update(text)
    for character, times in raw.items():
        seen.update(dict.fromkeys(normalizer.normalize_str(character), times))
    return seen


def _wrap(backend: Any) -> Any:
    roles: dict[str, Any] = {f"{role}_token": token for role, token in SPECIAL_TOKENS.items()}
    # A masked word takes its leading space with it, so the mask must take it when typed too.
    takes_space = not isinstance(backend.decoder, decoders.Fuse)
    roles["mask_token"] = AddedToken("[MASK]", lstrip=takes_space, special=True, normalized=False)
    backend.add_special_tokens(list(roles.values()))
    set_template(backend, "[CLS]", "[SEP]")
    from transformers import PreTrainedTokenizerFast  # slow to import, as in load_tokenizer

    return PreTrainedTokenizerFast(tokenizer_object=backend, **roles)
