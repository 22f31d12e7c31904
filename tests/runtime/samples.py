"""Models that the tests of the runtime and of its bindings share."""

from support import normal

import tensorsmith as ts
from tensorsmith.runtime.description import MAGIC
from tensorsmith.target import this_machine

IMAGE = normal(1, 3, 8, 8)


def small_network(*, batch=1, seed=0, classes=5):
    graph = ts.Graph()
    x = graph.input("data", (batch, 3, 8, 8), "float32")
    x = ts.ops.relu(ts.ops.conv(x, normal(4, 3, 3, 3, seed=seed), strides=(2, 2)))
    features = ts.ops.reshape(x, (-1, 36))
    graph.output("logits", ts.ops.matmul(features, normal(36, classes, seed=seed)))
    graph.output('fea"tures \U0001f408', features)
    return graph


def bad_libraries(library, folder):
    """Files that every loader must refuse, each with a pattern for the reason."""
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
    }
    cases = {folder / "missing.so": "[nN]o such file", folder / "folder.so": "a folder"}
    (folder / "folder.so").mkdir()
    for name, (content, reason) in contents.items():
        (folder / f"{name}.so").write_bytes(content)
        cases[folder / f"{name}.so"] = reason
    return cases
