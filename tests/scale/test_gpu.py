import numpy as np
import pytest
import torch
from torch import nn

import coverfit
from coverfit.nn import CoverLoss, calibrate

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("holds_on", ["new", "training"])
@pytest.mark.parametrize("learner", ["auto", "network", "linear", nn.Linear(3, 1)], ids=str)
def test_a_model_fitted_on_a_gpu_has_the_same_count_on_a_cpu(tmp_path, learner, holds_on):
    random = np.random.default_rng(0)
    X = random.normal(size=(2000, 3))
    y = X.sum(1) + random.normal(size=2000)
    model = coverfit.BoundRegressor(learner=learner, holds_on=holds_on, device="cuda")
    model.fit(X[:1000], y[:1000], calibration=(X[1000:], y[1000:]) if holds_on == "new" else None).save(
        tmp_path / "model"
    )
    loaded = coverfit.load(tmp_path / "model", None if isinstance(learner, str) else learner)
    counted = slice(1000, None) if holds_on == "new" else slice(1000)
    assert (loaded.predict(X) >= y)[counted].sum() == model.certificate_.required


def test_a_step_never_waits_for_the_host_and_the_count_moves_to_the_cpu():
    x, y = torch.randn(500, 3, device="cuda"), torch.randn(500, device="cuda")
    model, criterion = nn.Linear(3, 1).cuda(), CoverLoss(nn.MSELoss())
    criterion(model(x), y).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        criterion(model(x), y).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    bound = calibrate(model, [(x, y)], count=123, holds_on="training")
    assert (bound(x) >= y).sum() == 123 == (bound.cpu()(x.cpu()) >= y.cpu()).sum()
