"""Turns the files, folders and globs of a recipe into a sorted list of readable files."""

import glob
import importlib.util
from pathlib import Path

from mlm_recipe.messages import RecipeError, count, log

PACKAGE_PREFIX = "package:"
TEXT_SUFFIXES = {"", ".txt", ".text", ".md", ".rst", ".raw", ".tokens"}
RECORD_SUFFIXES = {".jsonl", ".ndjson", ".json"}
# Read as plain text, these would train on markup or noise without any sign of it.
OTHER_FORMATS = {".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".docx", ".doc", ".pdf", ".rtf"}
OTHER_FORMATS |= {".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".fa", ".fna", ".fasta"}
LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}


def format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(patterns: list[str], key: str) -> list[Path]:
    found: dict[Path, Path] = {}
    for pattern in patterns:
        path = _in_package(pattern) if pattern.startswith(PACKAGE_PREFIX) else Path(pattern).expanduser()
        matches = [path] if path.exists() else _glob(path)
        if not matches or not pattern:
            raise RecipeError(f"Nothing matches '{pattern}' in {key} (from {Path.cwd()}). Check the path.")
        for match in matches:
            for file in _in_folder(match) if match.is_dir() else [_named_file(match)]:
                found.setdefault(file.resolve(), file)
    if not found:
        raise RecipeError(f"No text was found in {', '.join(patterns)}. Point {key} at .txt or .jsonl files.")
    return list(found.values())


def absolute_patterns(patterns: list[str] | None) -> list[str] | None:
    """The same patterns, usable from any working directory."""
    if patterns is None:
        return None
    return [p if p.startswith(PACKAGE_PREFIX) else str(Path(p).expanduser().absolute()) for p in patterns]


def _glob(pattern: Path) -> list[Path]:
    return sorted(Path(match) for match in glob.glob(str(pattern), recursive=True))  # noqa: PTH207


def _in_package(pattern: str) -> Path:
    name, _, inside = pattern.removeprefix(PACKAGE_PREFIX).partition("/")
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    if spec is None or not spec.submodule_search_locations:
        raise RecipeError(f"'{pattern}' needs the Python package '{name}'. Install it with pip.")
    return Path(spec.submodule_search_locations[0], inside)


def _named_file(path: Path) -> Path:
    if not path.is_file():
        raise RecipeError(f"{path} is not a regular file, and text is read more than once. Save it first.")
    if format_suffix(path) in OTHER_FORMATS:
        raise RecipeError(
            f"{path} is a {format_suffix(path)} file, which this version cannot read. "
            "Convert it to plain text or JSON Lines."
        )
    return path


def _in_folder(folder: Path) -> list[Path]:
    readable: list[Path] = []
    skipped: list[Path] = []
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        if not path.is_file() or any(part.startswith(".") or part.lower() in LITTER for part in parts):
            continue
        (readable if format_suffix(path) in TEXT_SUFFIXES | RECORD_SUFFIXES else skipped).append(path)
    if skipped:
        log.warning(
            f"Skipped {count(len(skipped), 'file')} in {folder} not named like text or JSON Lines, such as "
            f"{skipped[0].name}. To read such files as text, name them with a glob."
        )
    return readable
