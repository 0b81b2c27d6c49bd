"""The choice of a device, with stand-ins for the cards."""

import numpy as np
import pytest
import torch

import coverfit
from coverfit.fitting import settings
from coverfit.nn import processes


@pytest.mark.parametrize(
    ("count", "cards", "backend"), [(2, [0, 1], "cpu:gloo,cuda:nccl"), (3, [0, 1, 0], "gloo")]
)
def test_processes_that_outnumber_two_cards_share_them_without_nccl(monkeypatch, count, cards, backend):
    taken, backends = [], []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    monkeypatch.setattr(torch.distributed, "init_process_group", backends.append)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: None)
    for rank in range(count):
        for name, value in {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "LOCAL_RANK": rank}.items():
            monkeypatch.setenv(name, str(value))
        with processes.joined(torch.device("cuda")):
            pass
    assert (taken, backends) == (cards, [backend] * count)


@pytest.mark.parametrize(("price", "device"), [(torch.tensor([2.0]), "cpu"), (2.0, "meta")])
def test_a_loss_that_holds_a_cpu_tensor_stays_on_the_cpu(monkeypatch, price, device):
    class ChosenError(Exception):
        pass

    def stop(self, given, task, *others):
        raise ChosenError(task.device.type)

    # The meta device refuses tensors of the CPU, as a card does.
    monkeypatch.setattr(settings, "GPU", torch.device("meta"))
    monkeypatch.setattr(settings, "GPU_ROWS", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("coverfit.fitting.sources.InMemory.learn", stop)
    X, y = np.random.default_rng(0).normal(size=(2, 100))
    model = coverfit.BoundRegressor(loss=lambda bound, label: price * (bound - label) ** 2, learner="linear")
    with pytest.raises(ChosenError, match=device):
        model.fit(X[:, None], y)
