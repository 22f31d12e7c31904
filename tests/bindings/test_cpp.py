"""tensorsmith.hpp, and through it the conduct of the C runtime."""

import shutil

import pytest
from bindings.programs import build_cpp, run
from runtime.samples import write_samples
from support import tool

INTERFACE = ["tensors", "functions", "host_functions", "separate_weights", "executor"]
FILES = ["bad_files", "replaced_file"]
FUZZ = ["fuzz_graphs", "fuzz_params"]


def test_interface(samples, tmp_path):
    run(build_cpp("interface", tmp_path), samples, *INTERFACE, *FILES)


def test_the_library_is_a_good_guest(samples, tmp_path):
    program = build_cpp("guest", tmp_path)
    for name in ["threads", "forks", "idle", "affinity", *FUZZ]:
        run(program, samples, name)
    # Freed blocks in glibc's cache for each thread count as in use, and their number varies.
    run(program, samples, "cycles", GLIBC_TUNABLES="glibc.malloc.tcache_count=0")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sanitizers", "programs"),
    [
        (
            "address,undefined",
            {"interface": INTERFACE + FILES, "guest": ["threads", "cycle", *FUZZ]},
        ),
        ("thread", {"guest": ["threads", "cycle"]}),
    ],
)
def test_sanitizers(samples, tmp_path, sanitizers, programs):
    """The runtime and the kernels are built again from their C source, with the checks."""
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    folder = write_samples(shutil.copytree(samples, tmp_path / "samples"), ".c")
    for source in folder.glob("*.c"):
        entry = f"-Wl,--defsym=tensorsmith_library={source.stem}_library"
        library = ["-shared", "-fPIC", f"-I{folder}", entry, "-o", source.with_suffix(".so")]
        run(tool("gcc"), *flags, source, *library, "-lm")
    options = {"ASAN_OPTIONS": "allocator_may_return_null=1", "TSAN_OPTIONS": "halt_on_error=1"}
    for name, tests in programs.items():
        run(build_cpp(name, tmp_path, *flags), folder, *tests, **options)
