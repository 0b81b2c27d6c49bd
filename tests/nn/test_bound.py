import io

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from coverfit import CoverfitError, ModelFileError
from coverfit.nn import Bound, calibrate
from coverfit.nn.bound import nested
from coverfit.promise.bounds import finish
from coverfit.promise.grid import Grid
from coverfit.promise.promise import Promise


def intervals():
    return nn.Sequential(
        nn.Linear(3, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4), nn.Unflatten(1, (2, 2))
    )


@pytest.fixture
def groups():
    return torch.arange(203) % 2


@pytest.fixture
def bound(rows, groups):
    """With every rule at once."""
    return calibrate(
        intervals(), [(*rows, groups)], [0.9, 0.5], side="both", groups=2, round_to=0.1, limits=(-3.3, None)
    )


@settings(max_examples=60, deadline=None)
@given(
    side=st.sampled_from(["upper", "lower", "both"]),
    round_to=st.sampled_from([None, 0.1, 2, [-2, 0.3, 1, 4]]),
    limits=st.sampled_from([None, (0, None), (-1.5, 2.2)]),
    seed=st.integers(0, 1000),
)
def test_tensors_are_finished_as_arrays_are(side, round_to, limits, seed):
    promise = Promise.of([0.5, 0.7, 0.9], side=side).with_values(Grid.of(round_to, limits))
    random = np.random.default_rng(seed)
    raw, offsets = (random.normal(0, 2, shape).round(1) for shape in ((50, *promise.shape), (50, 3)))
    found = nested(promise, torch.tensor(raw), torch.tensor(offsets), range(3))
    assert np.array_equal(found, finish(promise, raw, offsets))


def as_onnx(bound, example):
    file = io.BytesIO()
    axes = {"x": [0], "group": [0]}
    torch.onnx.export(bound, example, file, input_names=list(axes), dynamic_axes=axes, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    return lambda x, group: torch.tensor(session.run(None, {"x": x.numpy(), "group": group.numpy()})[0])


def exported(bound, example):
    rows = {0: torch.export.Dim("rows", max=2**40)}  # PyTorch 2.6 needs a max
    return torch.export.export(bound, example, dynamic_shapes=(rows, rows)).module()


def compiled(bound, example):
    return torch.compile(bound, backend="eager", fullgraph=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("convert", [torch.jit.trace, exported, compiled, as_onnx])
def test_a_converted_bound_gives_the_same_bounds_for_other_rows(rows, groups, bound, convert):
    converted = convert(bound, (rows[0][:5], groups[:5]))
    x, group = 3 * torch.randn(40, 3), torch.arange(40) % 4 - 1
    assert torch.equal(converted(x, group), bound(x, group))


def test_a_saved_bound_loads_into_a_fresh_module(rows, groups, bound, tmp_path):
    path = tmp_path / "bound.safetensors"
    bound.save(path)
    loaded = Bound.load(path, intervals())
    assert torch.equal(loaded(rows[0], groups), bound(rows[0], groups))
    assert loaded.certificate == bound.certificate
    with pytest.raises(CoverfitError, match="design"):
        Bound.load(path, nn.Linear(3, 1))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ModelFileError, match="cut"):
        Bound.load(path, intervals())


def test_tied_weights_and_float64_survive_saving(rows, tmp_path):
    def tied():
        layer = nn.Linear(3, 3)
        return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(3, 1))

    bound = calibrate(tied(), [rows], count=50, holds_on="training")
    bound.save(tmp_path / "bound")
    assert torch.equal(Bound.load(tmp_path / "bound", tied())(rows[0]), bound(rows[0]))


def test_a_state_with_another_order_of_shares_is_refused(rows):
    first, second = (calibrate(nn.Linear(3, 2), [rows], cover) for cover in ([0.9, 0.5], [0.5, 0.9]))
    before = second(rows[0])
    with pytest.raises(CoverfitError, match="order of shares"):
        second.load_state_dict(first.state_dict())
    assert torch.equal(second(rows[0]), before)


def test_a_compiled_forward_does_not_tie_the_bound_to_further_training(rows):
    model = nn.Linear(3, 1)
    model.forward = torch.compile(model.forward, backend="eager")
    bound = calibrate(model, [rows])
    before = bound(rows[0])
    nn.init.normal_(model.weight)
    assert torch.equal(bound(rows[0]), before)


def test_the_bound_of_a_compiled_module_loads_into_a_plain_one(rows, tmp_path):
    bound = calibrate(torch.compile(nn.Linear(3, 1), backend="eager"), [rows])
    bound.save(tmp_path / "bound")
    assert torch.equal(Bound.load(tmp_path / "bound", nn.Linear(3, 1))(rows[0]), bound(rows[0]))


def test_another_image_size_needs_a_pooled_count():
    model, batch = nn.Conv2d(1, 1, 1), (torch.randn(50, 1, 4, 4), torch.randn(50, 1, 4, 4))
    larger = torch.randn(1, 1, 8, 8)
    with pytest.raises(CoverfitError, match="over='pooled'"):
        calibrate(model, [batch])(larger)
    bound = calibrate(model, [batch], over="pooled")
    assert torch.allclose(bound(larger), model(larger).double() + bound.offset)
    assert calibrate(model, [(batch[0], batch[1][:, 0])], over="pooled")(larger).shape == (1, 8, 8)


@pytest.mark.parametrize(
    ("own", "asked", "kept"),
    [
        (torch.float32, None, torch.float32),
        (torch.bfloat16, None, torch.float32),
        (torch.float32, torch.float16, torch.float16),
    ],
)
def test_the_count_holds_in_the_models_own_precision_at_any_batch_size(rows, own, asked, kept):
    x, y = rows
    bound = calibrate(
        nn.Sequential(nn.Linear(3, 256), nn.ReLU(), nn.Linear(256, 1)).to(own), [rows], dtype=asked
    )
    assert bound.model[0].weight.dtype == kept
    for size in (1, 7, 203):
        assert 184 <= (torch.cat([bound(part) for part in x.split(size)]) >= y).sum() <= 186


def test_tf32_is_off_inside_a_bound_and_as_it_was_outside(rows):
    def uses_tf32():
        convolutions = getattr(torch.backends.cudnn, "conv", None)  # from PyTorch 2.9
        return convolutions.fp32_precision == "tf32" if convolutions else torch.backends.cudnn.allow_tf32

    model, seen = nn.Linear(3, 1), set()
    model.register_forward_hook(lambda *_: seen.add(uses_tf32()))
    calibrate(model, [rows])(rows[0])
    assert seen == {False} and uses_tf32()
