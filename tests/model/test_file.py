import math
import pickle

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from coverfit.errors import ModelFileError
from coverfit.storage import file as model_file
from coverfit.storage.file import read_state, write_state

STATE = {"offsets": np.array([1.5, 2.5]), "promise": {"cover": 0.9, "by": ["carrier"]}}


@pytest.fixture
def path(tmp_path):
    write_state(tmp_path / "model.coverfit", STATE)
    return tmp_path / "model.coverfit"


@pytest.mark.parametrize(
    "array",
    [
        np.arange(12.0).reshape(3, 4).T,
        np.arange(9, dtype=np.int32)[::-2],
        np.empty((0, 3), np.float32),
        np.array(2.5),
        np.array([True, False]),
        np.array([np.inf, -np.inf, np.nan]),
        np.broadcast_to(np.uint8(7), (2, 2)),
        np.array([1.5], ">f8"),
    ],
)
def test_arrays_come_back_equal(path, array):
    write_state(path, {"nested": [{"array": array}]})
    found = read_state(path)[1]["nested"][0]["array"]
    np.testing.assert_array_equal(found, array.astype(array.dtype.newbyteorder("=")), strict=True)
    assert found.flags.writeable


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
keys = st.sampled_from(["$array", "$float", "$$", "", "é"])
states = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=8)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(states)
def test_json_values_come_back_equal(tmp_path_factory, state):
    path = tmp_path_factory.getbasetemp() / "property.coverfit"
    write_state(path, state)
    assert read_state(path)[1] == state


def test_long_text_tuples_and_numpy_scalars(path):
    write_state(path, {"trees": "é" * 10_000, "limits": (np.float32(0.5), math.inf), "rows": np.int64(3)})
    assert read_state(path)[1] == {"trees": "é" * 10_000, "limits": [0.5, math.inf], "rows": 3}


def test_equal_states_give_the_same_bytes(path):
    arrays = {"a": np.eye(2), "b": np.arange(6).reshape(2, 3)}
    write_state(path, arrays)
    first = path.read_bytes()
    write_state(path, {"b": np.asfortranarray(arrays["b"]), "a": arrays["a"]})
    assert path.read_bytes() == first


@pytest.mark.parametrize("state", [{1: "key"}, np.array(["text"]), object()])
def test_a_state_that_would_not_come_back_leaves_the_old_file(path, state):
    with pytest.raises(TypeError):
        write_state(path, state)
    assert read_state(path)[1]["promise"] == STATE["promise"]


def test_every_cut_and_every_altered_byte_is_refused(path):
    whole = path.read_bytes()
    for position in range(len(whole)):
        for content in (
            whole[:position],
            whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :],
        ):
            path.write_bytes(content)
            with pytest.raises(ModelFileError, match="cut short or was altered" if position > 64 else None):
                read_state(path)


@pytest.mark.parametrize(
    "content", [b"", b"a,b\n1,2\n", pickle.dumps({}), safetensors.numpy.save({"weight": np.ones(2)})]
)
def test_a_foreign_file_is_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(ModelFileError, match="not a coverfit model file"):
        read_state(path)


def test_a_newer_file_asks_for_an_upgrade(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT_VERSION", 4)
        write_state(path, STATE)
    with pytest.raises(ModelFileError, match=r"version 4.*Upgrade"):
        read_state(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ModelFileError, match=r"absent\.coverfit: No such file"):
        read_state(tmp_path / "absent.coverfit")
