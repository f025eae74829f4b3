"""Loads a given tokenizer, and says what a tokenizer needs for masked language modelling."""

import hashlib
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from mlm_recipe.messages import RecipeError, summary


def load_tokenizer(name: str | Path) -> Any:
    path = Path(name).expanduser()
    if path.is_file():
        raise RecipeError(f"tokenizer_name must be a folder or a Hub name. Try '{path.parent}'.")
    if not path.exists() and str(name).startswith((".", "/", "~")):
        raise RecipeError(f"The tokenizer folder '{name}' does not exist. Check tokenizer_name.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(path if path.exists() else name, trust_remote_code=False)
    except Exception as error:
        raise RecipeError(
            f"Cannot load the tokenizer '{name}': {summary(error)}. Check tokenizer_name, or leave it out "
            "to train a tokenizer."
        ) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise RecipeError(f"The tokenizer '{name}' has no tokenizer.json. Choose one that has, or train one.")
    check_tokenizer(tokenizer)
    return tokenizer


def check_tokenizer(tokenizer: Any) -> None:
    name = f"The tokenizer '{tokenizer.name_or_path}'" if tokenizer.name_or_path else "The tokenizer"
    for role in ("mask", "pad"):
        if role + "_token" not in tokenizer.special_tokens_map:
            raise RecipeError(
                f"{name} has no {role} token. Add one with add_special_tokens({{'{role}_token': "
                f"'[{role.upper()}]'}}) and save it, or leave tokenizer_name out to train a tokenizer."
            )
    if not ordinary_ids(tokenizer):
        raise RecipeError(f"{name} has only special tokens. Check that its folder holds tokenizer.json.")


def special_ids(tokenizer: Any) -> list[int]:
    added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return sorted(added | set(tokenizer.all_special_ids))


def ordinary_ids(tokenizer: Any) -> list[int]:
    return sorted(set(tokenizer.get_vocab().values()) - set(special_ids(tokenizer)))


def id_count(tokenizer: Any) -> int:
    """The rows that an embedding needs. More than `len(tokenizer)` where ids have gaps."""
    return int(max(tokenizer.get_vocab().values())) + 1


def tokenizer_fingerprint(tokenizer: Any) -> str:
    description = tokenizer.backend_tokenizer.to_str() + repr(special_ids(tokenizer))
    return hashlib.sha256(description.encode()).hexdigest()
