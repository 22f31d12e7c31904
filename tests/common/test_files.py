"""No output takes the place of an input, or of a file that is not ours."""

import errno
import os
import resource
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest
from support import normal
from typer.testing import CliRunner

import tensorsmith as ts
from tensorsmith.cli.commands import demo
from tensorsmith.cli.main import app
from tensorsmith.common.files import job, open_file, replacing

MODEL = """
<ir_version: 8, opset_import: ["": 17]>
layer (float[2, 4] x) => (float[2, 3] y) { y = MatMul(x, weight) }
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(4, 3), "weight"))
    onnx.save(model, "e.onnx", save_as_external_data=True, location="e.weights", size_threshold=0)
    np.save("x.npy", normal(2, 4))
    return tmp_path


def command(line):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("compile e.onnx -o e.c", "would replace the model"),
        ("compile e.onnx -o a.so --params e.weights", "would replace the model"),
        ("compile e.onnx -o a.so --params a.params --graph sub/../e.onnx", "replace the model"),
        ("compile e.onnx -o soft.so", "would replace the model"),
        ("compile e.onnx -o hard.so", "would replace the model"),
        ("compile e.onnx -o a.so --tuning log --params log", "would replace the model"),
        ("compile e.onnx -o a.so --constant x=x.npy --params x.npy", "would replace the model"),
        ("compile e.onnx -o a.so --quantize int8 --calibration . --params x.npy", "the model"),
        ("compile e.onnx -o net.a", "net.h would replace a file that tensorsmith did not write"),
        ("compile e.onnx -o net.O --params a.params", "net.h would replace a file that"),
        ("compile e.onnx -o other.c", "other.weights would replace a file that"),
        ("compile e.onnx", "e.so would replace a file that"),
        ("compile e.onnx -o a.c --params a.weights", "each need their own file"),
        ("compile e.onnx -o a.cpp --params a.params", "is no .cpp file"),
        ("compile e.onnx -o a.WASM", "is no .wasm file"),
        ("run lib.so -i x.npy -o x.npy", "would replace the model or another input"),
        ("run lib.so -i x.npy -o out.csv", "end the name with .npz"),
        ("run lib.so -i x.npy -o out", "end the name with .npz"),
        ("profile e.onnx --html e.weights", "would replace the model"),
        ("profile e.onnx --html page --trace page", "each need their own file"),
        ("tune e.onnx -o e.weights", "would replace the model"),
    ],
)
def test_a_refused_command_changes_nothing(folder, line, cause):
    command("compile e.onnx -o lib.so")
    os.mkdir("sub")
    os.symlink("e.weights", "soft.so")
    os.link("e.weights", "hard.so")
    for name in ("net.h", "other.weights", "e.so"):
        (folder / name).write_text("/* Calls what was written by tensorsmith. */")
    (folder / "log").touch()
    before = contents(folder)
    with pytest.raises(ts.Error, match=cause):
        command(line)
    assert contents(folder) == before


def test_our_own_side_files_are_replaced(folder):
    (folder / "libnet.h").touch()
    for line in ("-o libnet.c", "-o libnet.C", "-o libnet.a", "", ""):
        command(f"compile e.onnx {line}")
    assert "TSLibrary* net_library" in (folder / "libnet.h").read_text()


def test_suffixes_count_in_any_case():
    command("compile e.onnx")
    for name in ("OUT.NPY", "OUT.Npz"):
        command(f"run e.so -i x.npy -o {name}")
    assert np.load("OUT.NPY").tolist() == np.load("OUT.Npz")["y"].tolist()
    with pytest.raises(ts.Error, match="only as a shared library"):
        ts.load_module("e.so").export_library("net.A")


def test_the_commands_refuse_one_flipped_bit(folder):
    command("compile e.onnx -o e.so --params e.params")
    command("check e.onnx e.so --params e.params")
    for path in (folder / "e.params", folder / "e.so"):
        data = bytearray(whole := path.read_bytes())
        data[-3] ^= 1
        path.write_bytes(data)
        for line in ("check e.onnx e.so", "run e.so -i x.npy"):
            with pytest.raises(ts.Error, match="checksum does not match"):
                command(f"{line} --params e.params")
        with pytest.raises(ts.Error, match=f"{path.name}.*checksum does not match"):
            command(f"inspect {path.name}")
        path.write_bytes(whole)


def test_a_loaded_module_spares_its_weights():
    command("compile e.onnx -o bare.so --params weights")
    module = ts.load_module("bare.so")
    module.load_params("weights")
    with pytest.raises(ts.Error, match="would replace"):
        module.export_library("weights")


def test_the_demo_replaces_only_its_own_files(folder):
    module, photo = ts.compile("e.onnx"), normal(3)
    for labels in ([], ["cat"], ["cat"], []):
        demo._save(module, photo, labels, folder / "demo")
    assert (folder / "demo/labels.txt").read_text() == "cat\n"
    (folder / "demo/labels.txt").write_text("cat\ndog\n")
    with pytest.raises(ts.Error, match=r"labels\.txt would replace"):
        demo._save(module, photo, ["cat"], folder / "demo")


def test_a_job_may_write_again_what_it_made(folder):
    with job():
        for text in (b"one", b"two"):
            with replacing("made") as file:
                file.write(text)
            open_file("made").close()
    assert (folder / "made").read_bytes() == b"two"


def test_a_private_file_stays_private(folder):
    (folder / "a.so").touch(0o600)
    command("compile e.onnx -o a.so")
    assert (folder / "a.so").stat().st_mode & 0o777 == 0o700


def test_a_draft_is_swept_once_its_writer_is_killed(folder):
    script = (
        "from tensorsmith.common.files import replacing\n"
        "with replacing('big') as file: file.write(b'half'), file.flush(), print(), input()"
    )
    (folder / ".notes.partial").write_text("the user's")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", script], **pipes) as writer:
        writer.stdout.readline()
        command("compile e.onnx")
        assert len(list(folder.glob(".big.*.partial"))) == 1
        writer.kill()
    command("compile e.onnx")
    assert [path.name for path in folder.glob(".*")] == [".notes.partial"]


def test_a_full_disk_names_its_folder(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    message = f"cannot write to {folder}: {os.strerror(errno.EFBIG).lower()}"
    with pytest.raises(ts.Error, match=message), replacing("big") as file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, limits[1]))
        try:
            file.truncate(2 << 30)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(folder.glob("*big*"))


def test_a_compiled_module_spares_the_files_of_its_model(folder, monkeypatch):
    module, before = ts.compile("e.onnx"), contents(folder)
    monkeypatch.chdir(folder.parent)
    for name in ("e.onnx", "e.weights"):
        with pytest.raises(ts.Error, match="would replace the model"):
            module.export_library(folder / "a.so", params=folder / name)
    assert contents(folder) == before
