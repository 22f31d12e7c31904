"""The log, and what `compile` makes of it."""

import json

import pytest
from support import assert_close, normal

import tensorsmith as ts
from tensorsmith.common.target import processor_model
from tensorsmith.compiler.driver.tuning_log import (
    Gain,
    Origin,
    Trial,
    append,
    read_tuning,
    resume,
)

TARGET = ts.Target()
HERE = Origin.of(TARGET, processor_model())


def test_later_gains_replace_earlier_ones_and_trials_are_not_used(tmp_path, caplog):
    log = tmp_path / "log"
    append(log, HERE, Gain({"a": {"rows": 3}, "b": {"rows": 4}}, 2, 1))
    append(log, HERE, Gain({"a": {"rows": 5}}, 1, 0.5))
    append(log, HERE, Trial("c", {"rows": 6}, 2, ratio=0.1))
    assert read_tuning(log, TARGET) == {"a": {"rows": 5}, "b": {"rows": 4}}
    assert not caplog.records


def test_damaged_and_foreign_lines_are_skipped_with_a_warning(tmp_path, caplog):
    log = tmp_path / "log"
    append(log, Origin(HERE.target, "another processor"), Gain({"a": {"rows": 3}}, 2, 1))
    append(log, Origin.of(ts.Target("wasm32-wasi"), "board"), Gain({"b": {"rows": 3}}, 2, 1))
    append(log, HERE, Gain({"c": {"rows": "three"}}, 2, 1))
    append(log, HERE, Trial(["c"], {}, 1, ratio=1))
    with log.open("ab") as file:
        file.write(json.dumps({"tensorsmith_tuning": 2}).encode() + b"\n[]\n\xff\xfe\n\n")
        file.write(b'{"tensorsmith_tuning": 1, "orig')
    append(log, HERE, Gain({"d": {"rows": 4}}, 2, 1))
    assert read_tuning(log, TARGET) == {"d": {"rows": 4}}
    assert "line 1: from another machine ('another processor'" in caplog.text
    assert "line 2: from another machine ('board'" in caplog.text
    assert "line 3 and 4 more: damaged" in caplog.text
    assert "line 5: not in version 1" in caplog.text


def test_a_boards_gains_serve_a_cross_compiler_but_not_another_boards_search(tmp_path):
    board = ts.Target("riscv64-linux-musl")
    append(log := tmp_path / "log", Origin.of(board, "pi"), Gain({"a": {"rows": 3}}, 2, 1))
    assert read_tuning(log, board) == {"a": {"rows": 3}}
    assert resume(log, Origin.of(board, "phone")) == []


def test_a_file_of_another_kind_is_refused_and_left_alone(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(b"\x08\x08 something else")
    with pytest.raises(ts.Error, match="not a tuning log"):
        resume(path, HERE)
    assert path.read_bytes() == b"\x08\x08 something else"
    with pytest.raises(FileNotFoundError):
        read_tuning(tmp_path / "missing", TARGET)


def test_compile_follows_the_log_and_the_cache_tells_logs_apart(tmp_path):
    graph, data = ts.Graph(), normal(1, 16, 12, 12)
    graph.output("y", ts.ops.conv(graph.input("x", data.shape), normal(16, 16, 3, 3)))
    results = []
    for tile in (0, 2):
        choices = {"(1, 16, 12, 12) to (1, 16, 10, 10)": {"winograd tile": tile}}
        append(tmp_path / "log", HERE, Gain(choices, 2, 1))
        module = ts.compile(graph, tuning=tmp_path / "log")
        assert ("winograd" in module.get_source("graph")) == bool(tile)
        results.append(module(data))
    assert_close(*results)
    assert (results[0] != results[1]).any()
    exact = ts.compile(graph, tuning=tmp_path / "log", winograd=False)
    assert (exact(data) == results[0]).all()
