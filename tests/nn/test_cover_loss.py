import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

from coverfit import CoverfitError
from coverfit.nn import CoverLoss

NORMAL = torch.distributions.Normal(0.0, 1.0)


def train(model, criterion, draw, steps, rate=0.03, scale=1.0):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        x, *rest = draw()
        optimizer.zero_grad()
        (criterion(model(x), *rest) * scale).backward()
        optimizer.step()
        schedule.step()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_small_batches_come_near_the_optimum_of_a_far_quantile():
    """Two kinds of rows with noise 1 and 3: the best pair of bounds comes from a search over one of them."""
    spreads = torch.tensor([1.0, 3.0])

    def draw():
        kind = torch.randint(2, (32,))
        return kind, torch.randn(32) * spreads[kind]

    model = nn.Embedding(2, 1)
    train(model, CoverLoss(nn.MSELoss(), cover=0.99), draw, 3000, rate=0.05)
    bounds = model.weight.detach().ravel()
    assert NORMAL.cdf(bounds / spreads).mean() == pytest.approx(0.99, abs=0.004)

    def loss_at_the_share(first, second):
        shifts = torch.linspace(-3, 9, 4001)[:, None]
        moved = torch.stack([first, second]) + shifts
        return moved[(NORMAL.cdf(moved / spreads).mean(1) >= 0.99).int().argmax()].square().mean()

    best = min(loss_at_the_share(torch.tensor(0.0), gap) for gap in torch.linspace(0, 6, 61))
    assert loss_at_the_share(*bounds) < 1.08 * best < 0.75 * loss_at_the_share(*torch.zeros(2))


@pytest.mark.parametrize(("side", "scale"), [("upper", 1.0), ("lower", 1024.0)])
def test_each_group_and_output_is_drawn_to_its_own_quantile(side, scale):
    def draw():
        group = torch.randint(2, (256,))
        return group, torch.randn(256, 2) * (1 + group[:, None]), group

    model = nn.Embedding(2, 2)
    train(model, CoverLoss(nn.L1Loss(), [0.9, 0.3], side=side, groups=2), draw, 600, scale=scale)
    expected = torch.outer(torch.tensor([1.0, 2.0]), NORMAL.icdf(torch.tensor([0.9, 0.3])))
    assert torch.allclose(model.weight, expected if side == "upper" else -expected, atol=0.15)


def test_the_shortest_interval_of_a_skewed_law_starts_at_its_mode():
    def draw():
        return torch.zeros(256, dtype=torch.long), torch.empty(256).exponential_()

    model = nn.Embedding(1, 2)
    train(model, CoverLoss("width", 0.8, side="both"), draw, 800)
    lower, upper = model.weight[0].tolist()
    # The shortest is [0, 1.61], and equal tails give [0.11, 2.30].
    assert lower < 0.08 and upper - lower < 1.9
    assert torch.tensor([-max(lower, 0), -upper]).exp().diff().neg() == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("label_shape", [(50,), (50, 1)])
def test_a_column_of_predictions_is_not_broadcast(label_shape):
    prediction, label = torch.randn(50), torch.randn(50)
    flat = CoverLoss(nn.MSELoss())(prediction, label)
    assert CoverLoss(nn.MSELoss())(prediction[:, None], label.reshape(label_shape)) == flat


def test_validation_leaves_the_state_alone_and_a_checkpoint_restores_it():
    criterion, prediction, label = CoverLoss("padding"), torch.randn(64, requires_grad=True), torch.randn(64)
    criterion(prediction, label).backward()
    restored = CoverLoss("padding")
    restored.load_state_dict(criterion.state_dict())
    with torch.no_grad():
        errors = prediction - label
        at_the_share = (errors - errors.sort().values[6]).relu().mean()
        assert torch.isclose(criterion(prediction - 5, label), at_the_share)
    assert (
        criterion(prediction, label) == restored(prediction, label) != CoverLoss("padding")(prediction, label)
    )


def test_evaluation_mode_does_not_change_the_gradient():
    prediction, label = torch.randn(64, requires_grad=True), torch.randn(64)
    slopes = [
        torch.autograd.grad(CoverLoss().train(mode)(prediction, label), prediction)[0]
        for mode in (True, False)
    ]
    assert torch.equal(*slopes)


def test_half_precision_predictions_train():
    prediction = torch.randn(64, dtype=torch.bfloat16, requires_grad=True)
    CoverLoss(nn.MSELoss())(prediction, torch.randn(64)).backward()
    assert prediction.grad.isfinite().all() and prediction.grad.any()


def test_a_step_reads_nothing_back_from_the_device():
    """A meta tensor has no values, so any host synchronisation would raise."""
    criterion = CoverLoss(nn.MSELoss(), groups=3)
    criterion(torch.randn(8, requires_grad=True), torch.randn(8), torch.arange(8) % 3).backward()
    prediction = torch.randn(8, device="meta", requires_grad=True)
    groups = torch.zeros(8, dtype=torch.long, device="meta")
    criterion(prediction, torch.randn(8, device="meta"), groups).backward()
    assert prediction.grad.is_meta


@pytest.mark.parametrize("side", ["upper", "both"])
def test_the_lines_that_a_gpu_runs_agree_with_those_on_the_cpu(monkeypatch, side):
    prediction = torch.randn(64, 2, requires_grad=True)
    label, groups = torch.randn(64, 2 if side == "upper" else 1), torch.arange(64) % 3
    gradients = []
    for devices in (("cpu",), ()):
        monkeypatch.setattr("coverfit.nn.running_offset._HOST_DEVICES", devices)
        criterion = CoverLoss(nn.MSELoss(), side=side, groups=3)
        gradients += [
            torch.autograd.grad(criterion(prediction, label, groups), prediction)[0] for _ in range(3)
        ]
    assert torch.allclose(torch.stack(gradients[:3]), torch.stack(gradients[3:]), atol=1e-6)


def test_a_copy_learns_on_its_own():
    criterion, prediction, label = CoverLoss(), torch.randn(64, requires_grad=True), torch.randn(64)
    criterion(prediction, label).backward()
    twin = copy.deepcopy(criterion)
    twin(prediction, label + 1).backward()
    assert not torch.equal(twin.running.statistics, criterion.running.statistics)
    criterion(prediction, label + 1).backward()
    assert torch.equal(twin.running.statistics, criterion.running.statistics)


def test_an_overflowing_batch_does_not_poison_the_state():
    criterion, prediction, label = CoverLoss(), torch.randn(64, requires_grad=True), torch.randn(64)
    (criterion(prediction, label) * torch.inf).backward()
    assert torch.autograd.grad(criterion(prediction, label), prediction)[0].isfinite().all()


def broken(prediction, label):
    return (prediction - label).log().mean()


def stepped(prediction, label):
    return (prediction > label).float().mean()


@pytest.mark.parametrize(
    ("criterion", "shape", "groups", "message"),
    [
        (CoverLoss(broken), (40,), None, r"broken\(\).*NaN"),
        (CoverLoss(stepped), (40,), None, r"stepped\(\) has no gradient"),
        (CoverLoss(), (40, 3), None, "do not fit"),
        (CoverLoss(side="both"), (40,), None, "axis 1"),
        (CoverLoss(), (40,), torch.zeros(40).long(), "groups=<their number>"),
        (CoverLoss(groups=2), (40,), torch.arange(40), "0 to 1"),
    ],
)
def test_misuse_is_named(criterion, shape, groups, message):
    with pytest.raises(CoverfitError, match=message):
        criterion(torch.randn(shape, requires_grad=True), torch.randn(40), groups)


def test_importing_the_layer_loads_no_table_or_tree_library():
    code = (
        "import sys, coverfit.nn; print({'lightgbm', 'polars', 'sklearn', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
