import pytest
import torch

from mlm_recipe.collation.packing import DocumentSequences
from mlm_recipe.collation.template import Template
from mlm_recipe.config.loading import load_recipe
from mlm_recipe.optim.lamb import Lamb
from mlm_recipe.optim.muon import MuonWithAdamW, orthogonalise
from mlm_recipe.optim.schedules import rate_factor
from mlm_recipe.planning.budget import Budget
from tests.helpers import numbered_store

ADAM = {"lr": 0.01, "betas": (0.9, 0.98), "eps": 1e-8}


def movement(make_optimizer, shape):
    torch.manual_seed(0)
    parameters = [torch.nn.Parameter(torch.randn(shape)) for _ in range(2)]
    start, optimizer = torch.stack(parameters).detach(), make_optimizer(parameters)
    for _ in range(4):
        for parameter in parameters:
            parameter.grad = torch.randn(shape)
        optimizer.step()
    return torch.stack(parameters).detach() - start


def test_lamb_on_a_worked_example():
    # Adam's first step is the gradient's sign, (1, -1). With decay: (1.3, -0.6), of norm 1.4318.
    # The weights have norm 5, so they move by 0.1 x 5 along that direction.
    weights = torch.nn.Parameter(torch.tensor([3.0, 4.0]))
    weights.grad = torch.tensor([0.5, -2.0])
    Lamb([{"params": [weights], "weight_decay": 0.1}], 0.1, (0.9, 0.999), 1e-12).step()
    assert weights.tolist() == pytest.approx([2.54602, 4.20953], abs=1e-4)


@pytest.mark.parametrize(
    "ours",
    [
        lambda p: Lamb([{"params": p, "adapt": False, "weight_decay": 0.1}], **ADAM),
        lambda p: MuonWithAdamW([{"params": p, "weight_decay": 0.1}], **ADAM, dtype=torch.float32),
    ],
)
def test_the_adam_parts_equal_torchs(ours):
    expected = movement(lambda p: torch.optim.AdamW(p, weight_decay=0.1, **ADAM), (7,))
    torch.testing.assert_close(movement(ours, (7,)), expected)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_moves_as_torchs_does(shape):
    ours = movement(
        lambda p: MuonWithAdamW(
            [{"params": p, "muon": True, "weight_decay": 0.1}], **ADAM, dtype=torch.float32
        ),
        shape,
    )
    expected = movement(lambda p: torch.optim.Muon(p, lr=0.01, momentum=0.9, weight_decay=0.1), shape)
    assert (ours - expected).norm() < 0.25 * expected.norm()  # both orthogonalise only roughly


def test_orthogonalising_keeps_directions_and_evens_out_sizes():
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(24, 40), full_matrices=False)
    result = orthogonalise((left * torch.logspace(0, -1.3, 24) @ right)[None])[0]
    sizes = left.T @ result @ right.T
    torch.testing.assert_close(sizes, sizes.diag().diag(), atol=1e-3, rtol=0)
    assert sizes.diag().min() > 0.72 and sizes.diag().max() < 1.28


def schedule(**keys):
    recipe = load_recipe(global_batch_size=4, **keys)
    budget = Budget(
        recipe, {128: DocumentSequences(numbered_store([[1000]]), Template(0, [2], [], [3]), 12, True)}, 0.0
    )
    return budget, rate_factor(recipe, budget)


@pytest.mark.parametrize("budget", [{"max_steps": 100}, {"max_tokens": 4000}, {"num_train_epochs": 4}])
def test_warm_up_hold_and_decay_over_any_budget_of_steps(budget):
    spent, factor = schedule(**budget, warmup_steps=0.1, decay_steps=0.5)
    assert spent.max_steps == 100
    assert [factor(step) for step in (0, 5, 10, 50, 75, 100)] == pytest.approx([0, 0.5, 1, 1, 0.5, 0])


def test_a_schedule_follows_the_clock_from_the_first_step():
    budget, factor = schedule(max_seconds=110, warmup_steps=0.1, decay_steps=0.5)
    found = []
    for seconds in (10, 15, 40, 85, 111):
        budget.resume(seconds, setup_seconds=10)
        found.append(factor(7))
    assert found == pytest.approx([0, 0.5, 1, 0.5, 0], abs=1e-3)
    budget, factor = schedule(max_seconds=110, warmup_steps=20)
    assert [factor(step) for step in (0, 5, 20, 30)] == [0, 0.25, 1, 1]
