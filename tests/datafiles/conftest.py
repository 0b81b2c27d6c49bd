import pytest

from coverfit.datafiles.options import ReadOptions
from coverfit.datafiles.reading import read_table


@pytest.fixture
def table_from(tmp_path):
    """Save text or bytes as a file, and read its cells."""

    def read(content, **options):
        path = tmp_path / "rows.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table([path], ReadOptions(**options))

    return read
