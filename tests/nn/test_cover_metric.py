import math

import pytest
import torch
from torch import nn

from coverfit import CoverfitError, TooFewRowsError
from coverfit.nn import CoverMetric


def measured(metric, size, *columns, **named):
    metric.reset()
    for rows in torch.arange(len(columns[0])).split(size):
        metric.update(*(each[rows] for each in columns), **{name: each[rows] for name, each in named.items()})
    return metric.compute()


@pytest.mark.parametrize("over", ["each", "pooled", "joint"])
def test_one_value_at_any_batch_size_and_level(over):
    prediction, label, mask = torch.randn(100, 3), torch.randn(100, 3), torch.rand(100, 3) < 0.8
    mask[:, 0] = True
    needs = (label - prediction).masked_fill(~mask, torch.nan)
    counts = {"each": needs.T, "pooled": needs.reshape(1, -1), "joint": needs.nan_to_num(-9).amax(1)[None]}[
        over
    ]
    real = [each[each.isfinite()] for each in counts]
    offsets = torch.stack([each.kthvalue(math.ceil(len(each) * 3 / 4)).values for each in real])
    expected = (offsets - needs).square().nanmean().item(), (torch.cat(real) <= 0).float().mean().item()
    metric, padded = CoverMetric(nn.MSELoss(), 0.75, over=over), label.masked_fill(~mask, torch.nan)
    for size in (1, 8, 512):
        assert measured(metric, size, prediction, padded, mask=mask) == pytest.approx(expected, rel=1e-5)
    assert measured(metric, 8, prediction - 50, padded, mask=mask) == pytest.approx(
        (expected[0], 0), rel=1e-4
    )


def test_each_group_gets_its_own_offset():
    group = torch.arange(200) % 2
    label = torch.randn(200) * (1 + 3 * group)
    widths = [2 * label[group == each].abs().kthvalue(90).values for each in (0, 1)]
    found = measured(CoverMetric("width", side="both", groups=2), 7, torch.zeros(200, 2), label, group)
    assert found.loss == pytest.approx(sum(widths).item() / 2)


def test_a_loss_with_a_domain_has_a_value():
    found = measured(CoverMetric(nn.BCELoss()), 16, torch.rand(64), torch.rand(64))
    assert 0 < found.loss < 10


def test_a_diverged_model_gives_nan_and_missing_rows_are_refused():
    metric = CoverMetric()
    with pytest.raises(TooFewRowsError):
        metric.compute()
    with pytest.raises(CoverfitError, match="mask"):
        metric.update(torch.zeros(2), torch.full((2,), torch.nan))
    assert math.isnan(measured(metric, 4, torch.full((8,), torch.nan), torch.zeros(8)).loss)
