"""Objects, static libraries and C source, each linked into a program by the system's compiler."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from compiler.codegen.foreign import exchange, execute, program, small_cnn
from support import assert_close, normal, tool

import tensorsmith as ts
from tensorsmith.compiler.codegen.library_data import Data, check_size
from tensorsmith.compiler.codegen.toolchain import RUNTIME, Toolchain, zig


@pytest.fixture(scope="module")
def models():
    """They differ only in their weights."""
    return {"first": ts.compile(small_cnn(seed=1)), "second": ts.compile(small_cnn(seed=2))}


def link_and_compare(models, files, folder, *flags):
    for module, file in zip(models.values(), files, strict=True):
        module.export_library(folder / file)
    headers = [Path(file).with_suffix(".h") for file in files]
    (folder / "main.c").write_text(program(dict(zip(models, headers, strict=True))))
    options = ["-O1", f"-I{RUNTIME / 'include'}", "-Wl,--fatal-warnings", *flags]
    execute([tool("gcc"), *options, "main.c", *files, "-lm", "-pthread", "-o", "main"], folder)
    image = normal(1, 3, 32, 32)
    calls = [(module, [image]) for module in models.values()]
    for scores, module in zip(exchange(["./main"], folder, calls), models.values(), strict=True):
        assert_close(scores, module(image))


@pytest.mark.parametrize("files", [("first.o", "second.o"), ("libfirst.a", "libsecond.a")])
def test_two_models_link_into_one_program(models, files, tmp_path):
    link_and_compare(models, files, tmp_path)


@pytest.mark.slow
def test_a_fully_static_program_works(models, tmp_path):
    link_and_compare(models, ("libfirst.a", "second.o"), tmp_path, "-static")


def test_gcc_builds_the_source_with_no_warning(models, tmp_path):
    flags = ["-std=c11", "-Werror", "-Wno-psabi"]
    link_and_compare(models, ("first.c", "second.o"), tmp_path, *flags)


@pytest.mark.slow
def test_the_source_runs_on_posix_threads_alone(models, tmp_path):
    """This is the code for threads that macOS and iOS get."""
    link_and_compare(models, ("first.c", "second.c"), tmp_path, "-U__linux__", "-march=native")


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_source_checks_for_what_its_flags_chose(models, compiler, tmp_path):
    models["first"].export_library(tmp_path / "net.c")
    (tmp_path / "main.c").write_text(program({"net": "net.h"}))
    cc = [tool("gcc")] if compiler == "gcc" else [zig(), "clang", f"-I{zig().parent}/lib/include"]
    options = ["-O2", "-Werror", "-Wno-psabi", "-fPIC", "-I.", "-c", "net.c"]
    calls = [(models["first"], [normal(1, 3, 32, 32)])]
    execute([*cc, *options, "-march=icelake-server", "-mavx2", "-mbmi2"], tmp_path)
    execute([tool("gcc"), f"-I{RUNTIME / 'include'}", "main.c", "net.o", "-lm"], tmp_path)
    with pytest.raises(RuntimeError, match=r"status 1: this processor lacks .*avx2.*avx512vbmi2"):
        exchange([tool("qemu-x86_64"), "-cpu", "Nehalem", "./a.out"], tmp_path, calls)
    with pytest.raises(RuntimeError, match="compile this file with -fno-fast-math"):
        execute([*cc, *options, "-ffast-math"], tmp_path)


def test_the_header_stands_alone_in_c_and_cpp(models, tmp_path):
    models["first"].export_library(tmp_path / "my-model.v2.o")
    (tmp_path / "use.c").write_text(
        '#include "my-model.v2.h"\nint main() { return !my_model_v2_library(); }'
    )
    for compiler in ("gcc", "g++"):
        execute([tool(compiler), "-Wall", "-Werror", "use.c", "my-model.v2.o", "-lm"], tmp_path)
        execute(["./a.out"], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("triple", ["aarch64-ios", "x86_64-windows-gnu", "wasm32-wasi"])
def test_archives_for_other_formats_prefix_every_symbol(triple, tmp_path):
    graph = ts.Graph()
    graph.output("y", ts.ops.add(graph.input("x", (8,), "float32"), normal(8)))
    module = ts.compile(graph, triple)
    module.export_library(tmp_path / "libnet.a")
    listing = execute([tool("llvm-nm"), "--defined-only", "-g", "-j", "libnet.a"], tmp_path)
    symbols = {line.lstrip("_") for line in listing.split() if not line.endswith(":")}
    assert "net_library" in symbols
    assert [
        s for s in symbols if "net_" not in s and not s.startswith(("real@", "xmm@", "ymm@"))
    ] == []
    with pytest.raises(ts.Error, match=r"write a static library, net\.a"):
        module.export_library(tmp_path / "net.o")
    module.export_library(tmp_path / "net.c")
    source = (tmp_path / "net.c").read_text()
    assert Toolchain(ts.Target(triple), tmp_path).uncached_object("built", source).exists()


def test_a_file_name_that_cannot_name_symbols_is_refused(models, tmp_path):
    with pytest.raises(ts.Error, match="'3d' cannot name them"):
        models["first"].export_library(tmp_path / "3d.o")
    assert not list(tmp_path.iterdir())


def test_other_targets_refuse_weights_beyond_two_gigabytes():
    data = Data({}, [(0, np.broadcast_to(np.uint8(0), 2**31))])
    with pytest.raises(ts.Error, match="holds at most 2,000,000,000 bytes of weights"):
        check_size(data, ts.Target("aarch64-linux-gnu"))


HUGE = """
    import resource, sys
    import numpy as np
    import tensorsmith as ts

    size = 1_150_000_000
    graph = ts.Graph()
    total = x = graph.input("x", (1,), "uint8")
    for last in (3, 40):
        weight = np.zeros(size, np.uint8)
        weight[0], weight[-1] = last - 1, last
        total = ts.ops.add(total, ts.ops.max(ts.ops.add(x, weight), keepdims=True))
    graph.output("total", total)
    ts.compile(graph).export_library(sys.argv[1])
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / (2 * size))
    print(ts.load_module(sys.argv[1])(np.array([1], np.uint8))[0])
"""


@pytest.mark.slow
@pytest.mark.hardware
def test_weights_beyond_two_gigabytes_link_and_run(tmp_path):
    if ts.Target("cpu").triple != "x86_64-linux-gnu":
        pytest.skip("only x86-64 Linux takes this many weights")
    library = tmp_path / "huge.so"
    try:
        command = [sys.executable, "-c", textwrap.dedent(HUGE), library]
        copies, total = subprocess.check_output(command, text=True).splitlines()
        assert library.stat().st_size > 2**31
    finally:
        library.unlink(missing_ok=True)
    assert float(copies) < 1.3
    assert int(total) == 1 + 4 + 41
