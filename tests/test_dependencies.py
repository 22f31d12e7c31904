"""What older releases of the dependencies got wrong. `make test-lowest` runs this on the lowest."""

from importlib.metadata import version

import numpy as np
import pytest
from lowest_versions import FRAMEWORKS, lowest
from ml_dtypes import bfloat16
from onnx import TensorProto, helper
from onnx_text import parse
from packaging.version import Version
from PIL import Image
from typer.main import get_command
from typer.testing import CliRunner

import tensorsmith as ts
from tensorsmith.cli.input_flags import read_inputs
from tensorsmith.cli.main import app
from tensorsmith.frontends.onnx.reader import read_tensor
from tensorsmith.runtime.description import Parameter


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_the_frameworks_are_tested_at_their_lowest(name):
    assert Version(version(FRAMEWORKS[name])).release[:2] == lowest()[name].release


def test_bfloat16_weights():
    for stored in (
        TensorProto(data_type=TensorProto.BFLOAT16, dims=[3], int32_data=[16256, 16384, 16448]),
        helper.make_tensor("w", TensorProto.BFLOAT16, [3], b"\x80\x3f\x00\x40\x40\x40", raw=True),
    ):
        assert read_tensor(stored, None).tolist() == [1, 2, 3]
    model = parse("g (bfloat16[3] x) => (y) { y = Add (x, w) }")
    model.graph.initializer.append(stored)
    assert ts.compile(model)(np.ones(3, bfloat16)).tolist() == [2, 3, 4]


def test_help():
    for command in ("", *get_command(app).commands):
        result = CliRunner().invoke(app, f"{command} --help")
        assert (result.exit_code, "Usage" in result.output) == (0, True)


@pytest.mark.parametrize("suffix", ["jpeg", "png", "webp", "avif", "bmp", "gif", "tiff", "ppm"])
def test_each_format_of_photo(suffix, tmp_path):
    Image.new("RGB", (8, 8), (200, 100, 50)).save(path := tmp_path / f"a.{suffix}")
    pixels = read_inputs([str(path)], [Parameter("x", "uint8", (8, 8, 3))])["x"]
    np.testing.assert_allclose(pixels[4, 4], [200, 100, 50], atol=2)


def test_numpy_takes_a_tensor_that_it_may_write():
    tensor = ts.tensor(np.float32([1, 2]))
    np.from_dlpack(tensor, device="cpu", copy=False)[0] = 3
    assert np.asarray(tensor).tolist() == [3, 2]
