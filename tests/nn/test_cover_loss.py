import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from coverfit import CoverfitError, CoverfitWarning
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
    # A batch of 32 holds a third of a miss, so the result is noisy: seeds 0 to 9 give 1.05 to 1.13 times the
    # best, and this one 1.08. One bound for both kinds gives 1.59.
    assert loss_at_the_share(*bounds) < 1.1 * best < 0.75 * loss_at_the_share(*torch.zeros(2))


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


def settled(criterion, draw, steps=30):
    for _ in range(steps):
        prediction, label = draw()
        criterion(prediction.requires_grad_(), label).backward()
    return criterion


def noise():
    return torch.zeros(256), torch.randn(256)


def slopes_of(criterion, prediction, *rest, **named):
    prediction = prediction.clone().requires_grad_()
    return torch.autograd.grad(criterion(prediction, *rest, **named), prediction)[0]


def test_validation_has_one_value_at_any_batch_size_and_rewards_no_lack_of_cover():
    criterion, label = settled(CoverLoss("padding"), noise), torch.randn(512)
    restored = CoverLoss("padding")
    restored.load_state_dict(criterion.state_dict())

    def validated(criterion, level, size):
        return sum(criterion(torch.full((size,), level), part) for part in label.split(size)) * size / 512

    value = validated(criterion, 0.0, 512)
    assert value.item() == pytest.approx((label.quantile(0.9) - label).relu().mean().item(), rel=0.05)
    assert [validated(restored, 0.0, size).item() for size in (1, 8)] == pytest.approx(
        [value.item()] * 2, rel=1e-4
    )
    assert min(validated(criterion, level, 512) for level in (-5.0, -1.0, 1.0)) > value
    assert torch.equal(restored.running.statistics, criterion.running.statistics)


def test_the_state_of_other_groups_is_estimated_anew():
    criterion, batch = CoverLoss(groups=2), (*noise(), torch.arange(256) % 2)
    criterion.load_state_dict(settled(CoverLoss(), noise, 2).state_dict())
    assert torch.equal(slopes_of(criterion, *batch), slopes_of(CoverLoss(groups=2), *batch))


def test_evaluation_mode_freezes_the_offset_and_still_has_a_gradient():
    criterion = settled(CoverLoss(), noise).eval()
    before, batch = criterion.running.statistics.clone(), noise()
    assert slopes_of(criterion, *batch).any()
    assert torch.equal(criterion.running.statistics, before)


def test_a_scaled_loss_trains_the_same():
    """`GradScaler` changes its factor as it goes."""
    plain, scaled = CoverLoss(cover=0.99), CoverLoss(cover=0.99)
    for scale in (65536.0, 65536.0, 1024.0, 4.0, 0.25):
        batch = noise()
        found = slopes_of(lambda *pair, scale=scale: scaled(*pair) * scale, *batch)
        assert torch.allclose(found / scale, slopes_of(plain, *batch), atol=1e-7)


@pytest.mark.parametrize("steps", [0, 5])
@pytest.mark.parametrize(("prediction", "label"), [(0.0, torch.nan), (torch.inf, 0.0), (1e30, 0.0)])
def test_a_spoiled_batch_gets_no_gradient(steps, prediction, label):
    criterion = settled(CoverLoss(), noise, steps)
    twin, spoiled, batch = copy.deepcopy(criterion), noise(), noise()
    spoiled[0][3], spoiled[1][3] = prediction, label
    with pytest.warns(CoverfitWarning, match="teaches nothing"):
        assert not slopes_of(criterion, *spoiled).any()
    assert torch.equal(slopes_of(criterion, *batch), slopes_of(twin, *batch))


def test_one_wild_batch_is_soon_forgotten():
    criterion = settled(CoverLoss(cover=0.99), noise)
    slopes_of(criterion, 6e4 * torch.randn(256), torch.randn(256))
    label = torch.randn(20_000)
    value = settled(criterion, noise, 60)(torch.zeros(20_000), label)
    assert value.item() == pytest.approx(1 + 2.326**2, rel=0.15)


@pytest.mark.filterwarnings("ignore:This batch")
def test_a_run_of_spoiled_batches_is_refused():
    with pytest.raises(CoverfitError, match=r"20 batches in a row.*give a mask"):
        settled(CoverLoss(), lambda: (torch.zeros(4), torch.full((4,), torch.nan)))


def test_padding_without_a_mask_gets_a_message():
    with pytest.warns(CoverfitWarning, match=r"exactly -100.*mask"):
        CoverLoss()(torch.zeros(50), torch.randn(50).masked_fill(torch.arange(50) > 40, -100))


@pytest.mark.parametrize(
    "loss", ["padding", nn.MSELoss(), nn.functional.l1_loss, lambda p, y: (p - y).square().mean()]
)
def test_masked_rows_are_as_if_absent(loss):
    masked, plain, real = CoverLoss(loss), CoverLoss(loss), torch.arange(256) % 3 > 0
    for _ in range(3):
        prediction, label = noise()
        found = slopes_of(masked, prediction, label.masked_fill(~real, torch.nan), mask=real)
        assert torch.allclose(found[real], slopes_of(plain, prediction[real], label[real]), atol=1e-6)
        assert not found[~real].any()


def test_a_weight_of_2_is_a_row_given_twice():
    (prediction, label), plain, times = noise(), CoverLoss(nn.MSELoss()), 1 + torch.arange(256) % 2
    twice = slopes_of(
        lambda p, y: plain(p.repeat_interleave(times), y.repeat_interleave(times)), prediction, label
    )
    assert torch.allclose(
        slopes_of(CoverLoss(nn.MSELoss()), prediction, label, weight=times), twice, atol=1e-6
    )
    with pytest.raises(CoverfitError, match="value for each label"):
        CoverLoss(lambda p, y: (p - y).square().mean())(prediction, label, weight=times)


def test_the_scale_of_the_weights_does_not_matter():
    small, large = CoverLoss(), CoverLoss()
    for step in range(5):
        (prediction, label), weight = noise(), torch.rand(256)
        first = slopes_of(small, prediction + step, label, weight=1e-6 * weight)
        assert torch.allclose(
            first, slopes_of(large, prediction + step, label, weight=1e3 * weight), atol=1e-6
        )


def test_pooled_cells_fit_each_images_level_in_batches_of_one():
    def draw():
        level = torch.randn(1, 1)
        return level[:, :, None].expand(1, 500, 1), 2 * level + torch.randn(1, 500)

    model = nn.Linear(1, 1)
    train(model, CoverLoss(nn.MSELoss(), over="pooled"), draw, 300)
    assert model.weight.item() == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("side", ["upper", "both"])
@pytest.mark.parametrize("over", ["each", "pooled", "joint"])
def test_padded_sequences_train_to_their_share(over, side):
    def draw(rows=128):
        mask = torch.arange(4) < torch.randint(1, 5, (rows, 1))
        return torch.randn(rows, 4).mul(torch.linspace(1, 2, 4)).masked_fill(~mask, torch.nan), mask

    bounds = torch.zeros(2 if side == "both" else 1, 4, requires_grad=True)
    criterion, optimizer = CoverLoss(cover=0.8, side=side, over=over), torch.optim.Adam([bounds])
    for step in range(300):
        label, mask = draw()
        optimizer.param_groups[0]["lr"] = 0.08 * (1 - step / 300)
        optimizer.zero_grad()
        criterion(bounds.expand(128, -1, -1), label, mask=mask).backward()
        optimizer.step()
    label, mask = draw(20_000)
    covered = (label <= bounds[-1]) & ((label >= bounds[0]) | (side == "upper"))
    shares = {
        "each": covered.sum(0) / mask.sum(0),
        "pooled": covered.sum() / mask.sum(),
        "joint": (covered | ~mask).all(1).float().mean(),
    }
    assert (shares[over] - 0.8).abs().max() < 0.04


@pytest.mark.parametrize("side", ["upper", "both"])
def test_a_noisy_few_are_not_given_up(side):
    def draw():
        noisy = (torch.rand(256) < 0.05).long()
        return noisy, torch.randn(256) * (1 + 19 * noisy)

    model = nn.Embedding(2, 2 if side == "both" else 1)
    train(model, CoverLoss("width" if side == "both" else "padding", side=side), draw, 700, rate=0.2)
    chances = NORMAL.cdf(model.weight[1] / 20)
    assert (chances.diff() if side == "both" else chances) > (0.4 if side == "both" else 0.45)


@pytest.mark.parametrize(
    ("loss", "link", "law"),
    [
        (nn.PoissonNLLLoss(log_input=False), nn.Softplus(), torch.poisson),
        (nn.BCELoss(), nn.Sigmoid(), torch.clone),
    ],
)
@pytest.mark.parametrize("side", ["upper", "lower"])
def test_the_offset_stays_inside_the_domain_of_the_loss(loss, link, law, side):
    def draw(rows=128):
        x = torch.randn(rows, 1)
        return x, law(link(2 * x + 3 * (law is torch.poisson) + torch.randn(rows, 1)))

    model = nn.Sequential(nn.Linear(1, 1), link)
    train(model, CoverLoss(loss, 0.8, side=side), draw, 400, rate=0.1)
    x, y = draw(5000)
    assert 0.62 < ((model(x) >= y) == (side == "upper")).float().mean() < 0.85
    assert 1.3 < model[0].weight < 2.5


def test_what_cannot_be_differentiated_is_refused():
    prediction, label = torch.randn(64, requires_grad=True), torch.randn(64)
    with pytest.raises(CoverfitError, match="create_graph"):
        torch.autograd.grad(CoverLoss()(prediction, label), prediction, create_graph=True)
    with pytest.raises(CoverfitError, match=r"torch\.func"):
        torch.func.grad(CoverLoss())(prediction, label)


def test_a_compiled_step_trains_the_same_and_a_full_graph_is_refused():
    compiled, plain = torch.compile(CoverLoss(), backend="eager"), CoverLoss()
    for batch in (noise(), noise()):
        assert torch.equal(slopes_of(compiled, *batch), slopes_of(plain, *batch))
    torch.compiler.reset()
    with pytest.raises(Exception, match="Compile the model alone"):
        torch.compile(CoverLoss(), backend="eager", fullgraph=True)(*batch)


def test_outputs_that_vary_need_one_count():
    criterion = settled(CoverLoss(), lambda: (torch.zeros(8, 3), torch.randn(8, 3)), 1)
    with pytest.raises(CoverfitError, match="over='pooled'"):
        criterion(torch.zeros(8, 4), torch.randn(8, 4))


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
    criterion(prediction, torch.randn(8, device="meta"), groups, mask=groups > 0).backward()
    assert prediction.grad.is_meta


@pytest.mark.parametrize("over", ["each", "pooled", "joint"])
@pytest.mark.parametrize("side", ["upper", "both"])
def test_the_lines_that_a_gpu_runs_agree_with_those_on_the_cpu(monkeypatch, side, over):
    prediction = torch.randn(64, 2, requires_grad=True)
    label, groups = torch.randn(64, 2 if side == "upper" else 1), torch.arange(64) % 3
    gradients = []
    for devices in (("cpu",), ()):
        monkeypatch.setattr("coverfit.nn.running_offset._HOST_DEVICES", devices)
        criterion = CoverLoss(nn.MSELoss(), side=side, groups=3, over=over)
        gradients += [
            torch.autograd.grad(criterion(prediction, label, groups, mask=mask), prediction)[0]
            for mask in (None, label > -1, None)
        ]
    assert torch.allclose(torch.stack(gradients[:3]), torch.stack(gradients[3:]), atol=1e-6)


@pytest.fixture
def recorded(monkeypatch):
    """Like a CUDA graph, a trace holds the operators alone, and refuses to read a value."""
    monkeypatch.setattr("coverfit.nn.running_offset._HOST_DEVICES", ())

    def record(step, *batch):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "is_cpu", False)
            patch.setattr("coverfit.nn.alignment.is_captured", lambda tensor: True)
            trace = make_fx(lambda *batch: step(*batch))(*batch)
        copied = [each for each in trace.graph.nodes if each.target == torch.ops.aten.lift_fresh_copy.default]
        assert not any(each.meta["val"].ndim for each in copied)  # from the host; a number is filled in
        return trace

    return record


@pytest.mark.parametrize(
    ("loss", "promise", "outputs"),
    [
        (nn.MSELoss(), {"over": "pooled"}, (2,)),
        ("pinball", {"cover": [0.5, 0.9]}, (2,)),
        ("width", {"side": "both", "over": "joint"}, (2, 2)),
        (lambda p, y: (p - y).abs() ** 1.5, {"side": "lower"}, (2,)),
    ],
)
def test_a_recorded_step_replays_as_it_runs_also_after_loading_a_state(recorded, loss, promise, outputs):
    def draw():
        return torch.randn(64, *outputs), torch.randn(64, 2), torch.randint(3, (64,)), torch.rand(64)

    def step(criterion, prediction, label, groups, weight):
        return slopes_of(criterion, prediction, label, groups, weight=weight, mask=label > -1)

    replayed, plain = (CoverLoss(loss, groups=3, **promise) for _ in range(2))
    for criterion in (replayed, plain):
        step(criterion, *draw())
    replay = recorded(partial(step, replayed), *draw())
    replayed.load_state_dict(plain.state_dict())
    for batch in [draw() for _ in range(4)]:
        assert torch.equal(replay(*batch), step(plain, *batch))
    assert torch.equal(replayed.running.statistics, plain.running.statistics)


def test_what_a_graph_cannot_hold_is_named(recorded):
    with pytest.raises(CoverfitError, match="warm-up step"):
        recorded(partial(slopes_of, CoverLoss()), *noise())
    criterion = settled(CoverLoss(lambda p, y: (p - y).square().mean()), noise, 1)
    with pytest.raises(CoverfitError, match="masked in a CUDA graph"):
        recorded(lambda p, y: criterion(p, y, mask=y > 0), *noise())


def test_a_warm_up_on_blank_rows_with_any_gradient_is_soon_forgotten():
    """`make_graphed_callables` warms up on the sample, with uninitialised memory as the loss's gradient."""
    criterion = CoverLoss()
    for junk in (0.0, 1e-42, -3e38, torch.nan, 7.0):
        criterion(torch.zeros(256, requires_grad=True), torch.zeros(256)).backward(torch.tensor(junk))
    value = settled(criterion, noise, 100)(torch.zeros(20_000), torch.randn(20_000))
    assert value.item() == pytest.approx(1 + 1.282**2, rel=0.15)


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
