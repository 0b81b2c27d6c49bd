import numpy as np
import polars as pl
import pytest
from scipy import stats
from typer.testing import CliRunner

import coverfit
from coverfit.cli import app, inputs
from coverfit.datafiles.parts import ParquetParts
from coverfit.fitting.streaming import spill
from coverfit.fitting.streaming.spill import Spill
from coverfit.nn.implicit import ImplicitSolver

ROWS = 3001


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Files of unequal size, sorted by the feature that drives the label and its noise."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("parts")
    x = np.linspace(0, 1, ROWS)
    frame = pl.DataFrame(
        {
            "x": x,
            "shop": np.where(x > 0.9, "late", random.choice(["a", "b"], ROWS)),
            "weight": random.integers(1, 4, ROWS),
            "y": 10 * x + (0.5 + x) * random.normal(size=ROWS),
        }
    )
    for index, part in enumerate([frame[:100], frame[100:100], frame[100:2200], frame[2200:]]):
        part.write_parquet(folder / f"{index}.parquet", row_group_size=400)
    return folder, frame


def fit(folder, output, *options):
    arguments = ["fit", f"{folder}/*.parquet", "--target", "y", "-o", output, *options]
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize(("start", "stop"), [(0, ROWS), (99, 101), (100, 500), (2999, ROWS), (7, 7)])
def test_a_range_of_rows_is_read_exactly(parts, start, stop):
    folder, frame = parts
    assert pl.concat([frame[:0], *ParquetParts(folder).between(start, stop)]).equals(frame[start:stop])


def test_shuffling_on_disk_mixes_sorted_blocks_and_can_skip_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "BUCKET_BYTES", 2000)
    with Spill(tmp_path) as disk:
        for block in np.arange(1000).reshape(10, 100):
            disk.append(row=block)
        stream = disk.shuffled(50, [0])
        batches = [next(stream)["row"] for _ in range(30)]
        assert sorted(np.concatenate(batches[:20])) == list(range(1000))
        assert min(len(set(batch // 100)) for batch in batches) >= 8
        assert np.array_equal(next(disk.shuffled(50, [0], skip=27))["row"], batches[27])
        assert not list(tmp_path.iterdir())


def test_large_input_streams_by_default_and_splits_at_random(parts, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MOST_ROWS_WHOLE", 1000)
    folder, frame = parts
    result = fit(folder, tmp_path / "model", "--drop", "weight")
    assert result.exit_code == 0 and "Streaming 3,001 rows" in result.stderr
    model, x = coverfit.load(tmp_path / "model"), frame["x"].to_numpy()
    chances = stats.norm.cdf((model.predict(frame) - 10 * x) / (0.5 + x))
    assert model.certificate_.rows == pytest.approx(0.2 * ROWS, rel=0.15)
    assert chances.mean() == pytest.approx(0.9, abs=0.04)
    assert min(part.mean() for part in np.array_split(chances, 5)) > 0.7


def test_an_interrupted_fit_resumes_to_the_very_same_model(parts, tmp_path, monkeypatch):
    folder, frame = parts
    options = ["--stream", "--holds-on", "training", "--weight", "weight", "--by", "shop"]
    assert fit(folder, tmp_path / "whole", *options).exit_code == 0
    model = coverfit.load(tmp_path / "whole")
    covered = frame.filter(model.predict(frame) >= frame["y"].to_numpy())
    assert model.certificate_.covered == covered["weight"].sum()

    step, output = ImplicitSolver.step, tmp_path / "model.coverfit"

    def interrupted(solver, batch):
        if solver.done == 70:
            raise KeyboardInterrupt
        step(solver, batch)

    output.write_text("an older model")
    with monkeypatch.context() as patch:
        patch.setattr(ImplicitSolver, "step", interrupted)
        assert fit(folder, output, *options, "--checkpoint-every", 0).exit_code == 130
    assert output.read_text() == "an older model"
    other = fit(folder, output, *options, "--cover", "80%")
    assert other.exit_code == 2 and "other rows, options" in other.stderr
    assert "at step 70 of" in fit(folder, output, *options).stderr
    assert output.read_bytes() == (tmp_path / "whole").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.coverfit", "whole"]


def test_two_processes_survive_a_death_and_give_the_exact_global_count(parts, tmp_path, launch):
    (folder, frame), output = parts, tmp_path / "model"
    arguments = [
        "fit",
        folder,
        "--target=y",
        "--holds-on=training",
        "--by=shop",
        "--checkpoint-every=0",
        "-o",
        output,
    ]
    _, statuses, outputs = launch("command", 20, *arguments)
    assert statuses == [2, -9] and "Another process of this fit has stopped" in outputs[0]
    assert not output.exists()

    _, statuses, outputs = launch("command", -1, *arguments)
    assert statuses == [0, 0], outputs
    assert "at step 20 of" in outputs[0] and outputs[1] == ""
    covered = coverfit.load(output).predict(frame) >= frame["y"].to_numpy()
    for shop in ("a", "b", "late"):
        rows = (frame["shop"] == shop).to_numpy()
        assert covered[rows].sum() == -(-9 * rows.sum() // 10)


def test_what_cannot_stream_is_refused(parts, tmp_path):
    result = fit(parts[0], tmp_path / "model", "--stream", "--calibration-size", "cross")
    assert result.exit_code == 2 and "--calibration-size cross" in result.stderr


def test_impossible_limits_are_refused_before_training(parts, tmp_path, monkeypatch):
    monkeypatch.setattr(ImplicitSolver, "step", None)
    result = fit(parts[0], tmp_path / "model", "--stream", "--limits=-5,1")
    assert result.exit_code == 2 and "Widen the limits" in result.stderr


def test_a_stream_with_time_counts_all_its_latest_rows(parts, monkeypatch):
    monkeypatch.setattr("coverfit.fitting.streaming.streamed.SAMPLE_ROWS", 1000)
    frame = parts[1].with_columns(day=pl.int_range(ROWS) // 10).sample(fraction=1, shuffle=True, seed=0)
    X, y = frame.select("x", "day"), frame["y"]
    model = coverfit.BoundRegressor(time="day", learner="linear")
    model.fit_batches(lambda start, stop: [(X[start:stop], y[start:stop])], ROWS)
    assert model.certificate_.rows % 10 == 1 and model.certificate_.rows == pytest.approx(0.2 * ROWS, rel=0.2)
    assert model.update(X[:9].with_columns(day=400), y[:9]).outcomes_ == 9
