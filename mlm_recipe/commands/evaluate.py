"""`mlm-recipe evaluate`."""

import json
from collections.abc import Iterator
from typing import Any

from mlm_recipe.api import scoring
from mlm_recipe.commands.terminal import aligned
from mlm_recipe.config.command_options import EvaluateOptions


def evaluate(model: str, keys: dict[str, Any], options: EvaluateOptions, as_json: bool) -> Iterator[str]:
    metrics = scoring.evaluate(model, **keys, **vars(options))
    rows = [
        [key.removeprefix("eval_"), f"{value:,}" if isinstance(value, int) else f"{value:,.3f}"]
        for key, value in metrics.items()
    ]
    yield from [json.dumps(metrics)] if as_json else aligned(rows)
