"""What a user would try first: TF-IDF, or a window of words, with a linear model."""

from typing import Any

from scipy import sparse
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.svm import LinearSVC

from benchmarks.scorers.examples import Example


def linear_guesses(train: list[Example], test: list[Example]) -> list[Any]:
    return _tags(train, test) if "words" in train[0] else _labels(train, test)


def _window(words: list[str], at: int) -> dict[str, Any]:
    near = {f"word{step}": words[at + step].lower() for step in (-1, 0, 1) if 0 <= at + step < len(words)}
    endings = {f"end{size}": words[at][-size:].lower() for size in (1, 2, 3)}
    return near | endings | {"capital": words[at][0].isupper()}


def _tags(train: list[Example], test: list[Example]) -> list[list[str]]:
    windows = [
        [_window(x["words"], at) for x in side for at in range(len(x["words"]))] for side in (train, test)
    ]
    features = DictVectorizer().fit(windows[0])
    known, new = (sparse.csr_matrix(features.transform(side).todok()) for side in windows)
    tags = iter(LinearSVC().fit(known, [tag for example in train for tag in example["label"]]).predict(new))
    return [[str(next(tags)) for _ in example["words"]] for example in test]


def _labels(train: list[Example], test: list[Example]) -> list[Any]:
    keys = [key for key in ("text", "text_pair") if key in train[0]]
    is_similarity = isinstance(train[0]["label"], float)
    grams: dict[str, Any] = {"analyzer": "char", "ngram_range": (3, 5)}
    if any(" " in example["text"] for example in train):
        grams = {"ngram_range": (1, 1 if is_similarity else 2)}
    texts = (example[key] for example in train + test * is_similarity for key in keys)
    weights = TfidfVectorizer(sublinear_tf=True, **grams).fit(texts)
    known, new = ([weights.transform(x[key] for x in side) for key in keys] for side in (train, test))
    if is_similarity:
        return list(new[0].multiply(new[1]).sum(1).A1)
    if len(keys) == 2:
        known, new = ([abs(first - second), first.multiply(second)] for first, second in (known, new))
    model = LinearSVC().fit(sparse.hstack(known), [example["label"] for example in train])
    return list(model.predict(sparse.hstack(new)))
