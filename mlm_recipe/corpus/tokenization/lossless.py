"""The default tokenizer, which decodes to the text that it was given: its case, spacing and every character.

Pieces are learned with case ignored, and each then gets a token for the forms in which it is likely to come.
The longest match wins, so `Running` is cut as `running` is. What no piece covers is spelt in bytes.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from mlm_recipe.corpus.tokenization.vocabulary import LEADING_SPACES, WORD_START, byte_level, folded

LONGEST = 64  # a longer word, such as a genome, is cut: trainers are quadratic in it
# Marks and joiners stay in their word, as Hindi, Thai and Persian need.
LETTERS = r"\p{L}\p{M}\x{200c}\x{200d}"
RUN = f"{{1,{LONGEST}}}"
WORDS = rf" ?[{LETTERS}]{RUN}| ?\p{{N}}{RUN}| ?[^\s\p{{N}}{LETTERS}]{RUN}|\s{RUN}(?!\S)|\s{RUN}"
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
DAMPING = 0.75  # the power of a word's count. Below 1 it favours pieces that many words share
TWIN_SHARE = 0.3  # of a piece's count, with which its likely forms are credited even if they never occur
PIECES_SHARE = 0.7  # of the vocabulary, which is learned. Their other forms fill the rest
AT_ONCE = 20_000


def with_forms(pieces: int, cased_share: float) -> int:
    """The tokens that so many pieces take, in a text with that share of letters that have a case."""
    return round((len(BYTES) + pieces / (1 - (1 - PIECES_SHARE) * cased_share)) / 64) * 64


def lossless_backend(texts: Sequence[str], vocab_size: int, normalizer: Any, specials: list[str]) -> Any:
    words = _word_counts(texts, normalizer)
    room = vocab_size - len(specials) - len(BYTES)
    credit = _form_credit(words, _learned_pieces(words, room))
    ranked = (byte_level(form) for form in sorted(credit, key=lambda form: (-credit[form], form)))
    tokens = [*specials, *BYTES, *[token for token in ranked if len(token) > 1][: max(0, room)]]
    model = models.WordPiece(
        {token: index for index, token in enumerate(tokens)},
        unk_token="[UNK]",
        continuing_subword_prefix="",
        max_input_chars_per_word=4 * LONGEST + 1,  # in bytes, so that it never gives up
    )
    backend = Tokenizer(model)
    # A text's first word gets the space that it would have anywhere else, and decoding takes that off.
    not_a_word = normalizers.Replace(Regex(rf"\A (?!{LEADING_SPACES}{WORD_START})"), "")
    backend.normalizer = normalizers.Sequence([*normalizer, normalizers.Prepend(" "), not_a_word])
    backend.pre_tokenizer = byte_splitter(WORDS)
    backend.post_processor = processors.ByteLevel(trim_offsets=True)  # so that an entity starts at its letter
    first_space = decoders.Replace(Regex(rf"\A (?={LEADING_SPACES}{WORD_START})"), "")
    backend.decoder = decoders.Sequence([decoders.ByteLevel(), first_space])
    return backend


def phrase_pattern(phrases: Sequence[str]) -> str:
    """To go before `WORDS`, so that it leaves each of them whole."""
    spelt = ("".join(f"\\x{{{ord(x):x}}}" for x in each) for each in sorted(phrases, key=len, reverse=True))
    return rf" ?(?:{'|'.join(spelt)})(?![\p{{N}}{LETTERS}])|" if phrases else ""


def split_at(pattern: str) -> Any:
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def byte_splitter(pattern: str) -> Any:
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([split_at(pattern), as_bytes])


def _word_counts(texts: Sequence[str], normalizer: Any) -> Counter[str]:
    """Text repeats itself between spaces, so each distinct stretch is split once."""
    stretches: Counter[str] = Counter()
    for text in texts:
        stretches.update(re.findall(r"\s*\S+", f" {text}"))
    words, splitter = Counter[str](), split_at(WORDS)
    for stretch, times in stretches.items():
        text = normalizer.normalize_str(stretch)
        is_word = len(text) <= LONGEST and text[0] == " " and text[1:].isalpha()
        for word in [text] if is_word else (word for word, _ in splitter.pre_tokenize_str(text)):
            words[word] += times
    return words


def _learned_pieces(words: Counter[str], room: int) -> Any:
    """A tokenizer for folded words, by byte-pair encoding's choice of pieces."""
    totals: Counter[str] = Counter()
    for word, times in words.items():
        totals[folded(word)] += times
    has_case = sum(times for word, times in words.items() if word.isupper() or word.islower())
    size = round(max(0, room) * (1 - (1 - PIECES_SHARE) * has_case / max(1, words.total())))
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.CharDelimiterSplit("\0")
    repeated = (f"{word}\0" * round(times**DAMPING) for word, times in totals.items())
    learner.train_from_iterator(repeated, trainers.BpeTrainer(vocab_size=size, show_progress=False))
    pieces = learner.get_vocab()
    return Tokenizer(models.WordPiece({"": len(pieces)} | pieces, unk_token="", continuing_subword_prefix=""))


def _form_credit(words: Counter[str], cutter: Any) -> dict[str, float]:
    """For each form of each piece, how often it is expected."""
    forms, remaining = Counter[str](), iter(words)
    while some := list(itertools.islice(remaining, AT_ONCE)):
        for word, cut in zip(some, cutter.encode_batch([folded(word) for word in some]), strict=True):
            for start, end in cut.offsets:
                forms[word[start:end]] += words[word]
    credit: dict[str, float] = dict(forms)
    for form, times in forms.items():
        for twin in _twins(form):
            credit[twin] = credit.get(twin, 0) + TWIN_SHARE * times
        for character in form:  # a common letter has a token even if it never stands alone
            credit[character] = credit.get(character, 0) + TWIN_SHARE * times
    return credit


def _twins(form: str) -> Iterator[str]:
    """Any word may open a sentence or be typed in lower case, and a sign may be set apart or not."""
    bare = form.removeprefix(" ")
    if not bare[:1].isalnum():
        yield from {bare, f" {bare}"} - {form} if bare.strip() else ()
    elif form != bare:
        yield from {folded(form), f" {bare.capitalize()}"} - {form}
