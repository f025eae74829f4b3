import json

import numpy as np
import pytest

from mlm_recipe.messages import RecipeError
from mlm_recipe.models.embedder import Embedder
from tests.embedders import PROMPTS, saved_embedder

TEXTS = ["w5 w6 w7 .", "w9", " ".join(f"w{n}" for n in range(60)), "", "w8 w8 w20 w4 w11 w12"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"mode": "cls", "tail": "dense", "prompts": PROMPTS},
        {"mode": ["max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"], "tail": "dense"},
        {"tail": "router", "prompts": PROMPTS, "include_prompt": False},
    ],
)
def test_vectors_equal_those_of_sentence_transformers(tmp_path, settings):
    library = pytest.importorskip("sentence_transformers")
    folder = str(saved_embedder(tmp_path / "model", **settings))
    ours, theirs = Embedder.load(folder), library.SentenceTransformer(folder, device="cpu")
    encoders = {None: theirs.encode, "query": theirs.encode_query, "document": theirs.encode_document}
    for role, encode in encoders.items():
        np.testing.assert_allclose(ours.embed(TEXTS, role), encode(TEXTS), atol=2e-5)


def test_given_prompts_replace_the_stored_ones(tmp_path):
    folder = str(saved_embedder(tmp_path / "model", prompts=PROMPTS))
    embedder = Embedder.load(folder, {"query": "w7 "})
    np.testing.assert_allclose(embedder.embed(["w9"], "query"), embedder.embed(["w7 w9"]), atol=1e-6)
    assert embedder.pooler.prompt("document") == PROMPTS["document"]


def test_a_module_that_is_not_known_is_refused_and_not_skipped(tmp_path):
    folder = saved_embedder(tmp_path / "model")
    listed = json.loads((folder / "modules.json").read_text())
    listed.append({"path": "2_LSTM", "type": "sentence_transformers.models.LSTM"})
    (folder / "modules.json").write_text(json.dumps(listed))
    with pytest.raises(RecipeError, match="2_LSTM"):
        Embedder.load(str(folder))
    (folder / "modules.json").write_text("[{")
    with pytest.raises(RecipeError, match="damaged"):
        Embedder.load(str(folder))
