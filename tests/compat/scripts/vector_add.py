"""Kernels in the spellings of 0.6 to 0.19, saved as objects and linked. Takes the target."""

import sys

import numpy as np
import tvm
from tvm import te
from tvm.contrib import cc

target = sys.argv[1]
assert tvm.runtime.enabled(target)

length = tvm.var("length")
left = tvm.placeholder((length,), name="left")
right = te.placeholder((length,), name="right")
total = tvm.compute(left.shape, lambda *at: left(*at) + 2 * right(*at), name="total")
schedule = tvm.create_schedule(total.op)
if target != "llvm":
    block, thread = schedule[total].split(total.op.axis[0], factor=16)
    schedule[total].bind(block, tvm.thread_axis("blockIdx.x"))
    schedule[total].bind(thread, te.thread_axis("threadIdx.x"))
built = tvm.build(schedule, [left, right, total], target, target_host="llvm", name="axpy")

built.export_library("whole.so")
built.export_library("through_cc.so", fcompile=cc.create_shared, options=["-lm"], cc="cc")
built.save("axpy.o")
cc.create_shared("linked.so", ["axpy.o"])
modules = [built, *map(tvm.runtime.load_module, ("whole.so", "through_cc.so", "linked.so"))]
if target != "llvm":
    code = {"cuda": "axpy.ptx", "opencl": "axpy.cl"}[target]
    built.imported_modules[0].save(code)
    modules[-1].import_module(tvm.runtime.load_module(code))

device = tvm.device(target, 0)
assert device.exist
a, b = np.arange(37, dtype=left.dtype), np.ones(37, right.dtype)
for module in modules:
    for function in (module, module["axpy"], module.get_function("axpy")):
        result = tvm.nd.empty((37,), total.dtype, device)
        function(tvm.nd.array(a, device), tvm.nd.array(b, ctx=device), result)
        np.testing.assert_array_equal(result.asnumpy(), a + 2)
        np.testing.assert_array_equal(result.copyto(tvm.cpu()).numpy(), a + 2)
