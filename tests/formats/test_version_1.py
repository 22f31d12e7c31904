"""Files that an earlier release wrote still open and work."""

import json
from pathlib import Path

import numpy as np
import pytest
from bindings.programs import INCLUDE, run
from formats.samples import WEIGHT, convolution, layer, product
from support import assert_close, normal, tool

import tensorsmith as ts
from tensorsmith.common.target import processor_model, this_machine
from tensorsmith.compiler.driver.tuning_log import Gain, Origin, read_log
from tensorsmith.runtime.checksums import verify
from tensorsmith.runtime.params import has_checksum
from tensorsmith.tuning import tune_kernel

FILES = Path(__file__).with_name("version1")


@pytest.fixture
def library():
    if this_machine() != "x86_64-linux-gnu":
        pytest.skip("the stored libraries are for x86-64 Linux")
    return lambda name: ts.load_module(FILES / name)


@pytest.mark.hardware
def test_a_kernel(library):
    add, x = library("add.so")["add"], np.float32([1, 2, 3])
    assert [str(parameter) for parameter in add.inputs] == ["x: float32[n]", "y: float32[n]"]
    assert add(x, x).tolist() == [2, 4, 6]
    assert add(ts.tensor(x), [1, 1, 1]).tolist() == [2, 3, 4]
    with pytest.raises(ValueError, match="y"):
        add(x, x[:2])
    assert library("add.so").imported_modules == []


@pytest.mark.hardware
def test_a_kernel_through_todays_header(library, tmp_path):
    source = Path(__file__).parents[1] / "bindings" / "plain.c"
    run(tool("gcc"), INCLUDE, source, "-ldl", "-o", tmp_path / "plain")
    assert run(tmp_path / "plain", FILES / "add.so").endswith(" 6 8\n")


@pytest.mark.parametrize(("folder", "covered"), [(".", "nothing"), ("../checksums", "file")])
def test_checksums_are_optional(folder, covered):
    with (FILES / folder / "layer.so").open("rb") as file:
        assert verify(file, "layer.so") == covered
    data = (FILES / folder / "layer.params").read_bytes()
    assert has_checksum(data) == (covered == "file")
    assert "weights" in ts.load_param_dict(data)


@pytest.mark.hardware
def test_a_zeroed_tail_is_refused_without_a_checksum(library, tmp_path):
    (tmp_path / "add.so").write_bytes((FILES / "add.so").read_bytes()[:-9000] + bytes(9000))
    with pytest.raises(ts.Error, match="ends in zeros"):
        library(tmp_path / "add.so")


@pytest.mark.hardware
@pytest.mark.parametrize("folder", [".", "../checksums"])
def test_a_model_and_its_weights(library, folder):
    module, x = library(f"{folder}/layer.so"), normal(5, 4)
    with pytest.raises(ts.Error, match="has layout"):
        module.load_params(FILES / "graph.params")
    module.load_params(FILES / folder / "layer.params")
    assert_close(module.run({"x": x})["y"], np.maximum(x @ WEIGHT, 0))
    assert module.time_evaluator("main", number=1)(x).mean > 0


@pytest.mark.hardware
def test_the_three_files(library):
    executor = ts.GraphExecutor((FILES / "graph.json").read_text(), library("graph.so"), 1)
    executor.load_params(FILES / "graph.params")
    executor.set_input("x", x := normal(2, 4))
    executor.run()
    assert_close(executor.get_output(0).numpy(), ts.compile(layer(2))(x))


def test_params_are_read_and_written_as_before():
    params = ts.load_param_dict(FILES / "layer.params")
    assert set(params["weights"].numpy().view("float32")) == set(WEIGHT.flat)
    assert ts.save_param_dict(params) == (FILES / "layer.params").read_bytes()


def test_a_tuning_log(tmp_path, caplog):
    lines = list(map(json.loads, (FILES / "tuning.jsonl").read_text().splitlines()))
    entries = read_log(FILES / "tuning.jsonl", lambda origin: True)
    assert len(entries) == len(lines) > 1
    assert isinstance(entries[-1], Gain)

    # A log serves only the machine that it names.
    here, log = vars(Origin.of(ts.Target(), processor_model())), tmp_path / "log"
    log.write_text("".join(json.dumps({**line, "origin": here}) + "\n" for line in lines))
    schedules = (tune_kernel(product(), one, budget=0) for one in (log, tmp_path / "empty"))
    assert len(set(map(repr, schedules))) == 2
    tuned, plain = (ts.compile(convolution(), tuning=one) for one in (log, None))
    assert tuned.get_source("graph") != plain.get_source("graph")
    assert_close(tuned(x := normal(1, 16, 12, 12)), plain(x))
    assert not caplog.records
