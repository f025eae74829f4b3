"""`mlm-recipe finetune`."""

import json
from collections.abc import Iterator

from mlm_recipe.api import scoring
from mlm_recipe.commands.terminal import aligned
from mlm_recipe.config.command_options import FinetuneOptions
from mlm_recipe.evaluation.summaries import is_clear, with_deviation


def finetune(model: str, options: FinetuneOptions, as_json: bool) -> Iterator[str]:
    results = scoring.finetune(model, **vars(options))
    if as_json:
        yield json.dumps(results)
        return
    sides = [side for side in ("model", "untrained") if side in results]
    rows = [
        [name, *(with_deviation(results[side][name]) for side in sides), f"{value:.3f}"]
        for name, value in results["majority"].items()
    ]
    yield from aligned([["", *sides, "majority" if results["task"] != "regression" else "mean"], *rows])
    if "untrained" in results:
        trained, untrained = (results[side][results["metric"]] for side in sides)
        gain = trained["mean"] - untrained["mean"]
        verdict = {
            True: "more than the standard deviation over seeds",
            False: "within the standard deviation over seeds",
            None: "from one seed, so it may be chance",
        }[is_clear(trained, untrained)]
        yield f"\nPretraining changes {results['metric']} by {gain:+.3f}, which is {verdict}."
