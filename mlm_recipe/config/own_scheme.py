"""Loads a user's own masking scheme, named as `file.py:function` or `module:function`."""

import functools
import hashlib
import importlib
import inspect
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlm_recipe.config.recipe import SCHEMES
from mlm_recipe.files import user_path
from mlm_recipe.messages import RecipeError, suggestion, summary

TRUST_FLAG = "trust_recipe_code"
TRUST_HELP = "Let a recipe file run the Python code that it names. Read that code first."


def refuse_code_in_file(name: str, file: Path | None) -> None:
    if name not in SCHEMES:
        raise RecipeError(
            f"{file} names Python code to run: masking is '{name}'. If you have read that code and trust it, "
            f"add --{TRUST_FLAG}."
        )


def checked_scheme(name: str | Callable[..., Any]) -> str:
    """Runs no code. A function becomes its name, which is what a run can record."""
    if callable(name):
        function, own_name = name, getattr(name, "__name__", "")
        if getattr(inspect.getmodule(function), own_name, None) is not function:
            raise RecipeError("masking takes a function with a name. Define it with def, outside any other.")
        return f"{function.__module__}:{own_name}"
    if name.lower() in SCHEMES:
        return name.lower()
    if not all(name.rpartition(":")):
        raise RecipeError(
            f"masking cannot be '{name}'.{suggestion(name, SCHEMES)} Choose from: {', '.join(SCHEMES)}, "
            "or name your own function as file.py:function."
        )
    return name


def load_scheme(name: str) -> Callable[..., Any]:
    place, _, function = absolute_scheme(name).rpartition(":")
    try:
        if place.endswith(".py"):
            names = _run_file(place, Path(place).stat().st_mtime_ns)
        else:
            names = vars(importlib.import_module(place))
    except Exception as error:
        raise RecipeError(f"Cannot load {place} for masking: {summary(error)}. Correct it.") from None
    if not callable(names.get(function)):
        raise RecipeError(
            f"{place} has no function '{function}'.{suggestion(function, names)} Correct masking."
        )
    return names[function]


@functools.cache
def _run_file(path: str, _changed: int) -> dict[str, Any]:
    return runpy.run_path(path)


def absolute_scheme(name: str) -> str:
    place, _, function = name.rpartition(":")
    return f"{user_path(place).absolute()}:{function}" if place.endswith(".py") else name


def scheme_identity(name: str) -> str:
    """What must stay the same for a run to resume: a function's code, wherever its file has moved."""
    if name in SCHEMES:
        return name
    try:
        function = load_scheme(name)
        # A script or a notebook also holds the rest of the recipe, which may change.
        is_inline = name.startswith("__main__:")
        code = (
            inspect.getsource(function).encode()
            if is_inline
            else Path(inspect.getfile(function)).read_bytes()
        )
    except (OSError, TypeError):
        return name
    return f"{name.rpartition(':')[2]} (code {hashlib.sha256(code).hexdigest()[:12]})"
