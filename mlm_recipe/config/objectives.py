"""The table of objectives. Each is a module of `objectives/`, and `objectives/base.py` says what it offers.

A row holds only what reading a recipe needs, which loads no torch. The collator, the model and the Trainer
get their objectives from here, so they import none.
"""

import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

MASKING_KEYS = (
    "mlm_probability", "final_mlm_probability", "mask_replace_prob", "random_replace_prob", "never_mask",
    "static_mask_copies", "eval_mlm_probability", "eval_mask_replace_prob", "eval_random_replace_prob",
)  # fmt: skip
RTD_KEYS = ("generator_name_or_path", "generator_size", "generator_config", "rtd_loss_weight")


class Row(NamedTuple):
    home: str  # module.Class
    masks: bool = False  # then it needs a mask token, and uses MASKING_KEYS
    own_keys: tuple[str, ...] = ()  # which no other objective uses
    defaults: Mapping[str, Any] = {}  # where they differ from the recipe's
    gets_auxiliaries: bool = False  # by default; otherwise only those that the user asks for


# The values of `objective`. A run has one.
MAIN_OBJECTIVES = {
    "mlm": Row("mlm.MaskedLM", masks=True, gets_auxiliaries=True),
    "rtd": Row("electra.Electra", masks=True, own_keys=RTD_KEYS, defaults={"mlm_probability": 0.15}),
    "clm": Row("clm.NextToken", own_keys=("bidirectional_clm",)),
}
# Each joins a run whose recipe sets its key.
AUXILIARY_OBJECTIVES = (
    "nsp_sop.PairTask",
    "copy_detection.CopyDetection",
    "contrast.Contrast",
)


def _load(home: str) -> Any:
    module, name = home.split(".")
    return getattr(importlib.import_module(f"mlm_recipe.objectives.{module}"), name)


def main_class(name: str) -> Any:
    return _load(MAIN_OBJECTIVES[name].home)


def auxiliary_classes() -> list[Any]:
    return [_load(home) for home in AUXILIARY_OBJECTIVES]


def objective_classes() -> list[Any]:
    return [*map(main_class, MAIN_OBJECTIVES), *auxiliary_classes()]


def objectives_of(recipe: Any, tokenizer: Any = None) -> list[Any]:
    """The main one, then the auxiliary ones. Each refuses a recipe that it cannot go with."""
    wanted = [kind for kind in auxiliary_classes() if kind.is_wanted(recipe)]
    objectives = [kind(recipe, tokenizer) for kind in (main_class(recipe.objective), *wanted)]
    for objective in objectives:
        objective.check(objectives)
    return objectives


def forms_pairs(recipe: Any) -> bool:
    """Whether a sequence is two segments in the tokenizer's pair template, and so is not packed."""
    return bool(recipe.pair_task != "none")


def idle_keys(name: str) -> list[str]:
    """Those that only other main objectives use."""
    others = [key for other, row in MAIN_OBJECTIVES.items() if other != name for key in row.own_keys]
    return [*others, *(() if MAIN_OBJECTIVES[name].masks else MASKING_KEYS)]
