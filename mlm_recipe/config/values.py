"""Turns what a user typed into a value of an option's type.

YAML's own guesses are wrong for recipes (`1e-4` stays a string, `no` becomes false, `007` is
octal), so scalars are read as text and the option's type decides.
"""

import math
import re
import types
import typing
from typing import Any, Literal

import yaml

from mlm_recipe.messages import RecipeError, suggestion

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")


class TextLoader(yaml.BaseLoader):
    """Reads every scalar but a bare null as text, and refuses a key that is given twice."""

    def construct_scalar(self, node: Any) -> Any:
        is_null = node.style is None and node.value in ("", "~", "null", "Null", "NULL", "None")
        return None if is_null else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RecipeError(f"{where}{line}: {error.problem}. Correct the YAML there.") from None
    except yaml.YAMLError:
        raise RecipeError(f"{where} is not UTF-8 text. Save it as UTF-8.") from None


def without_none(annotation: Any) -> Any:
    """`X` for `X | None`, and any other annotation as it is."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return typing.get_args(annotation)[0]
    return annotation


def coerce(key: str, value: Any, annotation: Any) -> Any:
    kind = without_none(annotation)
    origin = typing.get_origin(kind)
    optional = kind is not annotation
    if optional and (value is None or (value in ("auto", "null") and kind is not str and origin is not list)):
        return None
    if value is None:
        raise RecipeError(f"{key} has no value. Give it one, or leave the key out.")
    if origin is list:
        return [_text(key, item) for item in (value if isinstance(value, list | tuple) else [value])]
    if origin is dict:
        return _mapping(key, value)
    if origin is Literal:
        return _choice(key, _text(key, value), typing.get_args(kind))
    if kind is bool:
        if str(value).lower() not in BOOLEANS:
            raise RecipeError(f"{key} must be true or false, not '{value}'.")
        return BOOLEANS[str(value).lower()]
    return _text(key, value) if kind is str else _number(key, value, kind)


def _text(key: str, value: Any) -> str:
    if value is None or isinstance(value, list | tuple | dict):
        raise RecipeError(f"{key} takes plain text, not {value!r}. Put the value in quotes.")
    return str(value)


def _choice(key: str, value: str, choices: tuple[str, ...]) -> str:
    if value.lower() not in choices:
        raise RecipeError(
            f"{key} cannot be '{value}'.{suggestion(value, choices)} Choose from: {', '.join(choices)}."
        )
    return value.lower()


def _number(key: str, value: Any, kind: type) -> int | float:
    text = str(value).strip()
    if kind is int and re.fullmatch(r"[-+]?\d+(_\d+)*", text):
        return int(text)
    number = float(text.replace("_", "")) if NUMBER.fullmatch(text) else math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        example = "a whole number such as 1000" if kind is int else "a number such as 0.15 or 1e-4"
        raise RecipeError(f"{key} must be {example}, not '{value}'.")
    return kind(number)


def _mapping(key: str, value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        value = parse_yaml(value, key)
    if not isinstance(value, dict):
        raise RecipeError(f"{key} must be a mapping, such as '{{name: 1, other_name: 2}}'.")
    return _guess_types(value)


def _guess_types(value: Any) -> Any:
    """Inside a free mapping no annotation helps, so the spelling decides."""
    if isinstance(value, dict):
        return {str(key): _guess_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_guess_types(item) for item in value]
    if isinstance(value, str) and value.lower() in ("true", "false", "yes", "no"):
        return BOOLEANS[value.lower()]
    if isinstance(value, str) and NUMBER.fullmatch(value):
        digits = value.replace("_", "")
        return int(digits) if digits.lstrip("+-").isdigit() else float(digits)
    return value
