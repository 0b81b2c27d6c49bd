import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, TensorDataset, WeightedRandomSampler

from coverfit import CoverfitError, InfeasibleError, TooFewRowsError
from coverfit.nn import alternate, calibrate


@pytest.fixture
def rows():
    torch.manual_seed(0)
    x = torch.randn(203, 3)
    return x, x.sum(1) + torch.randn(203)


def network(outputs=1):
    return nn.Sequential(
        nn.Linear(3, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.ReLU(), nn.Linear(64, outputs)
    )


def test_the_count_holds_at_any_batch_size_and_the_model_is_left_as_it_came(rows):
    x, y = rows
    model = network()
    model[2].eval()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    loader = DataLoader(TensorDataset(x, y), 50, shuffle=True, drop_last=True)
    bound = calibrate(model, loader, count=120, holds_on="training").train()
    assert (bound.certificate.rows, bound.certificate.covered) == (203, 120)
    for size in (1, 7, 203):
        assert (torch.cat([bound(part) for part in x.split(size)]) >= y).sum() == 120
    assert [layer.training for layer in model] == [True, True, False, True, True]
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


def test_new_rows_take_the_conformal_rank(rows):
    x, y = rows
    bound = calibrate(nn.Linear(3, 1), [(x[:74], y[:74, None])], cover=0.68)
    assert bound(x).shape == (203, 1)
    assert (bound(x[:74]) >= y[:74, None]).sum() == bound.certificate.required == 51


def test_each_output_and_group_has_its_own_count(rows):
    x, y = rows
    labels, groups = torch.stack([y, -5 * y], 1), (torch.arange(203) < 100).long()
    bound = calibrate(
        network(2), [(x, labels, groups)], [0.9, 0.25], side="lower", holds_on="training", groups=2
    )
    covered = bound(x, groups) <= labels
    assert [covered[groups == group].sum(0).tolist() for group in (0, 1)] == [[93, 26], [90, 25]]
    assert [certificate.covered for certificate in bound.certificates] == [183, 51]
    assert bound(x, groups + 7).isfinite().all()


def test_intervals_for_several_shares_nest_in_the_order_given(rows):
    x, y = rows
    model = nn.Sequential(network(4), nn.Unflatten(1, (2, 2)))
    bound = calibrate(model, [(x, y)], [0.9, 0.5], side="both", holds_on="training")
    lower, upper = bound(x).unbind(1)
    assert ((lower <= y[:, None]) & (y[:, None] <= upper)).sum(0).tolist() == [183, 102]
    lower, upper = bound(100 * x).unbind(1)
    assert (torch.stack([lower[:, 0], lower[:, 1], upper[:, 1], upper[:, 0]]).diff(dim=0) >= 0).all()


def test_a_state_dict_carries_the_offset_and_the_certificate(rows):
    x, y = rows
    first, second = (calibrate(network(), [(x, y)], cover) for cover in (0.9, 0.5))
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(x), second(x)) and first.certificate == second.certificate


def test_a_module_that_casts_its_input_is_counted_in_its_own_precision(rows):
    class Casting(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs["pixels"].float())

    x, y = rows
    bound = calibrate(Casting(3, 1), [({"pixels": x}, y)], count=77, holds_on="training", loss=nn.MSELoss())
    assert (torch.cat([bound({"pixels": row}) for row in x.split(1)]) >= y).sum() == 77


def test_loaders_that_cannot_be_counted_are_refused(rows):
    x, y = rows
    with pytest.raises(TooFewRowsError, match="at least 9"):
        calibrate(network(), [(x[:6], y[:6])])
    with pytest.raises(TooFewRowsError, match="no rows"):
        calibrate(network(), [])
    with pytest.raises(CoverfitError, match=r"\[\(inputs, labels\)\]"):
        calibrate(network(), (x, y))
    with pytest.raises(CoverfitError, match="missing or infinite"):
        calibrate(network(), [(x, y / 0)])
    with pytest.raises(CoverfitError, match="repeats"):
        calibrate(
            network(), DataLoader(TensorDataset(x, y), 8, sampler=WeightedRandomSampler([1] * 203, 203))
        )


@pytest.mark.parametrize(("side", "count"), [("upper", 180), ("upper", 20), ("lower", 150)])
def test_alternation_ends_at_its_best_feasible_point(rows, side, count):
    x, y = rows
    model = nn.Linear(3, 1).eval()
    result = alternate(
        model, nn.MSELoss(), [(x, y)], count, side=side, tolerance=0, steps=60, rounds=8, learning_rate=0.05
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


def test_alternation_raises_when_no_point_is_feasible():
    tied = [(torch.ones(10, 1), torch.ones(10))]
    with pytest.raises(InfeasibleError, match="No round covered 5"):
        alternate(nn.Linear(1, 1), "squared", tied, count=5, steps=2, rounds=2, max_iterations=10)


def test_casts_and_autocast_do_not_move_the_count(rows):
    x, y = rows
    labels = (y.double() + 1.7e9).tolist()
    with torch.autocast("cpu"), torch.inference_mode():
        bound = calibrate(network(), [(x, labels)], count=99, holds_on="training", loss=nn.MSELoss())
    assert (nn.Sequential(bound).half()(x).numpy() >= labels).sum() == 99


def test_a_module_that_keeps_an_activation_can_be_copied(rows):
    x, y = rows
    model = nn.Linear(3, 1)
    model.last = model(x)
    assert calibrate(model, [(x, y)]).certificate.covered == 184


def test_a_sampler_of_batches_loses_no_rows(rows):
    sampler = BatchSampler(range(203), 32, drop_last=True)
    loader = DataLoader(TensorDataset(*rows), batch_size=None, sampler=sampler)
    assert calibrate(network(), loader).certificate.rows == 203


def test_a_module_that_depends_on_its_batch_is_refused(rows):
    model = nn.Sequential(nn.BatchNorm1d(3, track_running_stats=False), nn.Linear(3, 1))
    with pytest.raises(CoverfitError, match="rest of the batch"):
        calibrate(model, [rows])
