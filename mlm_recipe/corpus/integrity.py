"""Tells whether a prepared corpus's files still hold what was written."""

from contextlib import suppress
from pathlib import Path

from mlm_recipe import migrate
from mlm_recipe.corpus.prepared import COUNTS_FILE, HASHES_FILE, HELD_OUT_FILE, STATISTICS_FILE, Corpus
from mlm_recipe.corpus.readers.digests import FileDigests
from mlm_recipe.corpus.store import array_types

CHECKSUM_FILE = "content.sha256"


def _checksum(folder: Path, digests: FileDigests) -> str:
    """The files are read again only once one of them has been touched."""
    names = [STATISTICS_FILE, HASHES_FILE, f"*/{COUNTS_FILE}", f"*/{HELD_OUT_FILE}", "tokenizer/*"]
    names += [f"*/*/{name}.bin" for name in array_types("")]
    return digests.of([path for name in names for path in sorted(folder.glob(name))], is_quick=False)


def save_checksum(folder: Path, digests: FileDigests) -> None:
    (folder / CHECKSUM_FILE).write_text(_checksum(folder, digests), encoding="ascii")


def is_intact(corpus: Corpus, digests: FileDigests) -> bool:
    if (path := corpus.folder / CHECKSUM_FILE).exists():
        return path.read_bytes() == _checksum(corpus.folder, digests).encode()
    if not migrate.is_first_corpus_whole(corpus.folder, corpus.stats["id_type"]):
        return False
    with suppress(OSError):  # it may be shared read-only
        save_checksum(corpus.folder, digests)
    return True
