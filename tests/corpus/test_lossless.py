"""The default tokenizer gives back what it was given."""

import unicodedata
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import mlm_recipe
from mlm_recipe.corpus.tokenization.encoder import DocumentEncoder
from mlm_recipe.corpus.tokenization.new_words import pieces_of, with_words
from mlm_recipe.corpus.tokenization.trainer import train_tokenizer
from mlm_recipe.finetune.windows import WindowCutter

AWKWARD = st.sampled_from(
    [" ", "  ", "\t", "\n", "The", "the", "Ġ", "▁", "##", "<0x41>", "中", "😀", "e\u0301", "'s"]
)
TEXTS = st.lists(st.one_of(AWKWARD, st.text(max_size=4)), max_size=8).map("".join)


@pytest.fixture(scope="module")
def saved(speeches, tmp_path_factory):
    """As stock code loads them."""
    texts = {"lossless": [x.read_text("utf-8") for x in speeches[-12:]], "character": ["ACGTTGCA" * 50]}
    found = {}
    for kind, own in texts.items():
        train_tokenizer(own, kind, 3000, False).save_pretrained(folder := tmp_path_factory.mktemp(kind))
        found[kind] = AutoTokenizer.from_pretrained(folder)
    return found


def round_trip(tokenizer, text):
    return tokenizer.decode(tokenizer(text).input_ids, skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["lossless", "character"])
@settings(max_examples=400)
@given(TEXTS)
@example("def f(x):\n    return  x\t# Ünknown 🦜\r\n")
@example(" one leading space")
@example("語" * 300 + "a" * 300)
def test_any_text_comes_back(saved, kind, text):
    back = round_trip(saved[kind], text)
    assert unicodedata.normalize("NFC", back) == unicodedata.normalize("NFC", text)


@pytest.mark.parametrize(
    "lines", [["SINIR kapısı açık.", "Bu sinir ince.", "İzmir ILIK."], ["C1CCCCC1", "c1ccccc1", "CC(=O)Cl"]]
)
def test_texts_whose_case_is_their_meaning_come_back_under_default_keys(lines):
    Path("text.txt").write_text("\n".join(lines * 40), "utf-8")
    tokenizer = AutoTokenizer.from_pretrained(mlm_recipe.train_tokenizer(train_files="text.txt")["folder"])
    assert [round_trip(tokenizer, line) for line in lines] == lines


def test_a_word_is_the_same_wherever_it_stands(saved):
    tokenizer = saved["lossless"]
    first, second, mask, last = tokenizer.encode("people people [MASK] people", add_special_tokens=False)
    assert first == second == last and mask == tokenizer.mask_token_id
    assert tokenizer(["people"] * 2, is_split_into_words=True).input_ids[1:-1] == [first] * 2
    assert tokenizer.tokenize("People") == ["ĠPeople"] and pieces_of("people", tokenizer) == [first]
    offsets = tokenizer("people (people) people", return_offsets_mapping=True).offset_mapping
    assert (offsets[1], offsets[-2]) == ((0, 6), (16, 22))


@given(st.lists(st.sampled_from(["We", "the", "(", "people", "2", "😀", "é", "中"]), min_size=1, max_size=9))
def test_a_corpus_and_a_tagger_get_the_stock_tokens(saved, words):
    from transformers import BertConfig

    tokenizer, text = saved["lossless"], " ".join(words)
    stock = tokenizer(text).input_ids
    assert DocumentEncoder(tokenizer).encode([text]).ids.tolist() == stock[1:-1]
    assert [x.ids for x in WindowCutter(tokenizer, BertConfig(), 128, True)(words)] == [stock]


@pytest.mark.parametrize(
    ("language", "text", "lower"),
    [
        ("tr", "SINIR İz", "sınır iz"),
        ("az-AZ", "I", "ı"),
        ("el", "ΟΔΟΣ ΣΟΥ", "οδος σου"),
        (None, "SINIR", "sinir"),
    ],
)
def test_lower_case_follows_the_language(language, text, lower):
    Path("text.txt").write_text(f"{text} {lower} and so on, to make a text of words.\n" * 30, "utf-8")
    made = mlm_recipe.train_tokenizer(train_files="text.txt", lowercase=True, language=language)
    assert round_trip(AutoTokenizer.from_pretrained(made["folder"]), text) == lower


@pytest.mark.parametrize("kind", ["lossless", "bpe", "unigram", "wordpiece"])
def test_added_words_decode_with_their_spaces(saved, trained_tokenizers, kind):
    old, words = (saved | trained_tokenizers)[kind], ["zygote", "QZX-19", "Xqz Hill"]
    with_words(old, words).save_pretrained("extended")
    new = AutoTokenizer.from_pretrained("extended")
    text = "a zygote with QZX-19 on Xqz Hill today"
    assert round_trip(new, text) == text and len(new) == len(old) + 3
    assert [pieces_of(word, new)[0] >= len(old) and len(pieces_of(word, new)) for word in words] == [1] * 3
    assert new("We the people").input_ids == old("We the people").input_ids
    assert DocumentEncoder(new).encode([text]).ids.tolist() == new(text).input_ids[1:-1]
    assert old.get_vocab().items() <= new.get_vocab().items() and new.mask_token_id == old.mask_token_id
