"""Models that the tests of the runtime and of its bindings share.

`python -m runtime.samples FOLDER` writes them there.
"""

import sys
from pathlib import Path

from support import normal

import tensorsmith as ts
from tensorsmith import te
from tensorsmith.common.target import this_machine
from tensorsmith.runtime.description import MAGIC

IMAGE = normal(1, 3, 8, 8)


def small_network(*, batch=1, seed=0, classes=5):
    graph = ts.Graph()
    x = graph.input("data", (batch, 3, 8, 8), "float32")
    x = ts.ops.relu(ts.ops.conv(x, normal(4, 3, 3, 3, seed=seed), strides=(2, 2)))
    features = ts.ops.reshape(x, (-1, 36))
    graph.output("logits", ts.ops.matmul(features, normal(36, classes, seed=seed)))
    graph.output('fea"tures \U0001f408', features)
    return graph


def kernels():
    """`add` and `outer` have parallel loops, and `through_host` calls "sample.scale"."""
    n = te.var("n")
    a, b = (te.placeholder((n,), name=name) for name in "ab")
    c = te.compute((n,), lambda i: a[i] + b[i], name="c")
    scaled = te.extern(a.shape, [a], lambda x, y: te.call_packed("sample.scale", x[0], y[0], 3))
    table = te.compute((n, n), lambda i, j: a[i] * a[j], name="table")
    functions = []
    for name, tensors in {
        "add": [a, b, c],
        "through_host": [a, scaled],
        "outer": [a, table],
    }.items():
        result = tensors[-1]
        schedule = te.create_schedule(result.op)
        if result is not scaled:
            schedule[result].parallel(result.op.axis[0])
        functions.append(ts.lower(schedule, tensors, name))
    return ts.build(functions)


def write_samples(folder, suffix=".so"):
    """What the tests in C, C++ and Rust load, with the results that Python gets."""
    folder.mkdir(parents=True, exist_ok=True)
    static, batched = ts.compile(small_network()), ts.compile(small_network(batch="n"))
    kernels().export_library(folder / f"kernels{suffix}")
    batched.export_library(folder / f"model{suffix}")
    batched.export_library(folder / f"apart{suffix}", params=folder / "apart.params")
    static.export_library(
        folder / f"graph{suffix}", params=folder / "graph.params", graph=folder / "graph.json"
    )
    IMAGE.tofile(folder / "image.bin")
    static(IMAGE)[0].tofile(folder / "logits.bin")
    if suffix == ".so":
        cases = bad_libraries(folder / "kernels.so", folder).items()
        (folder / "bad.txt").write_text("".join(f"{path.name} {why}\n" for path, why in cases))
    return folder


def bad_libraries(library, folder):
    """Files that every loader must refuse, each with words of the reason."""
    data = library.read_bytes()
    version = data.find(MAGIC) + len(MAGIC)
    triple = this_machine().encode()
    elsewhere = data.replace(triple, b"z" + triple[1:])
    contents = {
        "empty": (b"", "is empty"),
        "text": (b"version https://git-lfs.github.com/spec/v1\n" * 9, "not a tensorsmith library"),
        "foreign": (data.replace(MAGIC, bytes(16)).replace(b"__tvm_", b"______"), "not a tensors"),
        "by_tvm": (data.replace(MAGIC, bytes(16)), "built by TVM"),
        "newer": (data[:version] + b"\2" + data[version + 1 :], "format version 2, expected 1"),
        "elsewhere": (elsewhere[:18] + b"\x15" + elsewhere[19:], "compiled for z"),
        **{f"cut{n}": (data[:n], "cut short") for n in (9, 64, 700, 5000, len(data) - 1)},
        **{
            f"zeros{n}": (data[:-n] + bytes(n), "ends in zeros")
            for n in (16, 4096, len(data) // 2, len(data) - 64)
        },
    }
    cases = {folder / "missing.so": "o such file", folder / "folder.so": "a folder"}
    (folder / "folder.so").mkdir()
    for name, (content, reason) in contents.items():
        (folder / f"{name}.so").write_bytes(content)
        cases[folder / f"{name}.so"] = reason
    return cases


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]))
