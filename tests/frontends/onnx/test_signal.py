import numpy as np
import pytest
from onnx_cases import Case, Const, Open, compare_cases, onnx_reference, run_cases
from support import assert_close, normal

import tensorsmith as ts


def test_every_kind_of_length_from_one_library():
    signals = [normal(3, length, 2) for length in (1, 2, 7, 12, 64, 400, 1 << 16)]
    for x, (y,) in zip(signals, run_cases(Case("DFT", Open(signals))), strict=True):
        expected = np.fft.fft(x.astype("float64") @ [1, 1j])
        assert_close(y, np.stack([expected.real, expected.imag], -1))


def test_options_of_dft():
    real, spectrum = normal(19, 10, 3, 1), normal(2, 6, 2)
    cases = [
        Case("DFT", real, Const(16), Const(1), onesided=1),
        Case("DFT", real, np.array(7), Const(-3), inverse=1),
        Case("DFT", spectrum, inverse=1, onesided=1),
        Case("DFT", spectrum, Const(13), inverse=1, onesided=1),
        Case("DFT", spectrum.astype("float64"), Const(4)),
    ]
    compare_cases(cases, opset=20, peer=onnx_reference)


def test_the_axis_of_dft_is_1_before_opset_20():
    compare_cases([Case("DFT", normal(2, 4, 3, 2))], opset=17, peer=onnx_reference)


def test_stft():
    x = Open([normal(2, 200, 1), normal(1, 24, 1)])
    cases = [
        Case("STFT", x, Const(10), Const(normal(24))),
        Case("STFT", normal(1, 30, 2), np.array(3), None, np.array(8), onesided=0),
    ]
    compare_cases(cases, opset=17, peer=onnx_reference)


@pytest.mark.parametrize("opset", [17, 29])
def test_windows_and_mel_filters(opset):
    size = Open([np.array(9), np.array(32)])
    edges = np.array(20, "float32"), Const(4000, "float32")
    cases = [
        Case("HannWindow", size),
        Case("HammingWindow", size, periodic=0),
        Case("BlackmanWindow", Const(10), output_datatype=11),
        Case("MelWeightMatrix", size, Const(64), Const(8000), *edges),
    ]
    compare_cases(cases, opset=opset, peer=onnx_reference)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("DFT", normal(2, 4, 3)), "1 or 2 parts, got 3"),
        (Case("DFT", normal(2, 4, 2), None, Const(-1)), "last axis holds the parts"),
        (Case("STFT", normal(1, 4, 1), Const(1), normal(8)), "frame of 8 does not fit"),
        (Case("STFT", normal(1, 9, 1), Const(0), normal(8)), "step must be positive"),
    ],
)
def test_refusals(case, message):
    with pytest.raises(ts.Error, match=message):
        run_cases(case)
