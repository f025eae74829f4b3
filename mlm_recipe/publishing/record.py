"""What a run's folder says of it."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import yaml

from mlm_recipe.config.recipe import RECIPE_FILE
from mlm_recipe.evaluation.examples import FilledMask
from mlm_recipe.files import damaged, read_json
from mlm_recipe.messages import RecipeError, summary
from mlm_recipe.run_outputs import FINDINGS_FILE, METRICS_FILE, RESULTS_FILE
from mlm_recipe.training.scores import LEARNED_MARGIN, ignores_word_order, loss_to_judge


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
            return cls(
                name or folder.resolve().name, recipe, list(map(json.loads, lines)), results, findings or {}
            )
        except RecipeError:
            raise
        except ValueError as error:
            raise RecipeError(f"A record in {folder} is damaged: {summary(error)}. Restore it.") from None

    def finished(self, results: dict[str, Any], findings: dict[str, Any]) -> Self:
        return replace(self, results=results, findings=findings)

    @property
    def objective(self) -> str:
        return str(self.recipe.get("objective", "mlm"))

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
        """A grade (good, near, poor or unknown) and its grounds. A run with a warning is at best near."""
        grade, sentence = self._verdict_on_loss()
        if not (warnings := self.findings.get("warnings")):
            return grade, sentence
        if grade == "good":
            grade, sentence = "near", f"{sentence} But take care."
        return grade, " ".join([sentence, *warnings])

    def _verdict_on_loss(self) -> tuple[str, str]:
        latest = self.latest
        state = "" if self.results else f"This run is unfinished, at step {latest.get('step', 0):,}. "
        loss, baseline = loss_to_judge(latest, self.objective), self.baseline
        if loss is None or baseline is None:
            return (
                "unknown",
                f"{state}There is no held-out score, so it is not known how well the model learned.",
            )
        if self.recipe.get("bidirectional_clm") and self.objective == "clm":
            return (
                "poor",
                f"{state}The model sees what it predicts, so its loss of {loss:.2f} is copying.",
            )
        what = {
            "mlm": "at [MASK] positions",
            "rtd": "at its generator's [MASK] positions",
            "clm": "on next tokens",
        }
        figures = f"a held-out loss of {loss:.2f} {what[self.objective]}, "
        figures += f"against {baseline:.2f} for the unigram baseline"
        if loss > baseline - LEARNED_MARGIN:
            return "poor", f"{state}The model is no better than the unigram baseline: {figures}."
        if evidence := ignores_word_order(latest):
            return (
                "poor",
                f"{state}The model is no better than the unigram baseline: {evidence}. It has {figures}.",
            )
        if self.objective == "rtd":
            detection, trivial = latest["eval_rtd_loss"], latest["eval_rtd_baseline_loss"]
            figures = f"a detection loss of {detection:.3f} against a trivial {trivial:.3f}, and {figures}"
            if detection > 0.98 * trivial:
                return "poor", f"{state}The model does not yet tell replaced tokens apart: {figures}."
        if (before := latest.get(f"initial_eval_{self.objective}_loss")) and self.recipe.get(
            "model_name_or_path"
        ):
            after = latest[f"eval_{self.objective}_loss"]
            change = f"its held-out loss went from {before:.2f} to {after:.2f}"
            return (
                ("good", f"{state}The model has adapted: {change}.")
                if after < before
                else ("poor", f"{state}The model has not improved: {change}.")
            )
        return "good", f"{state}The model has learned: {figures}."
