"""What a run's folder says of it."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import yaml

from mlm_recipe.config.recipe import OPTIONS, RECIPE_FILE, Recipe
from mlm_recipe.evaluation.examples import FilledMask
from mlm_recipe.evidence import FEWEST_TARGETS, Interval
from mlm_recipe.files import damaged, read_json
from mlm_recipe.messages import RecipeError, summary
from mlm_recipe.run_outputs import FINDINGS_FILE, METRICS_FILE, RESULTS_FILE
from mlm_recipe.training.scores import ignores_word_order, is_at_baseline


def stored_recipe(folder: Path) -> dict[str, Any]:
    with suppress(RecursionError, yaml.YAMLError):
        if isinstance(recipe := yaml.safe_load((folder / RECIPE_FILE).read_bytes()), dict):
            return recipe
    raise damaged(folder / RECIPE_FILE)


@dataclass(frozen=True)
class RunRecord:
    """`findings` holds the corpus statistics, examples and warnings. An unfinished run has no `results`."""

    name: str
    recipe: dict[str, Any]
    history: list[dict[str, Any]]
    results: dict[str, Any] | None
    findings: dict[str, Any]

    @classmethod
    def read(cls, folder: Path, name: str | None = None) -> Self:
        if not (folder / METRICS_FILE).is_file():
            raise RecipeError(
                f"{folder} has no {METRICS_FILE}. Give the output_dir of a run that has started."
            )
        try:
            # What follows the last line break is still being written.
            lines = (folder / METRICS_FILE).read_text(encoding="utf-8").split("\n")[:-1]
            results, findings = (
                read_json(folder / n) if (folder / n).exists() else None
                for n in (RESULTS_FILE, FINDINGS_FILE)
            )
            recipe = stored_recipe(folder)
            history = list(map(json.loads, lines))
            return cls(name or folder.resolve().name, recipe, history, results, findings or {})
        except RecipeError:
            raise
        except ValueError as error:
            raise RecipeError(f"A record in {folder} is damaged: {summary(error)}. Restore it.") from None

    def finished(self, results: dict[str, Any], findings: dict[str, Any]) -> Self:
        return replace(self, results=results, findings=findings)

    @property
    def objectives(self) -> list[Any]:
        return Recipe(**{key: self.recipe[key] for key in self.recipe.keys() & OPTIONS}).objectives

    @property
    def objective(self) -> Any:
        return self.objectives[0]

    @property
    def latest(self) -> dict[str, Any]:
        return {key: value for entry in (*self.history, self.results or {}) for key, value in entry.items()}

    @property
    def baseline(self) -> float | None:
        return self.latest.get("word_frequency_loss", self.latest.get("eval_word_frequency_loss"))

    @property
    def held_out_examples(self) -> list[FilledMask]:
        is_held_out = self.findings.get("examples_from") == "held-out"
        return [FilledMask(**example) for example in self.findings["examples"]] if is_held_out else []

    def verdict(self) -> tuple[str, str]:
        """Returns a grade (good, near, poor or unknown) and its grounds. A warning makes it at best near."""
        grade, sentence = self.objective.verdict(self.latest) or self._verdict_on_loss()
        if not self.results:
            sentence = f"This run is unfinished, at step {self.latest.get('step', 0):,}. {sentence}"
        doubts = (each.doubt(self.latest) for each in self.objectives if "eval_loss" in self.latest)
        if not (warnings := [*filter(None, doubts), *self.findings.get("warnings", ())]):
            return grade, sentence
        if grade == "good":
            grade, sentence = "near", f"{sentence} But take care."
        return grade, " ".join([sentence, *warnings])

    def _verdict_on_loss(self) -> tuple[str, str]:
        latest, objective = self.latest, self.objective
        loss, baseline = objective.loss_to_judge(latest), self.baseline
        if loss is None or baseline is None:
            return "unknown", "There is no held-out score, so it is not known how well the model learned."
        if objective.sees_its_targets:
            return "poor", f"The model sees what it predicts, so its loss of {loss:.2f} is copying."
        figures = f"a held-out loss of {loss:.2f} {objective.judged_at}, "
        figures += f"against {baseline:.2f} for the unigram baseline"
        if is_at_baseline(loss, baseline):
            return "poor", f"The model is no better than the unigram baseline: {figures}."
        if evidence := ignores_word_order(latest):
            return "poor", f"The model is no better than the unigram baseline: {evidence}. It has {figures}."
        failure, figures = objective.judge(latest, figures)
        if failure:
            return "poor", f"The model {failure}: {figures}."
        lead = Interval.from_metrics(latest, "eval_unigram_lead")
        if lead is None or _doubt(lead):
            return (
                "unknown",
                f"It is not known whether the model has learned: it has {figures}, but {_doubt(lead)}.",
            )
        if self.recipe.get("model_name_or_path"):
            return self._verdict_on_adapting(loss, figures)
        return "good", f"The model has learned: {figures}. Its lead has a {lead.bounds('.2f')}."

    def _verdict_on_adapting(self, after: float, figures: str) -> tuple[str, str]:
        """Its strongest trivial rival is the model that it started as."""
        unknown = "It is not known whether the model has improved"
        initial = next((entry for entry in self.history if entry["step"] == 0), {})
        if (before := self.objective.loss_to_judge(initial)) is None:
            reason = "since it has no score from before the first step"
            return "unknown", f"{unknown}, {reason}. It has {figures}."
        change = f"its held-out loss {self.objective.judged_at} went from {before:.2f} to {after:.2f}"
        if after >= before:
            return "poor", f"The model has not improved: {change}."
        gain = Interval.from_metrics(self.latest, "eval_start_lead")
        if gain is None or _doubt(gain):
            return "unknown", f"{unknown}: {change}, but {_doubt(gain)}."
        return "good", f"The model has adapted: {change}. That fall has a {gain.bounds('.2f')}."


def _doubt(lead: Interval | None) -> str | None:
    """Returns why a lead in the loss is not shown to be real, or None if it is."""
    if lead is None:
        return "no interval shows whether that is chance"
    reason = lead.doubt("targets", fewest=FEWEST_TARGETS)
    return reason and f"{reason} ({lead.bounds('.2f')}). Hold out more text to tell"
