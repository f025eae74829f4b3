"""Saves a fine-tuned model: stock files, its held-out predictions, its scores and its card."""

import copy
import json
from pathlib import Path
from typing import Any

from mlm_recipe.corpus.tokenization.tokenizer import as_text
from mlm_recipe.files import filling, read_json, write_json, write_text
from mlm_recipe.finetune.card import render_task_card
from mlm_recipe.finetune.finetuning import Fit, TaskFitter
from mlm_recipe.finetune.predicting import prediction
from mlm_recipe.finetune.saved import PREDICTIONS_FILE, TASK_FILE
from mlm_recipe.messages import log
from mlm_recipe.migrate import TASK_VERSION
from mlm_recipe.models.portability import version_4_trouble
from mlm_recipe.models.saving import finish_stock_folder


def save_task_model(folder: Path, fitter: TaskFitter, fit: Fit) -> None:
    task, tokenizer = fitter.task, copy.deepcopy(fitter.tokenizer)
    tokenizer.model_max_length, tokenizer.padding_side = fitter.length, "right"
    tokenizer.init_kwargs |= as_text(tokenizer)  # as in training
    vars(tokenizer).update(as_text(tokenizer))
    outputs = fit.outputs.cpu().split([len(example.labels) for example in task.held_out])
    folder.mkdir(parents=True, exist_ok=True)
    with filling(folder) as draft:
        fit.model.save_pretrained(draft)
        finish_stock_folder(draft, fit.model.config, tokenizer)
        with (draft / PREDICTIONS_FILE).open("w", encoding="utf-8") as file:
            for example, own in zip(task.held_out, outputs, strict=True):
                label = example.labels if task.kind == "tagging" else example.labels[0]
                line = prediction(example.texts, own, task.kind, fitter.classes) | {"label": label}
                file.write(json.dumps(line, ensure_ascii=False) + "\n")
        write_json(draft / TASK_FILE, {"format_version": TASK_VERSION, "text_columns": task.columns})


def describe_task_model(folder: Path, encoder: str, results: dict[str, Any], options: Any) -> None:
    """Once the controls have been scored too."""
    shareable = {key: value for key, value in results.items() if key != "output_dir"}
    write_json(folder / TASK_FILE, read_json(folder / TASK_FILE) | shareable)
    write_text(
        folder / "README.md", render_task_card(folder, encoder, read_json(folder / TASK_FILE), options)
    )
    if trouble := version_4_trouble(read_json(folder / "config.json")):
        log.warning(trouble)
