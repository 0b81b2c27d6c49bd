import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def rows(seeded):
    x = torch.randn(203, 3)
    return x, x.sum(1) + torch.randn(203)
