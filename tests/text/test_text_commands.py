"""The commands and the examples, run as a user runs them."""

import io
import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from importlib import import_module
from unittest.mock import Mock
from zipfile import ZipFile

import pytest
from bindings.programs import INCLUDE, ROOT, STRICT, cargo, run
from support import tool
from text.tiny import CONTEXT, END
from typer.testing import CliRunner

import tensorsmith as ts
from tensorsmith import te, text
from tensorsmith.cli import text_flags
from tensorsmith.cli.main import app
from tensorsmith.cli.wheels import write_wheel


@pytest.fixture
def invoke(library):
    """Runs a command in this process, and gives what it prints."""

    def printed(command, *flags, typed=None):
        words = [command, str(library), *flags]
        return CliRunner().invoke(app, words, typed, catch_exceptions=False).stdout

    handler = signal.getsignal(signal.SIGINT)
    yield printed
    signal.signal(signal.SIGINT, handler)


@pytest.fixture
def watched(model, spy, monkeypatch):
    """Commands in this process get the model that `spy` watches."""
    monkeypatch.setattr(text, "Model", lambda *_, **__: model)
    return spy


@contextmanager
def started(*arguments, python=(), **streams):
    command = [sys.executable, *python, "-m", "tensorsmith", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    with subprocess.Popen(command, env=environment, **pipes | streams) as process:
        try:
            yield process
        finally:
            process.kill()


def test_generate_imports_little(library, model):
    options = {"temperature": 2, "top_k": 90, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 2}
    options |= {"seed": 1, "max_tokens": 30, "stop": "z"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with started("generate", library, "Once", *flags, python=["-X", "importtime"]) as process:
        printed, imports = process.communicate()
    assert printed.decode() == "".join(model.generate("Once", **options)) + "\n"
    imported = {line.rpartition("|")[2].strip() for line in imports.decode().splitlines()}
    assert "tokenizers" in imported
    heavy = {"torch", "transformers", "onnx", "tensorsmith.compiler.lang", "jinja2", "fastapi"}
    assert not imported & heavy


def test_a_reply_cannot_command_a_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := io.StringIO())
    screen.isatty = lambda: True
    text_flags.show(["\x1b[2J\r\x9b", "\té👩‍🔬\n"])
    assert screen.getvalue() == "\\x1b[2J\\r\\x9b\té👩‍🔬\n\n"


def test_chat(invoke, watched):
    watched.script = [*b"One", END, *b"Two", END, *b"Six", END]
    assert invoke("chat", "--system", "S", typed="a\n\nb\n/new\nc\n") == "One\nTwo\nSix\n"
    prompts = [length for _, length in watched.shapes if length > 1]
    assert prompts == [len(".system\nS..user\na..assistant\n"), len("..user\nb..assistant\n"), 29]


def test_ctrl_c_stops_a_reply_and_not_the_chat(invoke, watched):
    watched.script = [*b"OnTwo", END]

    def interrupt():
        if len(watched.shapes) == 2:
            watched.before_call = lambda: None
            signal.raise_signal(signal.SIGINT)

    watched.before_call = interrupt
    assert invoke("chat", typed="a\nb\n") == "On\nTwo\n"


def test_ctrl_c_that_misses_a_reply(invoke, watched, monkeypatch):
    watched.script = [*b"One", END]
    monkeypatch.setattr("builtins.input", Mock(side_effect=[KeyboardInterrupt, "a", EOFError]))
    assert invoke("chat") == "One\n"


def test_at_a_terminal_a_chat_outlives_a_full_context(library):
    keyboard, terminal = pty.openpty()
    with started("chat", library, "--max-tokens=1", stdin=terminal) as process:
        os.write(keyboard, b"a" * CONTEXT + b"\nHi\n\x04")
        printed, errors = process.communicate()
    os.close(keyboard), os.close(terminal)
    assert (process.returncode, printed.count(b"> ")) == (0, 3)
    assert errors.count(b"error") == errors.count(b"no room in the context of 640; /new") == 1


def test_serve_until_ctrl_c(library):
    with started("serve", library, "--port=0", "--context=50") as process:
        line = process.stdout.readline().decode()
        assert line.startswith("serving tiny at http://127.0.0.1:")
        with closing(HTTPConnection(line.split("/")[2])) as connection:
            body = json.dumps({"prompt": "a" * 49})
            connection.request(
                "POST", "/v1/completions", body, {"Content-Type": "application/json"}
            )
            assert json.load(connection.getresponse())["usage"]["total_tokens"] == 50
            process.send_signal(signal.SIGINT)
            assert process.communicate()[1].strip() == b""
    assert process.returncode == 130


def test_bench(invoke, watched):
    flags = "--prompt-tokens=40", "--new-tokens=3", "--depth=20", "--seconds=0", "--threads=1"
    figures = json.loads(invoke("bench", *flags, "--json"))
    assert watched.shapes == [(1, 20), (1, 40), (1, 40), *[(1, 1)] * 4]
    assert figures.pop("prompt_tokens_per_second") > 0 < figures.pop("new_tokens_per_second")
    assert figures == {"prompt_tokens": 40, "new_tokens": 3, "depth": 20, "threads": 1}
    assert invoke("bench", "--prompt-tokens=0", "--seconds=0").startswith("new ")
    with pytest.raises(text.ContextError, match="holds 640 tokens, and this takes 712"):
        invoke("bench", "--depth=200")


def test_another_library_is_refused(tmp_path):
    x = te.placeholder((1,))
    y = te.compute((1,), lambda i: x[i])
    ts.build(te.create_schedule(y.op), [x, y]).export_library(path := tmp_path / "copy.so")
    with pytest.raises(ts.Error, match="not a language model"):
        text.load(path)
    assert "are for a language model" in str(
        CliRunner().invoke(app, ["bench", str(path), "--depth=1"]).exception
    )


@pytest.mark.parametrize(
    ("command", "package", "module", "extra"),
    [
        ("chat", "tokenizers", "tokenizer", "text"),
        ("chat", "jinja2", "template", "text"),
        ("serve", "fastapi", "server", "serve"),
    ],
)
def test_a_missing_extra_is_named(invoke, monkeypatch, command, package, module, extra):
    monkeypatch.setitem(sys.modules, package, None)
    for name in [name for name in sys.modules if name.startswith(f"tensorsmith.text.{module}")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match=f"needs the package {package}.*`{extra}` extra"):
        invoke(command)


@pytest.mark.slow
def test_the_examples_generate_python_s_tokens(library, model, tmp_path):
    reply = model.generate([1, 2, 3], max_tokens=70, temperature=0)
    list(reply)
    source, program = ROOT / "examples/cpp/generate.cpp", tmp_path / "generate"
    run(tool("g++"), "-std=c++17", *STRICT, INCLUDE, source, "-ldl", "-o", program)
    cargo(tmp_path, "build", "--example", "generate")
    for example in program, tmp_path / "debug/examples/generate":
        assert list(map(int, run(example, library, "70", "1", "2", "3").split())) == reply.tokens


def test_a_wheel_gives_the_language_model(library, model, tmp_path, monkeypatch):
    with ZipFile(write_wheel(library, None, "tiny_talker", "1", tmp_path)) as wheel:
        wheel.extractall(tmp_path)
        assert b"Requires-Dist: tokenizers" in wheel.read("tiny_talker-1.dist-info/METADATA")
    monkeypatch.syspath_prepend(tmp_path)
    both = model, import_module("tiny_talker").load()
    ours, packaged = ("".join(one.generate("Once", max_tokens=20, temperature=0)) for one in both)
    assert packaged == ours != ""
