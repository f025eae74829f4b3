"""Suits a run's step to its device before the first one: the fast paths, then the micro-batch."""

import torch

from mlm_recipe.collation.collator import PretrainingCollator
from mlm_recipe.messages import log
from mlm_recipe.models.model import PretrainingModel
from mlm_recipe.planning.plan import Plan
from mlm_recipe.training import devices, sharding
from mlm_recipe.training.distributed import ProcessGroup
from mlm_recipe.training.fast_paths import SHORTEST, take_fast_paths, usual_paths
from mlm_recipe.training.memory import fitted_plan, is_out_of_memory
from mlm_recipe.training.process_settings import step_settings


def tuned_plan(
    plan: Plan, model: PretrainingModel, collator: PretrainingCollator, group: ProcessGroup
) -> Plan:
    recipe, options, precision = plan.recipe, plan.recipe.trainer_options, plan.hardware.precision
    device = devices.current_device(plan.hardware.device)
    wanted = usual_paths(device, precision)
    if plan.compiles and "compile" not in (recipe.skip_fast_paths or ()):
        log.info("Compiling the model's layers, which can take a minute.")
        backend = options.get("torch_compile_backend", "inductor")
        model.compile_backbone(backend=backend, mode=options.get("torch_compile_mode"))
        wanted.add("compile")
    _take_within_memory(
        model, wanted - set(recipe.skip_fast_paths or ()), device, precision, recipe.max_seq_length
    )
    if recipe.recomputes:
        model.recompute_activations()
    with step_settings():
        plan = fitted_plan(plan, model, collator, group)
    if sharding.is_requested():
        model.cpu()  # from where each process takes only its part
    if device.type == "cuda":
        torch.cuda.empty_cache()  # the exchange of gradients needs memory outside PyTorch's pool
        torch.cuda.reset_peak_memory_stats()
    return plan


def _take_within_memory(
    model: PretrainingModel, wanted: set[str], device: torch.device, precision: str, length: int
) -> None:
    """The plain path in fp32 may need more memory than the run will."""
    if "attention" not in model.paths_in_use:  # the recipe has chosen a stock one
        wanted.discard("attention")
    for most_length in (length, min(length, SHORTEST)):
        try:
            model.use_fast_paths(wanted)
            take_fast_paths(model.to(device), wanted, precision, most_length)
            return
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
    log.warning("The device has too little memory to check the fast paths, so the plain ones are taken.")
    model.use_fast_paths(())
