import pytest
import torch
from torch import nn

from coverfit import CoverfitError, InfeasibleError
from coverfit.nn import alternate
from coverfit.nn.projections import Measure, Problem
from coverfit.promise.promise import Promise


@pytest.mark.parametrize("projection", ["nearest", "mean"])
@pytest.mark.parametrize(("side", "count"), [("upper", 180), ("upper", 20), ("lower", 150)])
def test_it_ends_at_its_best_feasible_point(rows, side, count, projection):
    x, y = rows
    model = nn.Linear(3, 1).eval()
    result = alternate(
        model,
        nn.MSELoss(),
        [(x, y)],
        count,
        side=side,
        projection=projection,
        tolerance=0,
        steps=30,
        rounds=8,
        learning_rate=0.05,
    )
    errors = model(x).detach().ravel() - y
    assert (errors >= 0 if side == "upper" else errors <= 0).sum() == result.covered == count
    assert errors.square().mean() == pytest.approx(result.loss)
    assert result.loss == min(entry.loss for entry in result.history if entry.feasible)
    assert not model.training
    design = torch.cat([x, torch.ones(len(x), 1)], 1)
    line = (design @ torch.linalg.lstsq(design, y[:, None]).solution).ravel() - y
    shift = line.sort(descending=side == "upper").values[count - 1]
    assert line.square().mean() < result.loss < 1.2 * (line - shift).square().mean()


@pytest.mark.parametrize(("kind", "rate"), [(torch.optim.SGD, 0.1), (torch.optim.AdamW, 0.05)])
def test_the_nearest_projection_finds_the_optimum_that_a_shift_misses(kind, rate):
    """Two kinds of rows with noise 1 and 4: the best pair of bounds comes from a search over their gap."""
    noisy = torch.arange(600) % 2
    labels = torch.randn(600) * (1 + 3 * noisy)
    needs = labels - torch.linspace(0, 5, 201)[:, None] * noisy
    losses = (needs.kthvalue(570).values[:, None] - needs).square().mean(1)
    model = nn.Embedding(2, 1)
    optimizer = kind(model.parameters(), rate)
    result = alternate(
        model, "squared", [(noisy, labels)], 570, optimizer=optimizer, tolerance=0, rounds=60, first_steps=50
    )
    assert result.loss < 1.02 * losses.min() < 0.85 * losses[0]
    assert optimizer.param_groups[0]["lr"] == rate


@pytest.mark.parametrize(("batches", "own", "first"), [(1, False, 0.03), (2, False, 0.01), (1, True, 0.01)])
def test_the_first_rate_climbs_only_for_the_default_optimiser_on_one_batch(rows, batches, own, first):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.01) if own else None
    loader = list(zip(*(column.chunk(batches) for column in rows), strict=True))
    result = alternate(model, "squared", loader, 180, optimizer=optimizer, rounds=2, first_steps=301)
    assert [entry.learning_rate for entry in result.history] == pytest.approx([first, 0.005])


def test_every_row_can_be_covered(rows):
    assert alternate(nn.Linear(3, 1), "squared", [rows], 203, tolerance=0, steps=5, rounds=5).covered == 203


@pytest.mark.parametrize("projection", ["nearest", "mean"])
def test_it_raises_when_no_point_is_feasible(projection):
    tied = [(torch.ones(10, 1), torch.ones(10))]
    with pytest.raises(InfeasibleError, match="No round covered 5"):
        alternate(
            nn.Linear(1, 1), "squared", tied, 5, projection=projection, steps=2, rounds=2, max_iterations=10
        )


def test_equal_rows_that_rounding_splits_do_not_keep_the_count():
    problem = Problem(
        nn.Linear(1, 1),
        "squared",
        [(torch.ones(4, 1), torch.ones(4))],
        Promise.of(None, 2, "upper", "training"),
        0,
    )
    assert problem.keeps_count(Measure(torch.tensor([-1, -0.01, 0.01, 1]), 0))
    assert not problem.keeps_count(Measure(torch.tensor([-1, -6e-8, 6e-8, 1]), 0))


def test_the_optimiser_of_another_model_is_refused(rows):
    with pytest.raises(CoverfitError, match="this model's parameters"):
        alternate(
            nn.Linear(3, 1), "squared", [rows], 9, optimizer=torch.optim.SGD(nn.Linear(3, 1).parameters())
        )
