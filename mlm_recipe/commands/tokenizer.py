"""`mlm-recipe tokenizer`."""

import json
from collections.abc import Iterator

from mlm_recipe.commands.terminal import printable
from mlm_recipe.config.recipe import Recipe
from mlm_recipe.corpus.request import CorpusRequest
from mlm_recipe.corpus.samples import training_sample
from mlm_recipe.corpus.tokenization.tokenizer import as_text
from mlm_recipe.files import check_writable, filling, read_json
from mlm_recipe.messages import RecipeError
from mlm_recipe.models.portability import restate

SAMPLE_CHARACTERS, SHOWN_TOKENS = 100_000, 30


def tokenizer(recipe: Recipe, as_json: bool) -> Iterator[str]:
    folder, request = recipe.folder, CorpusRequest(recipe)
    if request.given_tokenizer is not None and not request.adds_words:
        raise RecipeError(
            "The recipe names a tokenizer, so there is none to train. Add --tokenizer_type in place of it, "
            "or --new_words or --mined_words to extend it."
        )
    present = {path.name for path in folder.glob("[!.]*")} if folder.exists() else set()
    is_taken = RecipeError(f"{folder} holds other files or another tokenizer. Choose another --output_dir.")
    if present and ("tokenizer.json" not in present or "config.json" in present):
        raise is_taken
    check_writable(folder)
    with request.split_text() as splits:
        trained = request.tokenizer(splits)
        sample = [
            text for split in splits for text in training_sample(split, SAMPLE_CHARACTERS, request.workers)
        ]
    if not present:
        folder.mkdir(parents=True, exist_ok=True)
        with filling(folder) as draft:
            trained.save_pretrained(draft)
            restate(draft)
    elif json.loads(trained.backend_tokenizer.to_str()) != read_json(folder / "tokenizer.json"):
        raise is_taken

    encoded = trained(sample, add_special_tokens=False, **as_text(trained), verbose=False).input_ids
    ratio = sum(map(len, sample)) / max(1, sum(map(len, encoded)))
    if as_json:
        yield json.dumps({"folder": str(folder), "vocab_size": len(trained), "characters_per_token": ratio})
        return
    yield f"The tokenizer is in {folder}: {len(trained):,} tokens, of {ratio:.2f} characters on average."
    yield printable("|".join(trained.decode([index]) for index in encoded[0][:SHOWN_TOKENS]))
    yield f"Train with it by adding --tokenizer_name {folder}"
