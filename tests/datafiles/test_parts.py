import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from coverfit.datafiles.parts import ParquetParts
from coverfit.errors import CoverfitError

ROWS = pl.DataFrame({"id": range(10), "kind": list("ababababab")})


@pytest.fixture
def folder(tmp_path):
    ROWS[:6].write_parquet(tmp_path / "a.parquet", row_group_size=3)
    ROWS[:0].write_parquet(tmp_path / "b.parquet")
    ROWS[6:].select(pl.col("kind").cast(pl.Categorical), pl.col("id").cast(pl.Int8)).write_parquet(
        tmp_path / "c.parquet"
    )
    return tmp_path


def test_files_read_as_one_table(folder):
    for source in (folder, str(folder / "*.parquet"), [*sorted(folder.iterdir()), folder / "a.parquet"]):
        parts = ParquetParts(source)
        assert (parts.rows, parts.schema) == (10, ROWS.schema)
        assert pl.concat(parts.batches()).equals(ROWS)
    assert 10 * 24 <= parts.bytes_in_memory < 1000


def test_each_row_knows_its_file(folder):
    assert ParquetParts(folder).file_of_each_row().tolist() == [0] * 6 + [2] * 4


def test_one_huge_row_group_is_not_loaded_whole(tmp_path):
    rows = 2_000_000
    path = tmp_path / "huge [1].parquet"
    pl.DataFrame({"x": np.random.default_rng(0).random(rows)}).write_parquet(
        path, row_group_size=rows, compression="uncompressed"
    )
    before = pa.total_allocated_bytes()
    peak = max(pa.total_allocated_bytes() - before for _ in ParquetParts(path).batches())
    assert peak < 8 * rows / 3


@pytest.mark.parametrize(
    ("other", "message"),
    [(ROWS.drop("kind"), "differ in the columns 'kind'"), (ROWS.cast(pl.String), "'id' is String in")],
)
def test_unlike_files_are_refused(folder, other, message):
    other.write_parquet(folder / "d.parquet")
    with pytest.raises(CoverfitError, match=message):
        ParquetParts(folder)


def test_missing_and_cut_files_are_refused(folder):
    with pytest.raises(CoverfitError, match="There is no file"):
        ParquetParts(folder / "z*.parquet")
    (folder / "a.parquet").write_bytes((folder / "a.parquet").read_bytes()[:-20])
    with pytest.raises(CoverfitError, match=r"Cannot read .*a\.parquet as Parquet"):
        ParquetParts(folder)
