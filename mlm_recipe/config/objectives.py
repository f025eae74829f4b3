"""The table of objectives. Each is a module of `objectives/`, and `objectives/base.py` says what it offers.

The collator, the model and the Trainer get their objectives from here, so they import none.
"""

import importlib
from typing import Any

# The values of `objective`. A run has one.
MAIN_OBJECTIVES = {
    "mlm": "mlm.MaskedLM",
    "rtd": "electra.Electra",
    "clm": "clm.NextToken",
    "vectors": "vectors.Vectors",
    "distill": "distill.Distill",
}
# Each joins a run whose recipe sets its key.
AUXILIARY_OBJECTIVES = (
    "nsp_sop.PairTask",
    "copy_detection.CopyDetection",
    "contrast.Contrast",
    "endings.Endings",
)


def _load(home: str) -> Any:
    module, name = home.split(".")
    return getattr(importlib.import_module(f"mlm_recipe.objectives.{module}"), name)


def main_class(name: str) -> Any:
    return _load(MAIN_OBJECTIVES[name])


def main_classes() -> list[Any]:
    return [_load(home) for home in MAIN_OBJECTIVES.values()]


def auxiliary_classes() -> list[Any]:
    return [_load(home) for home in AUXILIARY_OBJECTIVES]


def objective_classes() -> list[Any]:
    return [*main_classes(), *auxiliary_classes()]


def objectives_of(recipe: Any, tokenizer: Any = None) -> list[Any]:
    """The main one, then the auxiliary ones."""
    wanted = [kind for kind in auxiliary_classes() if kind.is_wanted(recipe)]
    return [kind(recipe, tokenizer) for kind in (main_class(recipe.objective), *wanted)]


def losses_of(objectives: list[Any]) -> list[Any]:
    """Each `Loss` of those objectives or classes, once."""
    return list(dict.fromkeys(loss for objective in objectives for loss in objective.losses))
