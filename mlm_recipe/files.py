"""Writes that a crash cannot leave half done."""

import hashlib
import json
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from mlm_recipe.messages import KEPT, MachineError, RecipeError, summary

VISIBLE_SECONDS = 60  # a network file system can be this far behind


def user_path(*parts: str | Path) -> Path:
    """With any ~ at its start expanded."""
    path = Path(*parts)
    with suppress(RuntimeError, UnicodeError):
        if b"\0" not in os.fsencode(path):
            return path.expanduser()
    raise RecipeError(f"'{path}' is no path on this machine, or names a user who does not exist. Correct it.")


def unfinished(path: Path) -> Path:
    """Where `path` is written before it is renamed into place."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Yields a file to fill, which becomes `path` only if the block succeeds. One writer at a time."""
    draft = unfinished(path)
    try:
        with draft.open("wb") as file:
            yield file
        _sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    """Of a file that this package wrote."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (ValueError, RecursionError):
        raise damaged(path) from None


def damaged(path: Path) -> RecipeError:
    return RecipeError(f"{path} is damaged or cut short. Restore it from a copy, or use another folder.")


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """An empty folder beside `path`, which is gone afterwards. One writer at a time."""
    draft = unfinished(path.resolve())
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `path` only if the block succeeds."""
    with scratch_folder(path) as draft:
        yield draft
        publish(draft, path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a folder whose entries go to an unused `path`. If the block fails, nothing is left."""
    nearest = next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())
    with tempfile.TemporaryDirectory(dir=nearest, prefix=".", suffix=".partial") as scratch:
        (draft := Path(scratch, "new")).mkdir()
        yield draft
        check_unused(path)  # another process may have filled it since
        if path.exists():  # it may be a mount, or hold hidden files of the user's
            _move_entries(draft, path)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            publish(draft, path)


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a folder whose entries then move into `folder`, each one whole."""
    with writing(folder), scratch_folder(folder / "export") as draft:
        yield draft
        _move_entries(draft, folder)


def _move_entries(draft: Path, folder: Path) -> None:
    for entry in sorted(draft.iterdir()):
        if entry.is_dir():
            publish(entry, folder / entry.name)
        else:
            _sync(entry)
            entry.replace(folder / entry.name)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Each library has an error of its own for a full disk."""
    try:
        yield
    except RecipeError:
        raise
    except Exception as error:
        free = shutil.disk_usage(path.parent).free / 1e6
        raise MachineError(
            f"Cannot write {path}: {summary(error)}. The disk may be full ({free:,.0f} MB are free without "
            f"that). Free some space and run the same command; {KEPT}."
        ) from None


def publish(draft: Path, path: Path) -> None:
    """Renames a finished folder into place, once a power cut can no longer empty its files."""
    for entry in (*draft.rglob("*"), draft):
        _sync(entry)
    discard(path)
    draft.rename(path)
    _sync(path.parent)


def discard(folder: Path) -> None:
    """Renamed first, so that a crash leaves no half of it under its own name."""
    if folder.exists():
        aside = folder.with_name(f".{folder.name}.old.partial")
        shutil.rmtree(aside, ignore_errors=True)
        shutil.rmtree(folder.rename(aside))


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # some network file systems cannot sync a folder
                raise
        finally:
            os.close(descriptor)


def check_writable(folder: Path) -> None:
    """Before the long work. It leaves nothing behind."""
    nearest = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise RecipeError(
            f"Cannot write in {nearest}: {error.strerror}. Choose another --output_dir."
        ) from None


def check_unused(folder: Path) -> None:
    if folder.is_dir() and any(folder.glob("[!.]*")):
        raise RecipeError(f"{folder} is not empty. Choose another --output_dir, or delete the folder.")
    check_writable(folder)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def checksum(path: Path) -> dict[str, int]:
    crc = 0
    with path.open("rb") as stream:
        while block := stream.read(2**22):
            crc = zlib.crc32(block, crc)
        return {"size": stream.tell(), "crc32": crc}


def wait_until_visible(path: Path) -> None:
    deadline = time.monotonic() + VISIBLE_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            raise MachineError(
                f"This machine cannot see {path}. Put output_dir and cache_dir where all machines can."
            )
        time.sleep(1)
