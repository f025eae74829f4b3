"""Chooses what a recipe leaves open: the model's shape, the batch and the learning rates.

Only a time budget consults the hardware. With any other, the same recipe is the same experiment
everywhere. docs/how-it-works.md gives the rule and the range over which it was measured.
"""

import math
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig

from mlm_recipe.collation.sampler import StreamSize
from mlm_recipe.config.objectives import auxiliary_classes
from mlm_recipe.config.recipe import BUDGET_KEYS, EPOCHS_A_PASS, Recipe
from mlm_recipe.corpus.tokenization.sizes import CHARACTERS_PER_TOKEN
from mlm_recipe.corpus.tokenization.vocabulary import has_few_tokens, id_count
from mlm_recipe.messages import RecipeError
from mlm_recipe.models.backbones import backbone_of, layer_weights, shape_of
from mlm_recipe.optim.optimizers import BASE_ADAM_ONLY_LEARNING_RATE, learning_rates, width_scale
from mlm_recipe.planning.evaluations import evaluation_keys
from mlm_recipe.planning.hardware import Hardware
from mlm_recipe.planning.regularisation import with_regularisation
from mlm_recipe.planning.shapes import SHAPES, STUDENT_SHAPES, with_shape

DEFAULT_SECONDS, MOST_DEFAULT_EPOCHS = 600.0, 40.0
ADAPTING_LEARNING_RATE, ADAPTING_WIDTH = 1.67e-4, 768  # the rate at that width
RETOKENIZED_FACTOR = 2  # new embeddings have more to learn, and there is less to forget
TOKENS_PER_WEIGHT = 8  # a shape is affordable if the budget trains it on this many
WEIGHTS_OVERTRAINED_FROM = 1e6  # larger models get more, as published ones do, since they cost more to use
OVERTRAINING, CORPUS_TOKENS_PER_WEIGHT = 0.75, 0.2
UNDERTRAINING = 0.25  # smaller ones get fewer, since most of their step's time does not depend on the size
STUDENT_TOKENS_PER_WEIGHT = 1.5
STUDENT_SHARE = 1 / 16  # of the weights of the teacher's layers. A small model gains only half that in speed
STUDENT_EMBEDDING_RATE = 0.4  # so that the tokens of its text stay comparable with those that it never sees
STUDENT_BATCH_SHARE = 0.5  # with a target at every position, a smaller batch is as steady
# Measured at this scale, and moved from it by power laws.
BASE_TOKENS, BASE_BATCH_TOKENS, BASE_STEPS = 2e6, 2048, 2500
MOST_BATCH_TOKENS = 2**21
GROWTH_STEPS_NEEDED, GROWTH_SHARE = 1000, 0.4
CANDIDATES_PER_WIDTH = 4
ACCELERATOR_BATCH_TOKENS = 16384
LONGER_SEQUENCES = {512: 2e9, 1024: 2e10}  # from a run of so many tokens on
# These settle the sequence length, or would mean something else under another. A resumed run has a batch.
LENGTH_BOUND_KEYS = (
    *("seq_length_phases", "max_steps", "global_batch_size", "initial_batch_size"),
    *("per_device_train_batch_size", "model_name_or_path", "config_name"),
)
# In a shorter run, half-learned words serve worse than their old pieces. A wider model has more to lose.
FEWEST_MINING_TOKENS, MINING_WIDTH = 2e6, 128
MOST_SPELLING_TOKENS = 5e8


@dataclass(frozen=True)
class Workload:
    tokenizer: Any
    stream: StreamSize  # at the full sequence length
    held_out_sequences: int
    hardware: Hardware
    trained_configs: list[Any] | None = None  # of a model that is continued, whose shape is settled
    is_retokenized: bool = False


@dataclass(frozen=True)
class Forecast:
    """A recipe with a shape and a batch, and how far its budget is expected to take it."""

    recipe: Recipe
    tokens: float
    weights: int
    config: Any
    flops_per_token: float
    tokens_per_second: float


def with_sequence_length(recipe: Recipe, workload: Workload) -> Recipe:
    """Short sequences teach most in a short run, and a long one should leave a model for long texts."""
    is_bound = any(getattr(recipe, key) for key in LENGTH_BOUND_KEYS) or recipe.forms_pairs
    has_table = any("position" in field for field in recipe.model_config)
    if is_bound or has_table or not recipe.has_open_length:
        return recipe
    forecast = _largest_affordable(_with_budget(recipe, workload), workload)
    lengths = [length for length, tokens in LONGER_SEQUENCES.items() if forecast.tokens >= tokens]
    if not hasattr(forecast.config, "local_attention"):  # only windows make the longest cheap
        lengths = lengths[:1]
    return recipe.replace(max_seq_length=max(lengths, default=recipe.max_seq_length))


def _with_budget(recipe: Recipe, workload: Workload) -> Recipe:
    if any(getattr(recipe, key) is not None for key in BUDGET_KEYS):
        return recipe
    seconds, epochs = DEFAULT_SECONDS, recipe.epoch_limit or MOST_DEFAULT_EPOCHS
    if workload.trained_configs:
        seconds, epochs = recipe.main_objective.adapting_budget
    timed = recipe.replace(max_seconds=seconds)
    is_small = _largest_affordable(timed, workload).tokens >= epochs * workload.stream.tokens
    return recipe.replace(num_train_epochs=epochs) if is_small and not recipe.streaming else timed


def choose_open_keys(recipe: Recipe, workload: Workload) -> Recipe:
    recipe = _with_budget(recipe, workload)
    forecast = _largest_affordable(recipe, workload)
    chosen = _with_auxiliaries(forecast.recipe, workload.tokenizer, forecast.config, forecast.tokens)
    pinned = chosen.model_config if recipe.config_name else recipe.model_config
    epochs, backbone = forecast.tokens / workload.stream.tokens, backbone_of(forecast.config.model_type)
    chosen = with_regularisation(chosen, pinned, epochs, backbone)
    if recipe.max_flops:
        chosen = chosen.replace(max_flops=None, max_tokens=math.ceil(forecast.tokens))
    assert chosen.global_batch_size is not None
    steps = forecast.tokens / (chosen.global_batch_size * _mean_length(chosen))

    width = shape_of(forecast.config).width
    scale = width_scale(width) * (for_length := min(1, BASE_STEPS / steps) ** 0.25)
    if workload.trained_configs:
        scale = ADAPTING_LEARNING_RATE / BASE_ADAM_ONLY_LEARNING_RATE * ADAPTING_WIDTH / width
        scale *= for_length * RETOKENIZED_FACTOR**workload.is_retokenized
        scale *= recipe.main_objective.adapting_rate_factor
    choices: dict[str, Any] = learning_rates(recipe.optim, scale)
    choices["embedding_updates"] = (
        "spelling" if _shares_spelling(recipe, workload, forecast.tokens) else "adamw"
    )
    if recipe.teacher and recipe.optim == "muon":
        choices["learning_rate"] = learning_rates(recipe.optim, STUDENT_EMBEDDING_RATE * scale)[
            "learning_rate"
        ]
    choices |= evaluation_keys(chosen, forecast.tokens, workload.held_out_sequences)
    if stated_batch_size(recipe, workload.hardware.processes) is None and steps >= GROWTH_STEPS_NEEDED:
        smallest = math.ceil(BASE_BATCH_TOKENS / recipe.max_seq_length)
        if (initial := max(smallest, chosen.global_batch_size // 4)) < chosen.global_batch_size:
            choices["initial_batch_size"] = initial
    if recipe.initial_batch_size or "initial_batch_size" in choices:
        choices["batch_growth_steps"] = math.ceil(GROWTH_SHARE * steps)
    return chosen.replace(**{key: value for key, value in choices.items() if getattr(recipe, key) is None})


def _shares_spelling(recipe: Recipe, workload: Workload, tokens: float) -> bool:
    """It serves rare tokens. A long run has none, and a trained model or a teacher knows them."""
    is_new = workload.is_retokenized or not (workload.trained_configs or recipe.teacher)
    has_rare_tokens = tokens <= MOST_SPELLING_TOKENS and not has_few_tokens(workload.tokenizer)
    return recipe.optim == "muon" and is_new and has_rare_tokens


def forecast_for(planned: Recipe, workload: Workload) -> Forecast:
    return _forecast(planned, workload, *SHAPES[0])


def _largest_affordable(recipe: Recipe, workload: Workload) -> Forecast:
    if recipe.teacher:
        return _largest_student(recipe, workload)
    best = _forecast(recipe, workload, *SHAPES[0])
    most_weights = workload.stream.tokens / CORPUS_TOKENS_PER_WEIGHT
    for layers, width in () if workload.trained_configs else SHAPES[1:]:
        if recipe.model_config.get("hidden_size", width) < width // 2:
            break  # a pinned width should not get the depth of a far wider model
        forecast = _forecast(recipe, workload, layers, width)
        size = forecast.weights / WEIGHTS_OVERTRAINED_FROM
        extra = size ** (OVERTRAINING if size > 1 else UNDERTRAINING)
        if forecast.weights > min(forecast.tokens / (TOKENS_PER_WEIGHT * extra), most_weights):
            break
        best = forecast
    return best


def _largest_student(recipe: Recipe, workload: Workload) -> Forecast:
    """The teacher's readings are kept if the budget would come back to them."""
    teacher, passes = recipe.main_objective.files.config, recipe.teacher_passes
    most_weights = STUDENT_SHARE * shape_of(teacher).layers * sum(layer_weights(teacher))

    def forecast(layers: int, width: int) -> Forecast:
        if passes is not None:
            return _forecast(recipe, workload, layers, width)
        epochs = (
            _forecast(recipe.replace(teacher_passes=1), workload, layers, width).tokens
            / workload.stream.tokens
        )
        chosen = round(epochs / EPOCHS_A_PASS) if epochs >= EPOCHS_A_PASS and not recipe.streaming else 0
        return _forecast(recipe.replace(teacher_passes=chosen), workload, layers, width)

    def is_affordable(each: Forecast) -> bool:
        extra = max(1, each.weights / WEIGHTS_OVERTRAINED_FROM) ** 0.5
        return each.weights <= min(most_weights, each.tokens / (STUDENT_TOKENS_PER_WEIGHT * extra))

    forecasts = [forecast(*shape) for shape in STUDENT_SHAPES]
    return [forecasts[0], *filter(is_affordable, forecasts)][-1]


def _with_auxiliaries(recipe: Recipe, tokenizer: Any, config: Any, tokens: float) -> Recipe:
    for kind in auxiliary_classes():
        recipe = kind(recipe, tokenizer).with_open_keys(config, tokens)
    return recipe


def _config(recipe: Recipe, workload: Workload) -> Any:
    fields = backbone_of(str(recipe.model_type)).in_own_names(recipe.model_config)
    config = AutoConfig.for_model(recipe.model_type, **fields)
    config.vocab_size = id_count(workload.tokenizer)
    return config


def _forecast(recipe: Recipe, workload: Workload, layers: int, width: int) -> Forecast:
    recipe = recipe if workload.trained_configs else with_shape(recipe, layers, width)
    length, hardware = _mean_length(recipe), workload.hardware
    configs = workload.trained_configs or [_config(recipe, workload)]
    config, (layers, width, _) = configs[0], shape_of(configs[0])
    if recipe.softmax_candidates is None:
        drawn = CANDIDATES_PER_WIDTH * width
        # It learns a little less from each token, so it pays only where time is the limit.
        pays = (
            not backbone_of(config.model_type).is_general
            and recipe.main_objective.names_tokens
            and recipe.max_seconds
            and hardware.device == "cpu"
            and 4 * drawn <= config.vocab_size
        )
        recipe = recipe.replace(softmax_candidates=drawn if pays else 0)
    # A step's targets add about as many candidates as are drawn.
    candidates = min(2 * (recipe.softmax_candidates or config.vocab_size), config.vocab_size)
    likely = _with_auxiliaries(recipe, workload.tokenizer, config, BASE_TOKENS)
    flops = likely.main_objective.flops_per_token(configs, length, candidates)

    sequences = stated_batch_size(recipe, workload.hardware.processes)
    most_tokens = recipe.most_epochs * workload.stream.tokens
    least_seconds = hardware.least_step_seconds(layers)

    def speed(sequences: float) -> float:
        unhindered = hardware.step_flops_per_second(width) / flops
        return min(unhindered, sequences * length / least_seconds) if least_seconds else unhindered

    if recipe.max_steps:
        # The batch sets the tokens here, so it is the one that the rule would give for them.
        by_rule = BASE_BATCH_TOKENS**2 * recipe.max_steps**2 / BASE_TOKENS
        sequences = sequences or _batch_size(by_rule, recipe, workload)
        tokens = float(recipe.max_steps * sequences * length)
    elif recipe.max_seconds:
        tokens = min(speed(math.inf) * recipe.max_seconds, most_tokens)
        # The least batch keeps the devices busy, or else reads all that may be read in half of the time.
        busy = hardware.processes * (ACCELERATOR_BATCH_TOKENS if least_seconds else BASE_BATCH_TOKENS)
        if least_seconds:
            busy = min(busy, math.ceil(2 * tokens * least_seconds / recipe.max_seconds))
        sequences = sequences or _batch_size(tokens, recipe, workload, busy)
        tokens = min(speed(sequences) * recipe.max_seconds, most_tokens)
    else:
        tokens = recipe.max_tokens or (recipe.num_train_epochs or 0) * workload.stream.tokens
        tokens = min(tokens or (recipe.max_flops or 0) / flops, most_tokens)
        sequences = sequences or _batch_size(tokens, recipe, workload)
    recipe, weights = recipe.replace(global_batch_size=sequences), layers * sum(layer_weights(config))
    return Forecast(recipe, tokens, weights, config, flops, speed(sequences))


def _batch_size(tokens: float, recipe: Recipe, workload: Workload, least: int = 0) -> int:
    """Batch and step count both grow with the square root of the tokens."""
    by_rule = BASE_BATCH_TOKENS * (tokens / BASE_TOKENS) ** 0.5
    wanted = min(by_rule, MOST_BATCH_TOKENS, workload.stream.tokens / 100)
    wanted = max(BASE_BATCH_TOKENS, wanted) * (STUDENT_BATCH_SHARE if recipe.teacher else 1)
    sequences = math.ceil(max(least, wanted) / _mean_length(recipe))
    sequences = 8 * round(sequences / 8) if sequences > 8 else sequences
    return max(min(sequences, len(workload.stream)), recipe.initial_batch_size or 1)


def _mean_length(recipe: Recipe) -> int:
    shorter = sum((recipe.max_seq_length - int(n)) * share for n, share in recipe.seq_length_phases.items())
    return round(recipe.max_seq_length - shorter)


def stated_batch_size(recipe: Recipe, processes: int) -> int | None:
    """The global batch, if the recipe gives or implies it."""
    per_device, micro_batches = recipe.per_device_train_batch_size, recipe.gradient_accumulation_steps
    implied = per_device and per_device * (micro_batches or 1) * processes
    if recipe.global_batch_size and implied and micro_batches and implied != recipe.global_batch_size:
        raise RecipeError(
            f"global_batch_size is {recipe.global_batch_size}, but per_device_train_batch_size × "
            f"gradient_accumulation_steps × processes is {per_device} × {micro_batches} × {processes} = "
            f"{implied}. Leave one of the keys out."
        )
    return recipe.global_batch_size or implied


def can_learn_words(recipe: Recipe, configs: list[Any], hardware: Hardware, text_bytes: int) -> bool:
    """Whether an adapting run is long enough. Its text is not tokenised yet; `text_bytes` is 0 if unknown."""
    width = shape_of(configs[0]).width
    candidates = 2 * CANDIDATES_PER_WIDTH * width
    flops = recipe.main_objective.flops_per_token(configs, recipe.max_seq_length, candidates)
    tokens: float
    if recipe.max_steps:
        sequences = stated_batch_size(recipe, hardware.processes)
        tokens = recipe.max_steps * (sequences * recipe.max_seq_length if sequences else BASE_BATCH_TOKENS)
    elif recipe.num_train_epochs:
        tokens = recipe.num_train_epochs * (text_bytes or math.inf) / CHARACTERS_PER_TOKEN
    else:
        speed = hardware.step_flops_per_second(width)
        operations = recipe.max_flops or speed * (recipe.max_seconds or DEFAULT_SECONDS)
        tokens = recipe.max_tokens or operations / flops
    return bool(tokens >= FEWEST_MINING_TOKENS * (width / MINING_WIDTH) ** 0.5)
