"""Weights in files beside the model."""

import numpy as np
import onnx
import pytest
from cli.test_commands import fails
from onnx import numpy_helper
from onnx_text import floats, parse

import tensorsmith as ts
from tensorsmith.cli.input_flags import read_array
from tensorsmith.common import errors
from tensorsmith.frontends.onnx.reader import load_external_data, read_model
from tensorsmith.pipeline import Pipeline
from tensorsmith.quantize import quantize

X, Y = np.ones((1, 4), "f4"), [[25, 29, 33, 37]]
LINKS_OUT = r"data\.bin', which links to .*private.*, outside the model's folder"


@pytest.fixture
def external(tmp_path):
    """The path of a model whose two constants share one file."""
    model = parse("g (float[1, 4] x) => (y) { z = MatMul (x, w)  y = Add (z, b) }")
    arrays = {"w": floats(4, 4), "b": np.ones(4, "f4")}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in arrays.items())
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="data.bin", size_threshold=0)
    return path


def test_external_data_is_found_from_anywhere_and_through_links(external, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ts.compile("model/model.onnx")(X).tolist() == Y
    for file in list(external.parent.iterdir()):
        file.rename(tmp_path / f"blob{file.suffix}")
        file.symlink_to(f"../blob{file.suffix}")
    assert ts.compile(external)(X).tolist() == Y


def test_missing_or_short_external_data_is_named(external):
    data = external.with_name("data.bin")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(errors.ModelError, match=r"'b' is in 'data\.bin', which is cut short"):
        ts.compile(external)
    data.unlink()
    with pytest.raises(FileNotFoundError, match=r"data\.bin"):
        ts.compile(external)


@pytest.mark.parametrize("absolute", [False, True])
def test_external_data_cannot_leave_the_folder(external, tmp_path, absolute):
    outside = external.with_name("data.bin").rename(tmp_path / "data.bin")
    model = onnx.load(external, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = str(outside) if absolute else "../data.bin"
    external.write_bytes(model.SerializeToString())
    with pytest.raises(errors.ModelError, match=r"data\.bin', which is outside the model's folder"):
        ts.compile(external)


def move_behind_link(file, place):
    place.parent.mkdir(parents=True, exist_ok=True)
    file.rename(place)
    file.symlink_to(place)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (None, "model/inner/weights"),
        ("hub/repo/blobs/1", f"hub/blobs/ab/{'ab' * 32}"),
        (f"hub/blobs/cd/{'cd' * 32}", f"hub/blobs/ab/{'ab' * 32}"),
    ],
    ids=["inside", "shared data", "both shared"],
)
def test_links_are_followed_inside_the_folder_and_a_hub_cache(external, tmp_path, model, data):
    if model:
        move_behind_link(external, tmp_path / model)
    move_behind_link(external.with_name("data.bin"), tmp_path / data)
    (tmp_path / "alias").symlink_to(external.parent)
    assert ts.compile(tmp_path / "alias/model.onnx")(X).tolist() == Y


@pytest.mark.parametrize(
    "route",
    [ts.compile, lambda path: quantize(path, X), lambda path: Pipeline(path, {}).run()],
    ids=["compile", "quantize", "pipeline"],
)
def test_a_link_cannot_carry_off_another_file(external, tmp_path, route):
    move_behind_link(external.with_name("data.bin"), tmp_path / "private")
    with pytest.raises(errors.ModelError, match=LINKS_OUT):
        route(external)


def test_nor_when_only_the_reference_reads_it(external, tmp_path):
    ts.compile(external).export_library(tmp_path / "model.so")
    move_behind_link(external.with_name("data.bin"), tmp_path / "private")
    assert "outside the model's folder" in fails("check", external, "model.so", folder=tmp_path)


def test_nor_by_way_of_a_file_beside_the_model(external, tmp_path):
    move_behind_link(external, tmp_path / "blobs/model")
    move_behind_link(external.with_name("data.bin"), tmp_path / "blobs/data")
    move_behind_link(tmp_path / "blobs/data", tmp_path / "blobs/private/key")
    with pytest.raises(errors.ModelError, match=LINKS_OUT):
        read_model(external)


def stored_in(location):
    tensor = numpy_helper.from_array(floats(4), "k")
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    return tensor


def test_functions_and_input_files_are_confined_too(tmp_path):
    model = parse("""g () => (y) { y = local.f () }
        <domain: "local", opset_import: ["": 19]>
        f () => (y) { y = Constant <value = float {0}> () }
    """)
    (folder := tmp_path / "model").mkdir()
    (folder / "sub").mkdir()
    (folder / "sub/data.bin").write_bytes(floats(4).tobytes())
    tensor = model.functions[0].node[0].attribute[0].t
    tensor.CopyFrom(stored_in("sub/data.bin"))
    (folder / "x.pb").write_bytes(tensor.SerializeToString())
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    load_external_data(model, folder)
    assert numpy_helper.to_array(tensor).tolist() == [0, 1, 2, 3]
    move_behind_link(folder / "sub", tmp_path / "private")
    for read, name in ((read_model, "m.onnx"), (read_array, "x.pb")):
        with pytest.raises(errors.ModelError, match=LINKS_OUT):
            read(str(folder / name))


def test_a_model_in_memory_does_not_reach_into_the_working_folder(external, tmp_path, monkeypatch):
    monkeypatch.chdir(external.parent)
    model = onnx.load(external, load_external_data=False)
    with pytest.raises(errors.ModelError, match="pass the model's path"):
        Pipeline(model, {"workspace": tmp_path / "work"}).run()
    assert not (tmp_path / "work/outputs").exists()


def test_data_that_no_node_needs_is_not_written_over(external):
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer.append(stored_in("spare.params"))
    external.write_bytes(model.SerializeToString())
    (spare := external.with_name("spare.params")).write_bytes(floats(4).tobytes())
    fails("compile", external, "--params", spare, folder=external.parent)
    assert spare.read_bytes() == floats(4).tobytes()
