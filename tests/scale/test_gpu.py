"""What only a card can show."""

from contextlib import contextmanager
from functools import cache

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

import coverfit
from coverfit.fitting import settings
from coverfit.nn import Bound, CoverLoss, CoverMetric, alternate, calibrate

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

GPU = "cuda"
STEPS, BATCH = 300, 512
# The loss, the promise, the network's outputs, and whether rows have weights.
TRAININGS = {
    "one bound": (nn.MSELoss(), {"cover": 0.9}, 1, False),
    "groups and weights": ("padding", {"cover": 0.8, "groups": 2}, 1, True),
    "interval": ("width", {"cover": 0.8, "side": "both"}, 2, False),
    "shares": ("pinball", {"cover": [0.5, 0.9]}, 2, False),
}


def draw(rows):
    """Inputs, labels, groups and weights. The noise grows with the second input, and with the group."""
    x = torch.rand(rows, 3, device=GPU) * 2 - 1
    groups = (x[:, 2] > 0).long()
    noise = (0.5 + 0.3 * x[:, 1] + 0.3 * groups) * torch.randn(rows, device=GPU)
    return x, x[:, 0] + noise, groups, 0.5 + torch.rand(rows, device=GPU)


class Training(nn.Module):
    """A network with its criterion, as `make_graphed_callables` takes them."""

    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.loss, self.promise, outputs, self.weighted = TRAININGS[name]
        self.network = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, outputs)).to(GPU)
        self.criterion = CoverLoss(self.loss, **self.promise)
        self.batches = [draw(BATCH) for _ in range(STEPS)]
        self.new = draw(50_000)

    def scored(self, by, x, y, groups, weight):
        groups = groups if "groups" in self.promise else None
        return by(self.network(x), y, groups, weight=weight if self.weighted else None)

    def forward(self, *batch):
        return self.scored(self.criterion, *batch)

    def validated(self):
        metric = CoverMetric(self.loss, **self.promise)
        self.scored(metric.update, *self.new)
        return metric.compute()


def trained(name, dtype=None, capture=None, forward=lambda training, batch: training):
    training = Training(name)
    rate, batch = torch.tensor(0.02, device=GPU), [part.clone() for part in training.batches[0]]
    optimizer = torch.optim.Adam(training.parameters(), rate, fused=True, capturable=capture is not None)
    # The first steps overflow at this scale.
    scaler = torch.amp.GradScaler(GPU, init_scale=2.0**30, enabled=dtype == torch.float16)
    loss_of = forward(training, batch)

    def step():
        optimizer.zero_grad()
        with torch.autocast(GPU, dtype, enabled=dtype is not None, cache_enabled=False):
            loss = loss_of(*batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    repeated = capture(step) if capture else step
    for done, rows in enumerate(training.batches):
        rate.fill_(0.02 * (1 - done / STEPS))
        torch._foreach_copy_(batch, rows)
        repeated()
    assert scaler.get_scale() < 2.0**30
    return training


@cache
def eager_loss(name):
    return trained(name).validated().loss


@pytest.mark.parametrize("way", ["float32", "bfloat16", "float16", "graph", "bfloat16 graph", "callable"])
@pytest.mark.parametrize("name", TRAININGS)
def test_training_reaches_the_share_and_the_loss_of_eager_float32(ranks, name, way):
    options = {
        "float32": {},
        "bfloat16": {"dtype": torch.bfloat16},
        "float16": {"dtype": torch.float16},
        "graph": {"capture": ranks["captured"]},
        "bfloat16 graph": {"dtype": torch.bfloat16, "capture": ranks["captured"]},
        "callable": {"forward": lambda module, batch: torch.cuda.make_graphed_callables(module, (*batch,))},
    }
    training = trained(name, **options[way])
    found = training.validated()
    assert found.coverage == pytest.approx(np.mean(training.promise["cover"]), abs=0.03)
    assert found.loss == pytest.approx(eager_loss(name), rel=0.02)
    # The last statistic is the weight so far, which stands still if a replay skips the update.
    assert 0.97 < training.criterion.running.statistics[-1, :, 0].sum() / (STEPS * BATCH) < 1.03


@pytest.mark.parametrize("name", TRAININGS)
def test_a_replay_gives_the_gradient_of_an_eager_step_also_after_loading_a_state(ranks, name):
    replayed, eager = Training(name), Training(name)
    batch = [part.clone() for part in eager.batches[0]]

    def step(training):
        training.zero_grad()
        training(*batch).backward()

    replay = ranks["captured"](lambda: step(replayed))
    step(eager)
    replayed.load_state_dict(eager.state_dict())
    for rows in eager.batches[1:6]:
        torch._foreach_copy_(batch, rows)
        replay(), step(eager)
        torch.testing.assert_close(*(each.network[2].weight.grad for each in (replayed, eager)))
    torch.testing.assert_close(*(each.criterion.running.statistics for each in (replayed, eager)))


@pytest.mark.parametrize("name", TRAININGS)
def test_a_step_never_waits_for_the_host(name):
    training = Training(name)
    training(*training.batches[0]).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        training(*training.batches[1]).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert training.network[2].weight.grad.any()


@pytest.mark.parametrize("first", [True, False])
def test_outputs_that_overflow_float16_leave_the_state_as_it_was(first):
    spoiled, twin = Training("one bound"), Training("one bound")
    for training in (spoiled, twin):
        for index, (x, y, *_) in enumerate(twin.batches[:4]):
            with torch.autocast(GPU, torch.float16):
                output = training.network(x)
            if training is spoiled and index == (0 if first else 2):
                (training.criterion(output * 6e4 * 6e4, y) * 1024).backward(retain_graph=True)
            (training.criterion(output, y) * 1024).backward()
    assert torch.equal(spoiled.criterion.running.statistics, twin.criterion.running.statistics)


def test_the_metric_is_that_of_the_cpu():
    training = Training("groups and weights")
    found = training.validated()
    training.cpu().new = [part.cpu() for part in training.new]
    assert found == pytest.approx(training.validated(), rel=1e-3)


@contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    try:
        yield
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("holds_on", ["new", "training"])
@pytest.mark.parametrize("setting", [tf32, lambda: torch.autocast(GPU, torch.bfloat16)], ids=["tf32", "cast"])
def test_the_count_is_exact_at_any_batch_size_and_on_the_cpu(tmp_path, setting, holds_on):
    """The labels lie so near the outputs that TF32's rounding would reorder the rows."""
    torch.manual_seed(0)
    layers = nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1)
    model, x = nn.Sequential(*layers), torch.randn(400, 32, 4, 4)
    y = model(x).detach().ravel() + 1e-3 * torch.randn(400)
    with setting():
        loader = list(zip(x.to(GPU).split(128), y.to(GPU).split(128), strict=True))
        bound = calibrate(model.to(GPU), loader, 0.9, holds_on=holds_on)
        found = [torch.cat([bound(some) for some in x.to(GPU).split(size)]).cpu() for size in (1, 7, 400)]
    bound.save(tmp_path / "bound")
    found += [Bound.load(tmp_path / "bound", model)(x).cpu(), bound.cpu()(x)]
    assert [(bounds >= y).sum() for bounds in found] == [361 if holds_on == "new" else 360] * 5
    torch.testing.assert_close(found[2], found[4], rtol=0, atol=1e-6)


@pytest.mark.parametrize("projection", ["nearest", "mean"])
def test_the_papers_scheme_keeps_its_count(projection):
    training = Training("one bound")
    x, y, *_ = training.batches[0]
    alternate(training.network, nn.MSELoss(), [(x, y)], 400, projection=projection, rounds=5, steps=20)
    assert abs((training.network(x).ravel() >= y).sum() - 400) <= 1


def table(rows):
    random = np.random.default_rng(rows)
    a, b, noise = random.normal(size=(3, rows))
    shop = random.integers(3, size=rows)
    X = pl.DataFrame({"a": a, "b": b, "shop": np.array(list("xyz"))[shop], "day": np.arange(rows) // 10})
    return X, a + b + shop + noise


def costly(bound, label):
    return (bound - label).abs() ** 1.5


OPTIONS = {
    "default": {},
    "training": {"holds_on": "training"},
    "network": {"learner": "network"},
    "trees": {"learner": "trees"},
    "linear": {"learner": "linear"},
    "linear on training rows": {"learner": "linear", "holds_on": "training"},
    "implicit by": {"solver": "implicit", "by": "shop"},
    "alternating": {"solver": "alternating"},
    "by": {"by": "shop"},
    "interval": {"side": "both"},
    "shares": {"cover": [0.5, 0.9], "loss": "pinball"},
    "weights": {},
    "linear weights": {"learner": "linear", "by": "shop"},
    "time": {"time": "day"},
    "monotone": {"monotone": {"a": 1}},
    "own loss": {"loss": costly},
    "own module": {"learner": nn.LazyLinear(1)},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_fits_on_the_card_and_predicts_without_it(tmp_path, name):
    options, (X, y), (new, labels) = OPTIONS[name], table(2000), table(1999)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y)) if "weights" in name else None
    size = "auto" if "holds_on" in options else 700
    model = coverfit.BoundRegressor(**options, calibration_size=size, device=GPU).fit(X, y, weights)
    model.save(tmp_path / "model")
    loaded = coverfit.load(tmp_path / "model", options["learner"] if name == "own module" else None)
    assert np.array_equal(loaded.predict(new), model.predict(new))
    bounds = loaded.predict(new).reshape(len(new), -1)
    covered = (labels <= bounds[:, -1]) & ((labels >= bounds[:, 0]) | (name != "interval"))
    if "holds_on" in options:
        assert (loaded.predict(X) >= y).sum() == 1800
    else:
        assert covered.mean() == pytest.approx(0.9, abs=0.05)
        assert np.std(bounds[:, -1] - labels) < 1.25  # the noise has 1, and the labels 1.9


@pytest.mark.parametrize(
    ("price", "device"), [(torch.tensor([2.0]), "cpu"), (2.0, GPU)], ids=["held", "free"]
)
def test_auto_takes_the_card_unless_the_loss_holds_a_cpu_tensor(monkeypatch, price, device):
    def loss(bound, label):
        value = price * (bound - label) ** 2
        devices.append(value.device.type)
        return value

    monkeypatch.setattr(settings, "GPU_ROWS", 0)
    devices, (X, y) = [], table(1000)
    model = coverfit.BoundRegressor(loss=loss, learner="linear", calibration_size=300).fit(X, y)
    assert max(devices, key=devices.count) == device
    assert (model.predict(X) >= y).mean() == pytest.approx(0.9, abs=0.05)


def test_a_stream_has_its_exact_count(ranks):
    assert ranks["streamed"](GPU) == 1800


def test_the_forecaster_covers_the_next_periods():
    series, week = np.divmod(np.arange(100 * 62), 62)
    X, y = pl.DataFrame({"series": series, "week": week}), np.random.default_rng(0).normal(20 + series, 3)
    history = X.filter(week < 60), y[week < 60]
    model = coverfit.Forecaster(horizon=2, time="week", series="series", device=GPU).fit(*history)
    found = model.predict(*history)
    chances = torch.special.ndtr(torch.tensor((found["bound"] - 20 - found["series"]).to_numpy() / 3))
    assert chances.mean() == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize(("job", "size"), [("gpu_nccl", 1), ("gpu_shared", 2)])
def test_processes_on_the_card_count_and_train_as_one_does_on_the_cpu(launch, ranks, job, size):
    folder, statuses, outputs = launch(job, size=size)
    assert statuses == [0] * size, "\n".join(outputs)
    found = torch.load(folder / "0.pt")
    for (offsets, _), (alone, _) in zip(found["counted"], ranks["results"](lambda each: [each]), strict=True):
        assert offsets == pytest.approx(alone, abs=1e-4)
    assert found["streamed"] == 1800
    assert found["trained"][0] == pytest.approx(ranks["trained"](slice(200))[0], abs=0.15)
    if job == "gpu_nccl":
        assert found["sent"] == "weights"
        assert found["validated"] == pytest.approx(ranks["validated"](slice(None)))
        assert found["replayed"][0] == pytest.approx(found["trained"][0], abs=0.15)
