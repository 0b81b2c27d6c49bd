import pytest
import torch


@pytest.fixture(scope="module")
def finished(launch):
    """One launch serves both tests, since starting the processes takes most of the time."""
    folder, statuses, outputs = launch("jobs")
    assert statuses == [0, 0], outputs
    first, second = (torch.load(folder / f"{rank}.pt") for rank in range(2))
    assert first == second
    return first


def test_two_processes_count_and_train_as_one_does(finished, ranks):
    found = finished["library"]
    alone = ranks["results"](lambda columns: [columns])
    for sharding in ("unequal", "empty", "padded", "unsharded"):
        assert found[sharding] == alone
    plain = ranks["counted_and_validated"](lambda loader: loader)
    assert plain[::4] == [130] * 4 + [131] * 4
    assert found["accelerated"] == [pytest.approx(plain, rel=1e-5)] * 4
    assert found["batch norm"] == ranks["with_batch_norm"](0) and found["batch norm"][0] == 100
    assert found["validated"] == pytest.approx(ranks["validated"](slice(None)))
    weights, statistics = ranks["trained"](slice(200))
    assert found["trained"][0] == pytest.approx(weights, abs=0.1)
    # The shards' own quantiles lie several units apart.
    centre, spread, score = torch.tensor([found["trained"][1], statistics]).unbind(1)[:3]
    assert (centre + spread * score).diff(dim=0).abs().max() < 0.5


def test_the_lightning_example_counts_each_row_once_and_loads_its_checkpoint(finished):
    rows, covered, offset = finished["lightning"]
    assert (rows, covered) == (1001, 902)
    assert abs(offset) < 0.15
