from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from coverfit import CoverfitError, TooFewRowsError
from coverfit.nn import calibrate, processes
from coverfit.nn.loaders import each_row_once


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


def test_lightnings_wrapper_round_a_subset_counts_that_subset():
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

    def counted(sampler, rank):
        loader = DataLoader(rows, 64, sampler=DistributedSamplerWrapper(sampler, num_replicas=2, rank=rank))
        seen = []
        calibrate(
            nn.Linear(1, 1),
            loader,
            predict=lambda model, batch: seen.extend(batch[1].tolist()) or (model(batch[0]), batch[1]),
        )
        return set(seen)

    rows = TensorDataset(torch.zeros(700, 1), torch.arange(700.0))
    first, second = (counted(SubsetRandomSampler(range(400, 601)), rank) for rank in (0, 1))
    assert first | second == set(range(400, 601)) and not first & second
    with pytest.raises(CoverfitError, match="repeats"):
        counted(WeightedRandomSampler([1] * 700, 700), 0)


@pytest.mark.parametrize("shuffle", [False, True])
def test_accelerates_padding_is_not_counted(rows, shuffle):
    from accelerate.data_loader import prepare_data_loader

    loader = DataLoader(TensorDataset(*rows), 64, shuffle=shuffle)
    shards = [prepare_data_loader(loader, num_processes=2, process_index=rank) for rank in (0, 1)]
    counted = torch.cat([labels for shard in shards for _, labels in each_row_once(shard)])
    assert torch.equal(counted.sort().values, rows[1].sort().values)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(130.0)[:, None, None].expand(-1, 2, 1).unbind())


def test_workers_do_not_repeat_the_rows_of_a_stream():
    loader = DataLoader(Stream(), 64, num_workers=2, collate_fn=lambda rows: torch.stack(rows).unbind(1))
    assert calibrate(nn.Identity(), loader).certificate.rows == 130


def sequences(rows, length, padding=torch.nan):
    """Labels whose noise grows along the sequence, padded after a random length."""
    x = torch.randn(rows, length)
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
    labels = x + torch.randn(rows, length) * torch.linspace(1, 3, length)
    return {"inputs": x, "labels": labels.masked_fill(~mask, padding), "mask": mask}


@pytest.mark.parametrize("padding", [torch.nan, -100])
def test_masked_labels_are_not_counted(padding):
    batch = sequences(300, 5, padding)
    bound = calibrate(nn.Identity(), [batch])
    for step, (needs, real) in enumerate(
        zip((batch["labels"] - batch["inputs"]).T, batch["mask"].T, strict=True)
    ):
        rank = -(-9 * (int(real.sum()) + 1) // 10)
        assert bound.offset[step].item() == pytest.approx(needs[real].kthvalue(rank).values.item(), abs=1e-5)
        assert bound.certificates[step].rows == real.sum()
    with pytest.raises(CoverfitError, match="give a mask"):
        calibrate(nn.Identity(), [(batch["inputs"], batch["labels"])])
    with pytest.raises(TooFewRowsError, match=r"Output \d.*pooled"):
        calibrate(nn.Identity(), [sequences(12, 5)])


def test_real_labels_of_minus_100_are_counted():
    returns = (60 * torch.randn(200)).clamp_min(-100)
    assert calibrate(nn.Identity(), [(torch.zeros(200), returns)]).certificate.rows == 200


@pytest.mark.parametrize("side", ["upper", "lower", "both"])
@pytest.mark.parametrize("over", ["pooled", "joint"])
def test_one_count_over_batches_of_any_length(over, side):
    def model(module, batch):
        x = batch["inputs"]
        return torch.stack([x - 1, x + 1], 1) if side == "both" else x[:, :, None], batch["labels"]

    batches = [sequences(40, length) for length in (3, 7, 4)]
    bound = calibrate(
        nn.Identity(), batches, count=77, holds_on="training", side=side, over=over, predict=model
    )
    covered = 0
    for batch in batches:
        bounds, labels = bound(batch), batch["labels"]
        lower, upper = {"upper": (-torch.inf, bounds), "lower": (bounds, torch.inf)}.get(
            side
        ) or bounds.unbind(1)
        inside = (lower <= labels) & (labels <= upper)
        covered += inside.sum() if over == "pooled" else (inside | ~batch["mask"]).all(1).sum()
    assert covered == bound.certificate.covered == 77


def test_pooled_cells_that_miss_together_get_the_rank_of_their_rows():
    """Each image's pixels share one error, so 19 images are worth 19 rows, and 8 are too few."""
    errors = torch.randn(19, 1, 1)
    labels = errors + 1e-4 * torch.randn(19, 4, 4)
    bound = calibrate(nn.Identity(), [(torch.zeros(19, 4, 4), labels)], over="pooled")
    assert (bound(torch.zeros(19, 4, 4)) >= labels).sum() == bound.certificate.covered == 18 * 16
    assert bound.certificate.rows == 19 * 16
    with pytest.raises(TooFewRowsError, match="9 full rows"):
        calibrate(nn.Identity(), [(torch.zeros(8, 4, 4), labels[:8])], over="pooled")
    with pytest.raises(CoverfitError, match="independent"):
        calibrate(nn.Identity(), [(labels, labels)], over="pooled", confidence=0.9)


@pytest.mark.parametrize("over", ["each", "pooled", "joint"])
def test_weights_and_groups_decide_the_share(over):
    group = torch.arange(600) % 2
    labels, weight = torch.randn(600, 3) * (1 + group[:, None]), torch.rand(600)
    weight[labels[:, 0] > 0] *= 4
    batch = {"inputs": torch.zeros(600, 3), "labels": labels, "weight": weight, "group": group}
    covered = calibrate(nn.Identity(), [batch], 0.8, over=over, groups=2)(batch["inputs"], group) >= labels
    covered = {"each": covered, "pooled": covered.float().mean(1, True), "joint": covered.all(1, True)}[over]
    for own in (weight * (group == 0), weight * (group == 1)):
        shares = own @ covered.float() / own.sum()
        assert ((shares > 0.8) & (shares < 0.825)).all()


def test_predict_serves_a_module_of_any_signature(rows):
    class Two(nn.Linear):
        def forward(self, first, *, second):
            return {"value": super().forward(first) + second}

    def predict(module, batch):
        return module(batch["x"], second=batch["z"])["value"], batch.get("y")

    x, y = rows
    inputs = {"x": x, "z": x[:, :1]}
    labels = y.double() + 1.7e9
    bound = calibrate(Two(3, 1), [inputs | {"y": labels}], count=99, holds_on="training", predict=predict)
    assert (bound(inputs) >= labels).sum() == bound.certificate.covered == 99
    assert torch.equal(bound.finish(bound.model(x.double(), second=x[:, :1])["value"]), bound(inputs))
    with pytest.raises(CoverfitError, match="keys inputs, labels, weights"):
        calibrate(nn.Linear(3, 1), [{"inputs": x, "labels": y, "weights": y}])


def test_a_copy_that_would_follow_further_training_is_refused(rows):
    model = nn.Linear(3, 1)
    model.forward = lambda inputs: nn.Linear.forward(model, inputs)
    with pytest.raises(CoverfitError, match="outside itself"):
        calibrate(model, [rows])


def test_nothing_is_cast_to_float64_before_it_reaches_the_cpu(rows):
    """Apple's GPU has no float64. A tensor subclass stands in for it."""

    class Narrow(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.Tensor.double or any(each is torch.float64 for each in args):
                raise TypeError("no float64")
            result = super().__torch_function__(function, types, args, kwargs)
            leaves = function is torch.Tensor.cpu or (
                function is torch.Tensor.to and args[1:] == (torch.device("cpu"),)
            )
            return result.as_subclass(torch.Tensor) if leaves else result

    class OnDevice(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs.float()).as_subclass(Narrow)

    x, y = rows
    bound = calibrate(OnDevice(3, 1), [(x, y.as_subclass(Narrow))], count=99, holds_on="training")
    assert (bound(x) >= y).sum() == 99


@pytest.mark.parametrize(("backends", "carrier"), [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu")])
def test_counts_travel_on_a_device_that_the_group_serves(backends, carrier):
    with mock.patch("torch.distributed.get_backend_config", return_value=backends):
        assert processes._carrier(torch.device("cpu")).type == carrier


def demand(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    means = 10 * torch.rand(rows, 2, generator=generator, dtype=torch.float64)
    return means, torch.poisson(means, generator=generator)


@pytest.mark.parametrize("over", ["each", "pooled"])
def test_a_fill_rate_is_met_by_the_least_offset(over):
    def met(bounds, labels):
        return torch.minimum(bounds, labels).sum(axes) / labels.sum(axes)

    (means, labels), axes = demand(2000, 0), 0 if over == "each" else (0, 1)
    exact = calibrate(nn.Identity(), [(means, labels)], fill_rate=0.95, over=over, holds_on="training")
    assert (met(exact(means), labels) >= 0.95).all() and (met(exact(means) - 0.001, labels) < 0.95).all()
    bound, (means, labels) = (
        calibrate(nn.Identity(), [(means, labels)], fill_rate=0.95, over=over),
        demand(50_000, 1),
    )
    assert (met(bound(means), labels) - 0.95).abs().max() < 0.01
    assert "95% of the demand" in bound.certificates[0].statement
    assert bound(means - 100).min() == 0


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"cover": 0.9}, "two different promises"),
        ({"side": "both"}, "upper bound"),
        ({"confidence": 0.9}, "no count of rows"),
        ({"over": "joint"}, "counts units"),
        ({"loss": "squared"}, "Leave loss out"),
        ({}, "none may be negative"),
    ],
)
def test_a_fill_rate_without_a_meaning_is_refused(arguments, reason):
    means, labels = demand(100, 0)
    with pytest.raises(CoverfitError, match=reason):
        calibrate(nn.Identity(), [(means, labels - 1)], fill_rate=0.95, **arguments)
