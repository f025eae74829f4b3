"""Writes docs/keys.md from the options: `make docs`."""

import typing
from collections.abc import Iterator

from mlm_recipe.config.recipe import OPTIONS
from mlm_recipe.config.trainer_keys import PASSED_ON
from mlm_recipe.config.values import without_none

OPENING = """# Recipe keys

`make docs` writes this page from the options. Each key is also a flag. An unfinished run resumes with
other values of those marked *, as long as they lead to the same text, tokenizer and starting model."""


def _lines() -> Iterator[str]:
    yield OPENING
    for key, spec in OPTIONS.items():
        if section := spec.metadata["section"]:
            yield f"\n## {section}\n\n| Key | Default | Meaning |\n|---|---|---|"
        kind, text = without_none(spec.type), spec.metadata["help"]
        if typing.get_origin(kind) is typing.Literal:
            text += f" One of {', '.join(f'`{choice}`' for choice in typing.get_args(kind))}."
        default = f"`{str(spec.default).lower()}`" if isinstance(spec.default, str | int | float) else ""
        yield f"| `{key}`{'' if spec.metadata['experiment'] else ' *'} | {default} | {text} |"
    yield f"\n## Passed to the Trainer\n\n{', '.join(f'`{key}`' for key in PASSED_ON)}."


def keys_page() -> str:
    return "\n".join(_lines()) + "\n"


if __name__ == "__main__":
    print(keys_page(), end="")
