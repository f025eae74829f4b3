"""`mlm-recipe plan`."""

import json
from collections.abc import Iterator
from typing import Any

from mlm_recipe.config.command_options import PlanOptions
from mlm_recipe.config.loading import load_recipe
from mlm_recipe.messages import RecipeError, count

UNITS = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}


def plan(recipe: str | None, keys: dict[str, Any], options: PlanOptions, as_json: bool) -> Iterator[str]:
    asked = load_recipe(recipe, **keys)
    if options.corpus_tokens is None:
        raise RecipeError(
            "plan needs the size of the text. Add --corpus_tokens, such as 5e9; a megabyte of English has "
            "about 220,000."
        )
    from mlm_recipe.planning.estimate import SHOWN_KEYS, estimate_run
    from mlm_recipe.planning.hardware import named_hardware
    from mlm_recipe.planning.regularisation import advise_on_text
    from mlm_recipe.training import devices

    if options.device:
        hardware = named_hardware(options.device, options.devices, asked.precision)
    else:
        device = devices.device_type(asked)
        precision = devices.choose_precision(asked.precision, device)
        hardware = devices.measure_hardware(device, precision, options.devices)
    chosen, found = estimate_run(asked, hardware, options.corpus_tokens)
    advise_on_text(chosen, found["epochs"])
    if as_json:
        yield json.dumps(found | {"seconds_are_an_estimate": True})
        return
    shape = f"{count(found['layers'], 'layer')} of {found['width']}"
    yield f"Model: {found['model_type']}, {shape}, {found['parameters']:,} parameters."
    settings = ", ".join(f"{key} {found[key]}" for key in SHOWN_KEYS[1:] if found[key] is not None)
    yield f"Settings: {settings}."
    yield (
        f"Work: {found['tokens']:,} tokens, {found['epochs']:,.2f} epochs, "
        f"about {count(found['steps'], 'step')}, {found['flops']:.2g} floating-point operations."
    )
    yield (
        f"Time: about {_duration(found['seconds'])} on {options.devices} × "
        f"{options.device or hardware.device} in {hardware.precision}, "
        f"at {found['tokens_per_second']:,.0f} tokens a second."
    )
    yield "The time and the speed are an estimate. On the machine itself, 'train --dry_run' measures them."


def _duration(seconds: float) -> str:
    unit = next((name for name, size in UNITS.items() if seconds >= 2 * size), "second")
    return f"{seconds / UNITS[unit]:,.1f} {unit}s"
