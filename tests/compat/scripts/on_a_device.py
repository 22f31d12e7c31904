"""A TensorIR schedule, built for a phone and then timed through a tracker, a proxy and a server.

Takes the target that this machine runs, and the three ports.
"""

import sys

import numpy as np
import tvm
from tvm import rpc, te
from tvm.support import utils, xcode

kind, (tracker, proxy, server) = sys.argv[1], map(int, sys.argv[2:])
sources = []


@tvm.register_global_func("tvm_callback_metal_compile")
def compile_for_the_phone(source, target):
    sources.append(source)
    return xcode.compile_metal(source, sdk="iphoneos")


x = te.placeholder((tvm.runtime.convert(100),), name="x")
y = te.compute(x.shape, lambda *at: x(*at) * 3.0, name="y")
function = te.create_prim_func([x, y]).with_attr("global_symbol", "triple")
schedule = tvm.s_tir.Schedule(tvm.IRModule.from_expr(function))
(loop,) = schedule.get_loops(block=schedule.get_sblock("y"))
block, thread = schedule.split(loop, [None, 8])
schedule.bind(block, "blockIdx.x")
schedule.bind(thread, "threadIdx.x")

phone = tvm.target.Target("metal", host={"kind": "llvm", "mtriple": "arm64-apple-darwin"})
for sdk in ("iphoneos", "macosx"):
    built = tvm.compile(schedule.mod, target=phone)
    built.export_library(f"{sdk}.dylib", fcompile=xcode.create_dylib, arch="arm64", sdk=sdk)
assert "kernel void" in sources[0]

folder = utils.tempdir()
tvm.compile(schedule.mod, kind).export_library(folder.relpath("here.so"))
for connect in (
    lambda: rpc.connect_tracker("127.0.0.1", tracker).request("phone"),
    lambda: rpc.connect("127.0.0.1", proxy, key="phone"),
    lambda: rpc.connect("127.0.0.1", server),
):
    with connect() as remote:
        remote.upload(folder.relpath("here.so"))
        module, device = remote.load_module("here.so"), remote.opencl(0)
        given = tvm.runtime.tensor(np.arange(100, dtype=x.dtype), device)
        result = tvm.runtime.tensor(np.zeros(100, dtype=x.dtype), device)
        assert module.entry_name == "triple"
        assert module.time_evaluator(module.entry_name, device, number=2)(given, result).mean > 0
        np.testing.assert_array_equal(result.asnumpy(), given.numpy() * 3)
