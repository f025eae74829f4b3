"""Tokenises batches on all cores, and gives them back in order."""

import multiprocessing
import os
import signal
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import TypeVar

from mlm_recipe.corpus.store import TokenStore
from mlm_recipe.corpus.tokenization.encoding import DocumentEncoder
from mlm_recipe.machine import follow_parent
from mlm_recipe.messages import RecipeError

Label = TypeVar("Label")
_encoder: DocumentEncoder  # in a worker


def encode_batches(
    encoder: DocumentEncoder, batches: Iterable[tuple[Label, list[str], str | None]], workers: int
) -> Iterator[tuple[Label, TokenStore]]:
    """A batch is a label of the caller's, texts and their language. Only a few are held at once."""
    if workers <= 1:
        yield from ((label, encoder.encode(texts, language)) for label, texts, language in batches)
        return
    # Forking a process that has threads or a GPU is not safe.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (encoder,))
    waiting: deque[tuple[Label, Future[TokenStore]]] = deque()
    try:
        for label, texts, language in batches:
            with _without_main():  # a worker starts when it is first needed
                waiting.append((label, pool.submit(_encode, texts, language)))
            if len(waiting) > 2 * workers:
                label, result = waiting.popleft()
                yield label, result.result()
        yield from ((label, result.result()) for label, result in waiting)
    except BrokenProcessPool:
        raise RecipeError(
            "A tokenising process was killed, most likely for lack of memory. Run the command again with a "
            "lower --preprocessing_num_workers; finished files are kept."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _without_main() -> Iterator[None]:
    """A new process would run the user's script again, and with it the call to `train`."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _start_worker(encoder: DocumentEncoder) -> None:
    global _encoder
    _encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    follow_parent(signal.SIGINT)


def _encode(texts: list[str], language: str | None) -> TokenStore:
    return _encoder.encode(texts, language)
