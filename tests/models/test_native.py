"""The C kernels, against PyTorch's own operations in fp64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from mlm_recipe.models.kernels import native
from mlm_recipe.training.fast_paths import take_fast_paths
from tests.models.test_fast_paths import error, model_and_batch, results

pytestmark = pytest.mark.skipif(not native.can_build(), reason="needs Linux and a C compiler")
DTYPES = st.sampled_from([torch.float32, torch.bfloat16])
WIDE = {"hidden_size": 64, "intermediate_size": 48, "initializer_range": 0.1}


def assert_same(ours, theirs, *inputs):
    """In their values, and in the gradient of each input."""
    found, tolerance = [], 1e-5 if inputs[0].dtype == torch.float32 else 1e-2
    for function, dtype in ((ours, None), (theirs, torch.float64)):
        leaves = [each.to(dtype).detach().requires_grad_() for each in inputs]
        output = function(*leaves)
        slopes = (
            (0.5 + torch.arange(output.numel()).sin()).view_as(output).to(inputs[0].dtype).to(output.dtype)
        )
        found.append([output, *torch.autograd.grad(output, leaves, slopes)])
    for own, exact in zip(*found, strict=True):
        assert (own - exact).norm() <= tolerance * exact.norm()


@given(st.integers(1, 150), st.sampled_from([16, 48, 128]), DTYPES)
def test_norm(rows, width, dtype):
    torch.manual_seed(rows)
    assert_same(
        lambda values, gain, bias: native.Norm.apply(values, gain, bias, 1e-5),
        lambda values, gain, bias: functional.layer_norm(values, [width], gain, bias, 1e-5),
        (3 * torch.randn(rows, width) + 2).to(dtype),
        *torch.randn(2, width),
    )


@given(st.integers(1, 20), st.sampled_from([16, 48]), st.sampled_from([0.1, 2.0, 50.0]), DTYPES)
def test_gate(rows, width, size, dtype):
    torch.manual_seed(rows)
    joint = (size * torch.randn(2, rows, 2 * width)).to(dtype)
    assert_same(native.Gate.apply, lambda x: functional.gelu(x[..., :width]) * x[..., width:], joint)


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 25)), min_size=1, max_size=4),
    st.sampled_from([0, 1, 16, 1000]),
    st.sampled_from([32, 64, 96]),
    DTYPES,
)
def test_attention_sees_its_own_document_within_reach(runs, reach, size, dtype):
    ids = torch.tensor([document for document, length in runs for _ in range(length)])
    ids, places = torch.stack([ids, ids.flip(0)]), torch.arange(len(ids))
    torch.manual_seed(len(places))
    angles = (places[:, None] * torch.rand(size // 2)).repeat(1, 2)
    cos, sin = angles.cos(), angles.sin()

    def plain(joint):
        query, key, value = joint.unflatten(2, (3, 2, size)).permute(2, 0, 3, 1, 4)
        query, key = (
            x * cos + torch.cat([-x[..., size // 2 :], x[..., : size // 2]], -1) * sin for x in (query, key)
        )
        is_seen = (ids[:, None, :, None] == ids[:, None, None]) & ((places[:, None] - places).abs() <= reach)
        return functional.scaled_dot_product_attention(query, key, value, is_seen).transpose(1, 2).flatten(2)

    joint = (1.5 * torch.randn(*ids.shape, 6 * size)).to(dtype)
    assert_same(lambda x: native.Attention.apply(x, native.Documents(ids, reach), cos, sin), plain, joint)


@given(st.integers(1, 20), st.sampled_from([64, 192]), st.sampled_from([1.0, 80.0]), DTYPES)
def test_cross_entropy(rows, width, size, dtype):
    torch.manual_seed(rows)
    logits, labels = (size * torch.randn(rows, width)).to(dtype), torch.randint(width, (rows,))
    logits[0, labels[0]] = 6 * size
    exact = logits.double().requires_grad_()
    wanted = functional.cross_entropy(exact, labels, reduction="none")
    losses, is_correct, grad = native.score(logits.clone(), labels[:, None])
    torch.testing.assert_close(losses.double(), wanted.detach(), atol=1e-4, rtol=1e-5)
    assert (grad - torch.autograd.grad(wanted.sum(), exact)[0]).abs().max() < 5e-3
    assert torch.equal(is_correct, (exact >= exact.gather(1, labels[:, None])).sum(1) == 1)
    with pytest.raises(IndexError):
        native.score(logits, labels[:, None] + width)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_is_not_finite_stays_so(dtype):
    values = torch.randn(1, 16, 96).to(dtype)
    values[0, 3, 0] = torch.nan
    documents, angles = native.Documents(torch.ones(1, 16), 16), torch.ones(16, 32)
    outputs = [
        native.Norm.apply(values, torch.ones(96), None, 1e-5),
        native.Gate.apply(values),
        native.Attention.apply(values, documents, angles, angles),
        native.score(values[0].clone(), torch.ones(16, 1, dtype=torch.long))[0][None],
    ]
    assert [bool(each[0, 3].isnan().any()) for each in outputs] == [True] * 4


@pytest.mark.parametrize("model_type", ["modernbert", "bert", "gpt2"])
def test_a_model_computes_the_same_on_any_number_of_threads(tokenizer, model_type):
    model, batch = model_and_batch(tokenizer, model_type, 100, **WIDE)
    plain, paths = results(model, batch, ()), {"attention", "loss", "last_layer", "native"}
    fast = results(model, batch, paths)
    assert "native" in model.paths_in_use and 0 < error(fast, plain) < 1e-4
    usual = error(results(model, batch, (), torch.bfloat16), plain)
    assert error(results(model, batch, paths | {"bf16_activations"}, torch.bfloat16), plain) < 2 * usual
    torch.set_num_threads(3)
    try:
        assert error(results(model, batch, paths), fast) < 1e-5
    finally:
        torch.set_num_threads(1)


def test_a_compiler_that_fails_costs_only_speed(tokenizer, monkeypatch, caplog):
    model, _ = model_and_batch(tokenizer, "modernbert", **WIDE)
    monkeypatch.setattr(native, "COMPILER", [*native.COMPILER, "--no-such-flag"])
    monkeypatch.setattr(native, "_library", native._library.__wrapped__)
    take_fast_paths(model, {"attention", "loss", "native"}, "fp32", 64)
    [message] = caplog.messages
    assert model.paths_in_use == {"attention", "loss"} and "'native'" in message and "no-such-flag" in message
