"""int4, float8, float4 and packed blocks. ONNX's node tests cover their corner cases."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_cases import Case, Const, compare_cases, onnx_reference
from onnx_text import parse
from support import normal

import tensorsmith as ts
from tensorsmith.measure.checking.model_check import Check

RANDOM = np.random.default_rng(0)
FLOATS = {17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 23: "float4_e2m1fn"}


def test_every_half_rounds_as_ml_dtypes_does():
    outputs = ", ".join(f"y{code}" for code in FLOATS)
    casts = " ".join(f"y{code} = Cast <to = {code}, saturate = 0> (x)" for code in FLOATS)
    module = ts.compile(parse(f"g (float16[n] x) => ({outputs}) {{ {casts} }}", 24))
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = x[~np.isnan(x)]
    for found, name in zip(module(x), FLOATS.values(), strict=True):
        assert found.dtype.name == name
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(np.float32(found), np.float32(x.astype(found.dtype)))


MOVED = """g (int4[2, 4] i, float8e5m2[2, 4] f, bool c) => (y, z) {
    one = Constant <value = float {0.5}> ()
    turned = Transpose (i)
    y = DequantizeLinear (turned, one)
    z = If (c) <
        then_branch = a () => (p) { p = Transpose (f) },
        else_branch = b () => (q) { q = CastLike (y, f) }
    >
}"""


def test_they_are_moved_and_cross_the_boundary(tmp_path):
    onnx.save(parse(MOVED, 24, 10), path := tmp_path / "moved.onnx")
    module = ts.compile(path)
    i = np.arange(-4, 4).reshape(2, 4).astype(ml_dtypes.int4)
    f = normal(2, 4).astype(ml_dtypes.float8_e5m2)
    y, z = module(i, f, np.array(True))
    np.testing.assert_array_equal(y, np.float32(i).T / 2)
    assert z.dtype == f.dtype and z.tobytes() == f.T.tobytes()
    assert module(i.view("uint8"), f, np.array(False))[1].tolist() == y.tolist()
    with pytest.raises(TypeError, match="float8_e4m3fn, expected float8_e5m2"):
        module(i, f.view(ml_dtypes.float8_e4m3fn), np.array(True))
    assert Check(path, ts.compile, module).run({}, {}).agrees


def test_arithmetic_on_them_is_refused():
    with pytest.raises(ts.Error, match="input 0 is float8e4m3fn, which opset 21 does not allow"):
        ts.compile(parse("g (float8e4m3fn[2] x) => (y) { y = Add (x, x) }", 21))


@pytest.mark.slow
def test_blocks_of_every_type():
    x, scales, cases = normal(5, 6), np.abs(normal(5, 2)) + np.float32(0.1), []
    for name in ("int4", "uint2", "float8_e4m3fn", "float4_e2m1fn"):
        levels, zeros = (np.abs(t).astype(getattr(ml_dtypes, name)) for t in (x, scales))
        powers = Const(scales.astype(ml_dtypes.float8_e8m0fnu))
        blocks = {"axis": 1, "block_size": 4}
        cases.append(Case("DequantizeLinear", Const(levels), powers, output_dtype=1, **blocks))
        given = None if "float" in name else Const(zeros)
        cases.append(Case("DequantizeLinear", levels, scales, given, **blocks))
    compare_cases(cases, 25, peer=onnx_reference)


@pytest.mark.slow
def test_packed_weights_are_decoded_exactly():
    cases = []
    sizes = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q8_0": 34, "q8_1": 36, "mxfp4": 17}
    for name, size in ({n: 8 * size for n, size in sizes.items()} | {"q4_k": 144}).items():
        # Without its second bit, no byte is the top of an infinite scale.
        packed = RANDOM.integers(0, 256, 2 * size, np.uint8) & 0xBF
        attributes = {"format": f"gguf:{name}", "shape": [2, 256]}
        cases.append(Case("DequantizePacked", Const(packed), **attributes))
    compare_cases(cases, 29, 0, onnx_reference)
