"""`mlm-recipe predict`."""

import sys
from collections.abc import Iterable
from contextlib import redirect_stdout

from mlm_recipe.api import tasks
from mlm_recipe.config.task_options import PredictOptions


def predict(model: str, options: PredictOptions, as_json: bool) -> Iterable[str]:
    """It writes its own JSON lines, asked for or not, since one may be too long to hold."""
    output = options.output or sys.stdout
    with redirect_stdout(sys.stderr):
        tasks.predict(model, **vars(options) | {"output": output})
    return ()
