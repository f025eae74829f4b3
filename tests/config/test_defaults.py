"""Defaults that depend on other keys, and recipes that state a version."""

import pytest

from mlm_recipe.config.loader import bundled_recipes, load_recipe
from mlm_recipe.config.recipe import SHARE_KEYS
from tests.helpers import ROOT


def shares(recipe):
    return [getattr(recipe, key) for key in SHARE_KEYS]


@pytest.mark.parametrize(
    "keys",
    [
        {"pair_task": "none"},
        {"pair_task": "sop"},
        {"objective": "rtd"},
        {"model_name_or_path": "origin", "tokenizer_name": "other"},
    ],
)
def test_what_gets_no_auxiliary_objective(keys):
    assert shares(load_recipe("fast", **keys)) == [0] * 3 and shares(load_recipe("fast")) == [None] * 3


def test_a_trained_model_leaves_only_copies_to_the_plan():
    assert shares(load_recipe("fast", model_name_or_path="origin")) == [None, 0, 0]


@pytest.mark.parametrize(("version", "optim", "endings"), [(3, "muon", None), (2, "adamw_torch_fused", 0)])
def test_with_a_new_tokenizer_it_learns_as_a_new_model_does(version, optim, endings):
    recipe = load_recipe("fast", model_name_or_path="origin", vocab_size=999, recipe_version=version)
    assert (recipe.optim, shares(recipe), bool(recipe.lowercase)) == (optim, [0, 0, endings], False)


def test_fill_mask_has_no_auxiliary_objective():
    assert shares(load_recipe("fill_mask")) == [0, 0, 0]


@pytest.mark.parametrize(
    "path",
    [
        *(
            bundled_recipes()[name]
            for name in ("bert", "roberta", "albert", "electra", "modernbert", "decoder")
        ),
        *sorted((ROOT / "recipes/studies").rglob("*.yaml")),
    ],
    ids=lambda path: path.stem,
)
def test_papers_and_studies_state_all_that_version_1_implied(path):
    assert "recipe_version" not in path.read_text()
    recipe = load_recipe(path)
    idle = {"ready_layers": False, "whiten_contrast": False, "untie_head": True}
    idle |= {} if recipe.optim == "muon" else {"embedding_updates": "adamw"}
    assert not (recipe.ready_for_finetuning or recipe.contrast_share)
    safe = {"min_token_contexts": 25, "skip_non_text": True}  # which no bundled recipe turns off
    assert recipe.replace(**idle) == load_recipe(path, recipe_version=1, **safe)


def test_a_recipe_that_states_version_1_gets_that_releases_defaults():
    new = load_recipe("fast", recipe_version=1, weight_decay=0.2)
    assert (new.tokenizer_type, new.lowercase, new.attention_init) == ("bpe", False, "neighbours")
    assert (shares(new), new.weight_decay, new.has_open_length) == ([0, 0, 0], 0.2, False)
    adapted = load_recipe("adapt", recipe_version=1)
    assert (adapted.tokenizer_type, adapted.mlm_probability, adapted.mined_words) == (None, 0.15, 0)
    assert (shares(adapted), adapted.attention_init) == ([0, 0, 0], "stock")
