"""The model that a run starts with, and what it tells the user before the first step."""

from typing import Any

from transformers import set_seed

from mlm_recipe.collation.streamed import UNKNOWN_SIZE
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.prepared import Corpus
from mlm_recipe.messages import count, log
from mlm_recipe.models.backbones import shape_of
from mlm_recipe.models.building import new_model
from mlm_recipe.models.init.counts import start_from_counts
from mlm_recipe.models.init.neighbours import look_at_neighbours
from mlm_recipe.models.pretrained import pretrained_model
from mlm_recipe.models.pretraining import PretrainingModel
from mlm_recipe.training.checkpoints import Checkpoint
from mlm_recipe.training.run_trainer import RunTrainer


def starting_model(
    recipe: Recipe, corpus: Corpus, own_tokenizer: Any, checkpoint: Checkpoint | None
) -> PretrainingModel:
    set_seed(recipe.seed)
    tokenizer = corpus.tokenizer
    if recipe.model_name_or_path and checkpoint is not None:
        model = pretrained_model(recipe, str(checkpoint.folder), tokenizer, tokenizer)
    elif recipe.model_name_or_path:
        model = pretrained_model(recipe, recipe.model_name_or_path, tokenizer, own_tokenizer)
        if heads := model.untrained_heads:
            advice = " For an ELECTRA discriminator, try objective rtd." * ("generator_predictions" in heads)
            log.warning(
                f"The model's files lack weights of {', '.join(heads)}, which start untrained.{advice}"
            )
    else:
        model = new_model(recipe, tokenizer, recipe.max_seq_length)
        if checkpoint is not None:
            model.load_weights(checkpoint.folder)
    if recipe.attn_implementation != "auto":
        for network in model.networks:
            network.stock.set_attn_implementation(recipe.attn_implementation)
    if recipe.embedding_init == "counts" and checkpoint is None:
        start_from_counts(
            model, [(text.train.ids, text.weight) for text in corpus.trained], corpus.token_counts
        )
    if recipe.attention_init == "neighbours" and checkpoint is None:
        look_at_neighbours(model)
    return model


def announce(trainer: RunTrainer) -> dict[str, Any]:
    """Returns the figures. Under a time budget, tokens and epochs are estimates."""
    recipe, args, batches, model = trainer.recipe, trainer.args, trainer.budget.batches, trainer.model
    parameters, (layers, width, _) = (
        sum(weight.numel() for weight in model.parameters()),
        shape_of(model.config),
    )
    log.info(
        f"Model: {model.config.model_type}, {count(layers, 'layer')} of {width}, {parameters:,} parameters."
    )
    for generator in model.networks[1:]:
        layers, width, _ = shape_of(generator.config)
        log.info(f"Those include a generator of {count(layers, 'layer')} of {width}.")
    if recipe.seq_length_phases:
        short = ", ".join(f"{length} until {end:.0%}" for length, end in recipe.phases[:-1])
        log.info(f"Row length: {short} of the budget, then {recipe.max_seq_length}.")
    growth = f", growing from {batches.initial_size} rows" if batches.stages else ""
    log.info(
        f"Batch: {batches.size} × {recipe.max_seq_length} tokens{growth} (processes {args.world_size}, "
        f"passes {args.gradient_accumulation_steps}, rows a pass {args.per_device_train_batch_size})."
    )
    keys = ("optim", "learning_rate", "muon_learning_rate", "softmax_candidates")
    log.info(
        f"Settings: {', '.join(f'{key} {getattr(recipe, key)}' for key in keys if getattr(recipe, key))}."
    )
    stream, density = trainer.parts.feed.streams[recipe.max_seq_length], recipe.signal_density
    tokens = round(trainer.budget.planned_tokens() or trainer.parts.expected_tokens)
    epochs = None if stream.tokens > UNKNOWN_SIZE / 100 else tokens / stream.tokens
    passes = "" if epochs is None else f", {epochs:,.2f} epochs"
    guess = " (a rough guess; --dry_run measures it)" if recipe.max_seconds else ""
    log.info(f"Expected: {tokens:,} tokens{passes}{guess}, at a signal density of {density:.2f}.")
    length = f"{recipe.max_seconds:g} seconds" if recipe.max_seconds else count(args.max_steps, "step")
    log.info(
        f"Training for {length} on the {args.device.type} in {args.mixed_precision.replace('no', 'fp32')}."
    )
    if (checkpoint := trainer.parts.checkpoint) is not None:
        log.info(f"Resuming from {checkpoint.folder}.")
    return {"parameters": parameters, "tokens": tokens, "epochs": epochs, "signal_density": density}
