"""The files in files/ and their expected outputs come from MXNet 1.9.1: see record.py."""

import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_close

import tensorsmith as ts
from tensorsmith.frontends import import_model
from tensorsmith.frontends.mxnet.params_file import read_weights

FILES = Path(__file__).with_name("files")
SHAPES = {"data": (2, 3, 24, 24)}


def assert_recorded(module, name, rows=slice(None)):
    recorded = np.load(FILES / f"{name}.npz")
    outputs = module.run({"data": recorded["data"][rows]})
    assert len(outputs) == len(recorded) - 1
    for at, output in enumerate(outputs.values()):
        assert output.dtype == recorded[f"arr_{at}"].dtype
        assert_close(output, recorded[f"arr_{at}"][rows])


@pytest.fixture
def zoo(tmp_path):
    """A copy of the symbol, beside one of its weights."""
    shutil.copy(FILES / "zoo-0000.params", tmp_path)
    return Path(shutil.copy(FILES / "zoo-symbol.json", tmp_path))


def test_the_blocks_of_the_vision_zoo():
    module = ts.compile(FILES / "zoo-symbol.json", shapes=SHAPES)
    assert [output.name for output in module["main"].outputs] == ["output"]
    assert_recorded(module, "zoo")


@pytest.mark.slow
def test_the_other_operators():
    module = ts.compile(FILES / "operators-0000.params", shapes={"data": (2, 4, 5, 6)})
    assert_recorded(module, "operators")


@pytest.mark.slow
def test_the_command_line_with_an_open_batch(tmp_path):
    command = ["compile", FILES / "zoo-symbol.json", "--shape", "data=n,3,24,24", "-o", "zoo.so"]
    subprocess.run([sys.executable, "-m", "tensorsmith", *command], cwd=tmp_path, check=True)
    for rows in (slice(None), slice(1, 2)):
        assert_recorded(ts.load_module(tmp_path / "zoo.so"), "zoo", rows)


def test_a_block_gives_the_graph_of_its_files(monkeypatch):
    """MXNet does not import beside NumPy 2, so a stand-in answers with what it recorded."""

    class Block:
        def __call__(self, data):
            assert data == "data"
            return SimpleNamespace(tojson=(FILES / "zoo-symbol.json").read_text)

        def collect_params(self):
            return {
                name: SimpleNamespace(
                    name=name, list_data=lambda a=array: [SimpleNamespace(asnumpy=a.copy)]
                )
                for name, array in read_weights(FILES / "zoo-0000.params").items()
            }

    gluon = SimpleNamespace(Block=Block, HybridBlock=Block)
    monkeypatch.setitem(sys.modules, "mxnet.gluon", gluon)
    monkeypatch.setitem(
        sys.modules, "mxnet", SimpleNamespace(gluon=gluon, sym=SimpleNamespace(var=str))
    )
    assert_recorded(ts.compile(Block(), shapes=SHAPES), "zoo")


def test_files_of_old_releases(tmp_path):
    """They had no mark on an array, 32-bit sizes, other keys, and Python 2's integers."""
    weight = np.arange(4, dtype="float32").reshape(1, 1, 2, 2)
    record = struct.pack("<5I3i", 4, *weight.shape, 1, 0, 0) + weight.tobytes()
    names = struct.pack("<QQ", 1, 12) + b"arg:c_weight"
    (tmp_path / "old-0007.params").write_bytes(struct.pack("<3Q", 0x112, 0, 1) + record + names)
    attributes = {"kernel": "(2L, 2L)", "stride": "[2,2]", "no_bias": "1"}
    nodes = [{"op": "null", "name": name, "inputs": []} for name in ("x", "c_weight")]
    nodes.append(
        {"op": "Convolution", "name": "c", "param": attributes, "inputs": [[0, 0], [1, 0]]}
    )
    (tmp_path / "old-symbol.json").write_text(json.dumps({"nodes": nodes, "heads": [[2, 0]]}))
    module = ts.compile(tmp_path / "old-symbol.json", shapes={"x": (1, 1, 2, 4)})
    assert module(np.ones((1, 1, 2, 4), "float32")).tolist() == [[[[6, 6]]]]


def test_an_input_needs_its_shape(zoo):
    with pytest.raises(ts.Error, match="does not give the shape of its input 'data'"):
        import_model(zoo)
    with pytest.raises(KeyError, match="no input 'image'; the inputs are 'data'"):
        import_model(zoo, {"image": (1, 3, 24, 24)})
    with pytest.raises(ValueError, match=r"batchnorm0_fwd.*got 3, expected 4"):
        import_model(zoo, {"data": (1, 4, 24, 24)})


def test_the_weights_must_be_found_and_belong(zoo):
    shutil.copy(FILES / "operators-0000.params", other := zoo.with_name("zoo-0001.params"))
    with pytest.raises(ts.Error, match=r"several files of weights: zoo-0000\.params, zoo-0001"):
        import_model(zoo, SHAPES)
    with pytest.raises(ts.Error, match=r"the weights lack '\w+' and \d+ more"):
        import_model(other, SHAPES)
    other.write_bytes(ts.save_param_dict({}))
    with pytest.raises(ts.Error, match="does not hold MXNet weights"):
        import_model(other, SHAPES)
    for path in zoo.parent.glob("*.params"):
        path.unlink()
    with pytest.raises(FileNotFoundError, match=r"no zoo-0000\.params"):
        import_model(zoo, SHAPES)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"op": "Flatten"', '"op": "RNN"', r"unsupported MXNet operators: RNN \(at 'flatten0"),
        ('"NCHW"', '"NHWC"', "Convolution 'conv0_fwd': layout='NHWC' is not supported"),
        ('"stride": "(2, 2)"', '"stride": "two"', "the attribute 'stride' cannot be 'two'"),
        ('"kernel": "(3, 3)"', '"kernel": "(1, 1)"', "last window may lie wholly outside"),
        ('"stride": "(2, 2)"', '"strides": "(2, 2)"', "attribute 'strides', which MXNet 1.9"),
        ('"fix_gamma"', '"act_type": "relu", "fix_gamma"', "BatchNorm .*attribute 'act_type'"),
        ('"no_bias": "False"', '"no_bias": "True"', "no use for its input 'conv0_bias'"),
        ('"kernel": "(5, 5)"', '"kernel": "(7, 7)"', r"is \(7, 7\), but the weight has \(5, 5\)"),
        ('"num_hidden": "6"', '"num_hidden": "7"', "num_hidden is .*, but the weight has"),
        ("[[0, 0, 0]", "[[999, 0, 0]", "is not an MXNet symbol, or it is damaged"),
        ("[[0, 0, 0]", "[[0, 1, 0]", "result 1 of 'data' is not available"),
        ('"nodes"', '"layers"', "is not an MXNet symbol.*the key 'nodes' is missing"),
        ('"nodes"', '// a note\n"nodes"', "line 2 column 3"),
    ],
)
def test_a_faulty_symbol(zoo, old, new, message):
    zoo.write_text(zoo.read_text().replace(old, new))
    with pytest.raises(ts.Error, match=message):
        import_model(zoo, SHAPES)


def test_damaged_weights_are_read_or_refused(tmp_path):
    whole, path = (FILES / "operators-0000.params").read_bytes(), tmp_path / "a.params"
    for length in range(8, len(whole), 53):
        path.write_bytes(whole[:length])
        with pytest.raises(ts.Error, match="cut short"):
            read_weights(path)
    refused = 0
    for at in range(8, 200):
        path.write_bytes(whole[:at] + b"\xf0" + whole[at + 1 :])
        try:
            read_weights(path)
        except ts.Error:
            refused += 1
    assert refused > 40
