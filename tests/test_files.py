import os

import pytest

from coverfit.files import check_writable, replacing


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_failure_keeps_the_old_file_and_leaves_no_draft(tmp_path, failure):
    path = tmp_path / "result"
    path.write_bytes(b"old")
    with pytest.raises(failure), replacing(path) as file:
        file.write(b"half")
        raise failure
    check_writable(path)
    assert [(found.name, found.read_bytes()) for found in tmp_path.iterdir()] == [("result", b"old")]


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(tmp_path):
    path = tmp_path / "result"
    previous = os.umask(0o027)
    try:
        with replacing(path):
            pass
    finally:
        os.umask(previous)
    assert path.stat().st_mode & 0o777 == 0o640
    path.chmod(0o600)
    with replacing(path) as file:
        file.write(b"new")
    assert (path.stat().st_mode & 0o777, path.read_bytes()) == (0o600, b"new")


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "latest").symlink_to(tmp_path / "real")
    with replacing(tmp_path / "latest") as file:
        file.write(b"new")
    assert (tmp_path / "real").read_bytes() == b"new"


@pytest.mark.parametrize(
    ("name", "message"), [("absent/result", "no folder"), (".", "is a folder"), ("pipe", "pipe")]
)
def test_places_that_cannot_be_written(tmp_path, name, message):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match=message):
        check_writable(tmp_path / name)
