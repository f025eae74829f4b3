"""What a task yields with no encoder: a linear model on TF-IDF, or on a window of words for tagging."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.svm import LinearSVC

from mlm_recipe.finetune.loading import Example, Task

LONGEST_MEAN_WORD = 12  # characters; text with longer "words" does not put spaces between them


def linear_guesses(task: Task) -> list[Any]:
    """One for each held-out label, in order."""
    train, held_out = _word_features(task) if task.kind == "tagging" else _text_features(task)
    labels = [label for example in task.train for label in example.labels]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of classes that are rare, or in every example
        if task.kind == "regression":
            return list(Ridge().fit(train, labels).predict(held_out).tolist())
        if task.kind != "multi_label":
            return list(LinearSVC(random_state=0).fit(train, labels).predict(held_out).tolist())
        flags = MultiLabelBinarizer()
        model = OneVsRestClassifier(LinearSVC(random_state=0)).fit(train, flags.fit_transform(labels))
        return list(flags.inverse_transform(model.predict(held_out)))


def _text_features(task: Task) -> list[Any]:
    texts = [text for example in task.train for text in example.texts]
    is_spaced = sum(map(len, texts)) < LONGEST_MEAN_WORD * sum(len(text.split()) for text in texts)
    grams = (
        {"token_pattern": r"\w+|[^\w\s]", "ngram_range": (1, 2)}
        if is_spaced
        else {"analyzer": "char", "ngram_range": (1, 5)}
    )
    weights = TfidfVectorizer(sublinear_tf=True, **grams).fit(texts)

    def features(examples: Sequence[Example]) -> Any:
        first, *others = map(weights.transform, zip(*(example.texts for example in examples), strict=True))
        if not others:
            return first
        shared = first.multiply(others[0])
        cosine = sparse.csr_matrix(np.asarray(shared.sum(axis=1)).reshape(-1, 1))
        return sparse.hstack([abs(first - others[0]), shared, cosine], format="csr")

    return [features(task.train), features(task.held_out)]


def _windows(examples: Sequence[Example]) -> Iterator[list[str]]:
    for example in examples:
        padded = ["", "", *map(str.lower, example.texts), "", ""]
        for at, word in enumerate(example.texts):
            kinds = ("X" if c.isupper() else "0" if c.isdigit() else "x" if c.isalpha() else c for c in word)
            yield [
                *(f"word {step} {padded[at + 2 + step]}" for step in range(-2, 3)),
                *(f"start {word[:size].lower()}" for size in (1, 2, 3)),
                *(f"end {word[-size:].lower()}" for size in (1, 2, 3)),
                "shape " + "".join(kind for kind, _ in itertools.groupby(kinds)),
            ]


def _word_features(task: Task) -> list[Any]:
    present = TfidfVectorizer(analyzer=list, binary=True, use_idf=False)
    return [present.fit_transform(_windows(task.train)), present.transform(_windows(task.held_out))]
