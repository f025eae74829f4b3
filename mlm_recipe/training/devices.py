"""What is fast on this machine. Nothing here changes the experiment."""

import os
import time

import torch

from mlm_recipe.config.recipe import Recipe
from mlm_recipe.messages import RecipeError, log
from mlm_recipe.planning.planner import Hardware

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PROBE_SECONDS = 0.004  # a product that takes this long is large enough to show the top speed


def device_type(recipe: Recipe) -> str:
    asked_for_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return (
        "cpu"
        if asked_for_cpu or recipe.trainer_options.get("use_cpu") or accelerator is None
        else accelerator.type
    )


def has_fast_bf16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def choose_precision(asked: str, device: str) -> str:
    precision = asked
    if asked == "auto":
        launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "").lower()
        fastest = "bf16" if has_fast_bf16(device) else "fp16" if device == "cuda" else "fp32"
        precision = {"": fastest, "no": "fp32"}.get(launcher, launcher)
    if precision not in ("fp32", "bf16", "fp16") or (precision == "fp16" and device == "cpu"):
        raise RecipeError(
            f"Precision {precision} is not supported on the {device}. Set precision to fp32 or bf16."
        )
    if precision == "bf16" and not has_fast_bf16(device):
        log.warning(
            f"This {device} has no fast bfloat16, so bf16 can be many times slower than --precision fp32."
        )
    return precision


def measure_hardware(device: str, precision: str, processes: int) -> Hardware:
    memory = (
        {"activation_bytes": torch.cuda.get_device_properties().total_memory / 2} if device == "cuda" else {}
    )
    return Hardware(device, precision, processes, matrix_speed(torch.device(device), precision), **memory)


def matrix_speed(device: torch.device, precision: str) -> float:
    """Floating-point operations a second in this device's square matrix products. Takes about 0.2 s."""
    dtype = DTYPES[precision]
    generator, best = torch.Generator(device), 0.0  # not the generator that dropout uses
    for size in (128 << doublings for doublings in range(7)):
        matrix, times = torch.randn(size, size, generator=generator, device=device).to(dtype), []
        for _ in range(6):
            started = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            times.append(time.perf_counter() - started)
        best = max(best, 2 * size**3 / min(times))
        if min(times) > PROBE_SECONDS:
            break
    return best
