"""The model card. It holds no corpus text and no local path."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

import yaml

from mlm_recipe.files import write_text
from mlm_recipe.messages import log
from mlm_recipe.publishing.record import RunRecord
from mlm_recipe.publishing.report import TEMPLATES, score_rows

LOCAL_MODEL_LINE = 'model_id = "."  # this folder'
OBJECTIVES = {
    "mlm": "masked language modelling",
    "rtd": "replaced-token detection",
    "clm": "next-token prediction",
}


def hub_name(value: Any) -> str | None:
    """The value, if it names something on the Hub. A run's recipe holds local paths as absolute ones."""
    is_name = isinstance(value, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", value, re.ASCII)
    return value if is_name and not Path(value).exists() else None


def render_card(config: dict[str, Any], run: RunRecord | None) -> str:
    recipe, latest = (run.recipe, run.latest) if run else ({}, {})
    [architecture, *_] = config.get("architectures") or [""]
    model_class, task = "AutoModel", "feature-extraction"
    if architecture.endswith(("LMHeadModel", "ForCausalLM")):
        model_class, task = "AutoModelForCausalLM", "text-generation"
    elif architecture.endswith(("ForMaskedLM", "ForPreTraining")) and architecture != "ElectraForPreTraining":
        model_class, task = "AutoModelForMaskedLM", "fill-mask"
    title = re.sub(r"[^\w.-]+", "-", run.name if run else config["model_type"])
    dataset, language = hub_name(recipe.get("dataset_name")), recipe.get("language")
    metadata: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": task,
        "tags": ["mlm-recipe", config["model_type"]],
        "base_model": hub_name(recipe.get("model_name_or_path")),
        "datasets": dataset and [dataset],
        "language": [language] if re.fullmatch("[a-z]{2,3}", language or "") else None,
    }
    measured = [key for key in latest if re.fullmatch(r"eval_(mlm|clm|rtd|pair)_(loss|accuracy)", key)]
    if measured:
        result = {
            "task": {"type": task},
            "dataset": {"type": dataset or "held-out", "name": "Held-out text"},
            "metrics": [
                {"type": key.removeprefix("eval_"), "value": round(latest[key], 4)} for key in measured
            ],
        }
        metadata["model-index"] = [{"name": title, "results": [result]}]
    return TEMPLATES.get_template("card.md").render(
        metadata=yaml.safe_dump(
            {key: value for key, value in metadata.items() if value}, sort_keys=False
        ).strip(),
        title=title,
        kind=f"`{config['model_type']}` model",
        is_adapted=bool(recipe.get("model_name_or_path")),
        objective=f", by {OBJECTIVES[run.objective]}" if run else "",
        verdict=run and run.verdict()[1],
        model_class=model_class,
        model_line=LOCAL_MODEL_LINE,
        scores=score_rows([run]) if run else [],
        corpora=run.findings.get("corpora", {}).values() if run else [],
    )


def for_repository(card: str, repo_id: str) -> str:
    """Any edits to the card are kept."""
    return card.replace(LOCAL_MODEL_LINE, f"model_id = {json.dumps(repo_id)}")


def replace_card(folder: Path, card: str, last_mark: str | None) -> str:
    """Returns a mark of the card. One that has been edited since its own mark is kept beside it."""
    path = folder / "README.md"
    new, present = _mark(card.encode()), path.exists() and _mark(path.read_bytes())
    if present and present not in (last_mark, new):
        kept = path.replace(folder / f"README.edited-{present}.md")
        log.warning(f"The model card is written anew. The one with your edits is now {kept}.")
    write_text(path, card)
    return new


def _mark(content: bytes) -> str:
    return f"{zlib.crc32(b' '.join(content.split())):08x}"  # whatever the line ends
