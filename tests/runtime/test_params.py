import contextlib
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import normal

import tensorsmith as ts
from tensorsmith.runtime import abi

SAMPLE = ts.save_param_dict({"a": normal(2, 3), "flag": np.array([True, False])})


def test_round_trip(tmp_path):
    params = {name: np.arange(6).astype(abi.numpy_dtype(name)) for name in abi.DTYPES}
    params |= {"scalar é": np.int64(7), "empty": normal(0, 3), "strided": normal(3, 4).T}
    params |= {"swapped": normal(2).astype(">f4"), "tensor": ts.tensor(normal(2))}
    (tmp_path / "p.params").write_bytes(ts.save_param_dict(params))
    loaded = ts.load_param_dict(tmp_path / "p.params")
    assert list(loaded) == list(params)
    for name, value in params.items():
        assert (loaded[name].shape, loaded[name].dtype) == (
            value.shape,
            np.asarray(value).dtype.name,
        )
        assert loaded[name].numpy().tolist() == np.asarray(value).tolist()


def test_the_old_form_of_bool():
    old = SAMPLE.replace(struct.pack("<BBH", 6, 8, 1), struct.pack("<BBH", 1, 1, 1))
    assert old != SAMPLE
    assert ts.load_param_dict(old)["flag"].numpy().tolist() == [True, False]


def test_bad_input():
    for length in range(len(SAMPLE)):
        with pytest.raises(ValueError, match="cut short"):
            ts.load_param_dict(SAMPLE[:length])
    with pytest.raises(ValueError, match="1 bytes after its last tensor"):
        ts.load_param_dict(SAMPLE + b"\0")
    with pytest.raises(TypeError, match="parameter 'a': a tensor cannot have dtype"):
        ts.save_param_dict({"a": ["text"]})
    with pytest.raises(TypeError, match="contents or path"):
        ts.load_param_dict(3)


@settings(max_examples=300)
@given(st.dictionaries(st.integers(0, len(SAMPLE) - 1), st.integers(0, 255), max_size=3))
def test_damage_raises_only_our_errors(changes):
    data = bytes(changes.get(at, byte) for at, byte in enumerate(SAMPLE))
    with contextlib.suppress(ts.Error):
        assert sum(t.numpy().nbytes for t in ts.load_param_dict(data).values()) == 26
