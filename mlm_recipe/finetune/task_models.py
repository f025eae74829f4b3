"""The stock classes that classify, score and tag, and how their outputs are read."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from mlm_recipe.finetune.encoding import Encoded, at_labels, padded_inputs
from mlm_recipe.messages import RecipeError

PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}


def task_class(kind: str, config: Any) -> Any:
    auto, known = AutoModelForSequenceClassification, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if kind == "tagging":
        auto, known = AutoModelForTokenClassification, MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING
    if type(config) not in known:
        raise RecipeError(f"transformers has no {config.model_type} model for {kind}. Use --mode probe.")
    return auto


def task_config(encoder_config: Any, kind: str, classes: Sequence[str], pad_id: int) -> Any:
    config, names = copy.deepcopy(encoder_config), list(classes) or ["score"]
    config.id2label, config.label2id = dict(enumerate(names)), {name: n for n, name in enumerate(names)}
    config.problem_type, config.pad_token_id = PROBLEM_TYPES.get(kind), pad_id
    return config


def kind_of(config: Any) -> str | None:
    """Of a saved model, as a stock pipeline would take it. None if it has no task head."""
    [architecture, *_] = config.architectures or [""]
    if architecture.endswith("ForTokenClassification"):
        return "tagging"
    if not architecture.endswith("ForSequenceClassification"):
        return None
    stated = [kind for kind, problem in PROBLEM_TYPES.items() if problem == config.problem_type]
    return stated[0] if stated else "regression" if config.num_labels == 1 else "classification"


def last_layer(model: Any) -> tuple[str, nn.Linear]:
    body = set(model.base_model.modules())
    return [
        (name, each)
        for name, each in model.named_modules()
        if isinstance(each, nn.Linear) and each not in body and each.out_features == model.config.num_labels
    ][-1]


def task_outputs(model: Any, batch: Sequence[Encoded], pad_id: int) -> tuple[Tensor, Tensor]:
    """A line of logits for each label, and that label's number."""
    return at_labels(model(**padded_inputs(batch, model, pad_id)).logits.float(), batch)


def decoded(outputs: Tensor, kind: str, classes: Sequence[str]) -> list[Any]:
    if kind == "regression":
        return outputs[:, 0].tolist()
    if kind == "multi_label":
        return [tuple(itertools.compress(classes, flags)) for flags in (outputs > 0).tolist()]
    return [classes[number] for number in outputs.argmax(1).tolist()]
