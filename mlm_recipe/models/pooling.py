"""The files by which `sentence-transformers` turns an encoder's output into one vector for a text."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from mlm_recipe.files import user_path
from mlm_recipe.messages import RecipeError, summary

MODULES_FILE, ROUTER_FILE = "modules.json", "router_config.json"
SETTINGS_FILES = ("sentence_bert_config.json", "config_sentence_transformers.json")
MODULE_FILES = ("config.json", ROUTER_FILE, "model.safetensors", "pytorch_model.bin")
PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
LANGUAGE_CLASS = re.compile(rb'(ForMaskedLM|ForPreTraining|ForCausalLM|LMHeadModel)"')
Modules = list[tuple[str, str]]  # the folder and the class of each


def new_pooling_files(
    width: int, longest: int, takes_first: bool, normalises: bool = False
) -> dict[str, bytes]:
    """In the words of that library's version 2, which later ones and the embedding servers all read."""
    parts = [("", "Transformer"), ("1_Pooling", "Pooling"), *[("2_Normalize", "Normalize")] * normalises]
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(parts)
    ]
    modes = {"cls_token": takes_first, "mean_tokens": not takes_first}
    modes |= {"max_tokens": False, "mean_sqrt_len_tokens": False}
    contents: dict[str, Any] = {
        MODULES_FILE: modules,
        SETTINGS_FILES[0]: {"max_seq_length": longest, "do_lower_case": False},
        "1_Pooling/config.json": {"word_embedding_dimension": width}
        | {f"pooling_mode_{name}": is_used for name, is_used in modes.items()},
    }
    return {name: (json.dumps(value, indent=2) + "\n").encode() for name, value in contents.items()}


def _read(model: str, *names: str) -> dict[str, bytes]:
    found = {}
    for name in names:
        with suppress(OSError):  # most models have none, and no module has all
            found[name] = Path(cached_file(str(user_path(model)), name) or "").read_bytes()
    return found


def has_pooling(model: str) -> bool:
    return bool(_read(model, MODULES_FILE))


def is_embedding_model(model: str) -> bool:
    """Our language models have modules too, but a head as well. Some embedding models name a head that they
    lack, and are known by that library's own settings."""
    if not has_pooling(model):
        return False
    files = _read(model, "config.json", SETTINGS_FILES[1])
    return SETTINGS_FILES[1] in files or not LANGUAGE_CLASS.search(files.get("config.json", b""))


def prompt_for(files: Mapping[str, bytes], role: str | None) -> str:
    settings = json.loads(files.get(SETTINGS_FILES[1], "{}"))
    prompts = settings.get("prompts") or {}
    names = PROMPT_NAMES[role] if role else [settings.get("default_prompt_name")]
    return next((prompts[name] for name in names if prompts.get(name)), "")


def listed_modules(files: Mapping[str, bytes]) -> Modules:
    listed = json.loads(files.get(MODULES_FILE, "[]"))
    return [(module["path"], module["type"].rpartition(".")[2]) for module in listed]


def routes_of(files: Mapping[str, bytes], folder: str) -> dict[str | None, Modules]:
    """By task, if the module in that folder is a `Router`. None has the route that it takes by default."""
    config = json.loads(files.get(f"{folder}/{ROUTER_FILE}") or files.get(f"{folder}/config.json") or "{}")
    routes: dict[str | None, Modules] = {
        name: [(f"{folder}/{inner}", config["types"][inner].rpartition(".")[2]) for inner in folders]
        for name, folders in config.get("structure", {}).items()
    }
    if not routes:
        return {}
    settings = config.get("parameters", {})
    tasks = {None: settings.get("default_route") or next(iter(routes))}
    for key, name in (settings.get("route_mappings") or {}).items():
        task, modality = ast.literal_eval(key)
        tasks |= {task: name} if modality in (None, "text") else {}
    return routes | {task: routes[name] for task, name in tasks.items()}


def _module_files(model: str, modules: Modules) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for folder, _ in modules:
        if folder and not Path(folder).is_absolute() and ".." not in Path(folder).parts:
            files |= _read(model, *(f"{folder}/{name}" for name in MODULE_FILES))
            routed = dict.fromkeys(module for route in routes_of(files, folder).values() for module in route)
            files |= _module_files(model, [*routed])
    return files


def stored_pooling_files(model: str, prompts: Mapping[str, str] | None = None) -> dict[str, bytes]:
    """Those of a folder or a Hub model, if it has any. `prompts`, by role, replace its own."""
    try:
        if files := _read(model, MODULES_FILE):
            files |= _read(model, *SETTINGS_FILES) | _module_files(model, listed_modules(files))
        if prompts:
            settings = json.loads(files.get(SETTINGS_FILES[1], "{}"))
            settings["prompts"] = (settings.get("prompts") or {}) | dict(prompts)
            files[SETTINGS_FILES[1]] = json.dumps(settings, indent=2).encode()
    except (ValueError, KeyError, TypeError, AttributeError, SyntaxError) as error:
        raise RecipeError(
            f"The sentence-transformers files of '{model}' are damaged: {summary(error)}. Restore them."
        ) from None
    return files


def with_length_limit(files: dict[str, bytes], longest: int) -> dict[str, bytes]:
    if (settings := files.get(SETTINGS_FILES[0])) is None:
        return files
    return files | {
        SETTINGS_FILES[0]: json.dumps(json.loads(settings) | {"max_seq_length": longest}).encode()
    }
