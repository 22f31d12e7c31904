import struct
from pathlib import Path

import numpy as np
import onnx
import pytest
import tifffile
from PIL import Image
from support import normal
from typer.testing import CliRunner

import tensorsmith as ts
from tensorsmith.cli.input_flags import read_inputs
from tensorsmith.cli.main import app
from tensorsmith.cli.photos import Layout, Preparation
from tensorsmith.runtime.description import Parameter

PAIR = [Parameter("a", "float32", (2,)), Parameter("b=c", "float32", (2,))]
A, B = normal(2), normal(2, seed=1)
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
BYTES = Parameter("x", "uint8", ("h", "w", 3))


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("photo.png")


@pytest.mark.parametrize(
    "options",
    [
        ["both.npz"],
        ["a=both.npz", "b=c=both.npz"],
        ["a=big_endian.npy", "b=c=one.npz"],
        ["a.pb", "b=c=unnamed.pb"],
    ],
)
def test_arrays_come_from_every_format(options):
    np.savez_compressed("both.npz", **{"a": A, "b=c": B})
    np.savez("one.npz", B)
    np.save("big_endian.npy", A.astype(">f4"))
    onnx.save_tensor(onnx.numpy_helper.from_array(A, "a"), "a.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(B), "unnamed.pb")
    np.testing.assert_equal(inputs := read_inputs(options, PAIR), {"a": A, "b=c": B})
    assert inputs["a"].dtype == np.float32


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("a=objects.npy", "no plain array"),
        ("a=short.npz", "cut short"),
        ("a=short.png", "cannot read the photo"),
        ("a=empty", "it is empty"),
        ("a=text", "is not a .npy"),
        ("a=absent", "no such file"),
        ("extra.npz", "holds 'a', 'z'"),
        ("z=extra.npz", "names no input"),
        ("photo.png", "names no input"),
        ("a=photo.png", "does not take one photo"),
    ],
)
def test_bad_files_are_named(option, message, tmp_path):
    np.save("objects.npy", np.array([{}]))
    np.savez("extra.npz", a=A, z=B)
    (tmp_path / "short.npz").write_bytes((tmp_path / "extra.npz").read_bytes()[:100])
    (tmp_path / "short.png").write_bytes((tmp_path / "photo.png").read_bytes()[:70])
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("1,2\n3,4\n")
    with pytest.raises(ts.Error, match=message):
        read_inputs([option], PAIR)


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("1", 1, "png", (255, 255, 255)),
        ("L", 77, "bmp", (77, 77, 77)),
        ("LA", (0, 0), "png", (255, 255, 255)),
        ("P", (10, 20, 30), "gif", (10, 20, 30)),
        ("RGBA", (255, 0, 0, 51), "png", (255, 204, 204)),
        ("CMYK", (255, 0, 0, 0), "tiff", (0, 255, 255)),
        ("I;16", 100 * 257, "png", (100, 100, 100)),
        ("F", 0.2, "tiff", (51, 51, 51)),
    ],
)
def test_photos_of_any_mode_look_as_in_a_viewer(mode, colour, suffix, expected):
    Image.new(mode, (3, 2), colour).save(f"flat.{suffix}")
    pixels = read_inputs([f"flat.{suffix}"], [BYTES])["x"]
    np.testing.assert_array_equal(pixels, np.broadcast_to(expected, (2, 3, 3)))


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("dtype", "white"), [("bool", 1), ("uint8", 255), ("uint16", 65535), ("float32", 1)]
)
def test_in_a_tiff_zero_may_be_white(dtype, white, compression):
    stored = np.array([[0, white]], dtype)
    for photometric, expected in (("minisblack", [0, 255]), ("miniswhite", [255, 0])):
        tifffile.imwrite("a.tif", stored, photometric=photometric, compression=compression)
        assert read_inputs(["a.tif"], [BYTES])["x"][0, :, 0].tolist() == expected


def test_white_is_the_top_of_the_stated_depth():
    tifffile.imwrite("a.tif", np.frombuffer(bytes.fromhex("fff33300"), "<u2").reshape(1, 2))
    sixteen, twelve = (struct.pack("<HHIH", 258, 3, 1, bits) for bits in (16, 12))
    Path("a.tif").write_bytes(Path("a.tif").read_bytes().replace(sixteen, twelve))
    Path("a.pgm").write_bytes(b"P5 2 1 4095 " + bytes.fromhex("0fff0333"))
    Image.fromarray(np.uint16([[7, 13107]])).save("a.png", transparency=7)
    for name in ("a.tif", "a.pgm", "a.png"):
        assert read_inputs([name], [BYTES])["x"][0, :, 0].tolist() == [255, 51]


@pytest.mark.parametrize(
    ("dtype", "channels", "options", "message"),
    [
        *((dtype, 1, {}, "no known range") for dtype in ("i1", "i2", "i4", "u4", "f4")),
        ("f8", 1, {}, "a TIFF .* not supported"),
        ("f4", 1, {"byteorder": ">", "compression": "zlib"}, "not supported"),
        ("u2", 3, {"photometric": "rgb", "planarconfig": "separate"}, "not supported"),
    ],
)
def test_a_tiff_that_would_be_misread_is_refused(dtype, channels, options, message):
    tifffile.imwrite("a.tif", np.full((channels, 4, 6), 100, dtype).squeeze(), **options)
    with pytest.raises(ts.Error, match=message):
        read_inputs(["a.tif"], [BYTES])


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS).save("turned.png", exif=exif)
    np.testing.assert_array_equal(read_inputs(["turned.png"], [BYTES])["x"], np.rot90(PIXELS, -1))


@pytest.mark.parametrize(
    ("shape", "how", "expected"),
    [
        (("n", 3, 4, 6), Preparation(), PIXELS.transpose(2, 0, 1)[None] / 255),
        ((4, 6, 3), Preparation(bgr=True, white=255, mean="9"), PIXELS[..., ::-1] - 9.0),
        ((*"nhwc",), Preparation(crop="2", layout=Layout.NHWC), PIXELS[None, 1:3, 2:4] / 255),
        ((1, 4, 6), Preparation(), [PIXELS @ [0.299, 0.587, 0.114] / 255]),
    ],
)
def test_photos_are_laid_out_and_normalised(shape, how, expected):
    found = read_inputs(["photo.png"], [Parameter("x", "float32", shape)], how)["x"]
    np.testing.assert_allclose(found, np.float32(expected), atol=0.51 / 255, strict=True)


@pytest.mark.parametrize(("option", "shape"), [("8", (8, 12, 3)), ("5x7", (5, 7, 3))])
def test_resize_takes_a_size_or_the_shorter_side(option, shape):
    assert read_inputs(["photo.png"], [BYTES], Preparation(resize=option))["x"].shape == shape


@pytest.mark.parametrize(
    ("shape", "how", "message"),
    [
        ((1, 3, 8, 8), Preparation(), "--resize or --crop to make it 8x8"),
        ((*"nchw",), Preparation(), "give --layout"),
        ((1, 3, 4, 6), Preparation(layout=Layout.NHWC), "as nhwc"),
        ((1, 3, 4, 6), Preparation(mean="124,116,104"), "--white 255"),
        ((1, 3, 4, 6), Preparation(std="1,2"), "cannot read --std"),
        ((1, 3, 4, 6), Preparation(resize="0"), "cannot read --resize"),
        ((1, 3, 4, 6), Preparation(crop="9"), "cannot crop"),
    ],
)
def test_nothing_about_a_photo_is_guessed(shape, how, message):
    with pytest.raises(ts.Error, match=message):
        read_inputs(["photo.png"], [Parameter("x", "float32", shape)], how)


def test_run_takes_a_photo():
    graph = ts.Graph()
    graph.output("y", -graph.input("x", (1, 3, 2, 2)))
    ts.compile(graph).export_library("model.so")
    command = "run model.so -i photo.png --crop 2 --mean 0.1,0.2,0.3 --std 0.5 -o y.npy"
    assert CliRunner().invoke(app, command).exit_code == 0
    expected = (PIXELS[1:3, 2:4] / 255 - [0.1, 0.2, 0.3]) / -0.5
    np.testing.assert_allclose(np.load("y.npy")[0], expected.transpose(2, 0, 1), atol=1e-6)
