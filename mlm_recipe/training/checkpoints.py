"""Checkpoint folders: sealed when whole, and verified before use."""

import re
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mlm_recipe.files import read_json, write_json
from mlm_recipe.messages import RecipeError, log

CHECKPOINT_VERSION = 1
SEAL_FILE = "checkpoint.json"


@dataclass(frozen=True)
class Progress:
    """What a run must remember beside the Trainer's own state."""

    seconds: float
    setup_seconds: float
    tokens: int
    is_last: bool
    length_changes: list[tuple[int, int]]
    streams: list[Any]


def seal(folder: Path, progress: Progress) -> None:
    write_json(
        folder / SEAL_FILE,
        {"format_version": CHECKPOINT_VERSION, "progress": asdict(progress), "files": _sizes(folder)},
    )


def checkpoints_in(run: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=_step)


def newest_whole(run: Path) -> tuple[Path, Progress] | None:
    found = checkpoints_in(run)
    for folder in reversed(found):
        if progress := _verified(folder):
            return folder, progress
        log.warning(f"{folder} is damaged or incomplete, so it is not used.")
    if found:
        raise RecipeError(
            f"No checkpoint in {run} is whole. Restore one, or choose another output_dir to start again."
        )
    return None


def remove_old(newest: Path, keep: int | None) -> None:
    # Any with a later step are damaged ones that a resume passed over, and must not count as kept.
    older = [folder for folder in checkpoints_in(newest.parent) if _step(folder) <= _step(newest)]
    for folder in older[:-keep] if keep else []:
        shutil.rmtree(folder)


def _step(folder: Path) -> int:
    return int(folder.name.removeprefix("checkpoint-"))


def _sizes(folder: Path) -> dict[str, int]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def _verified(folder: Path) -> Progress | None:
    try:
        record = read_json(folder / SEAL_FILE)
        version = int(record["format_version"])
        if version <= CHECKPOINT_VERSION:
            return (
                Progress(**record["progress"]) if record["files"].items() <= _sizes(folder).items() else None
            )
    except (OSError, ValueError, KeyError, TypeError):
        return None
    raise RecipeError(
        f"{folder} has format version {version}, from a newer mlm-recipe. Upgrade to resume it."
    )
