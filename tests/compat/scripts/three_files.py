"""An MXNet model through Relay to three files and to one library, and both run.

Takes the target and the folder of the recorded model.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tvm
from tvm import relay
from tvm.contrib import cc, graph_executor, graph_runtime

from tensorsmith.frontends.mxnet.params_file import read_weights

target, files = sys.argv[1], Path(sys.argv[2])
device = tvm.context(target, 0)
recorded = np.load(files / "zoo.npz")
image, logits = recorded["data"], recorded["arr_0"]


def check(output):
    tvm.testing.assert_allclose(output.asnumpy(), logits, rtol=0, atol=1e-5 * abs(logits).max())


symbol = SimpleNamespace(tojson=(files / "zoo-symbol.json").read_text)
weights = read_weights(files / "zoo-0000.params")
mod, params = relay.frontend.from_mxnet(symbol, {"data": image.shape}, arg_params=weights)
with relay.build_config(opt_level=3):
    factory = relay.build(mod["main"], target, params=params)

graph, lib, params = factory
lib.save("lib.o")
cc.create_shared("lib.so", ["lib.o"])
Path("graph.json").write_text(graph.json())
Path("weights.params").write_bytes(relay.save_param_dict(params))

# The graph names the library's functions, and gives the shape to allocate for the output.
loaded, tables = tvm.module.load("lib.so"), json.loads(Path("graph.json").read_text())
called = {node["attrs"]["func_name"] for node in tables["nodes"] if node["op"] == "tvm_op"}
assert all(map(loaded.implements_function, called - {"__nop"}))
node, which, _ = tables["heads"][0]
output = tvm.nd.empty(tables["attrs"]["shape"][1][tables["node_row_ptr"][node] + which])

create = tvm.get_global_func("tvm.graph_runtime.create")
packed = create(Path("graph.json").read_text(), loaded, device.device_type, device.device_id)
packed["load_params"](bytearray(Path("weights.params").read_bytes()))
packed["set_input"]("data", tvm.nd.array(image))
packed["run"]()
packed["get_output"](0, output)
check(output)

executor = graph_runtime.create(graph, lib, ctx=device)
executor.set_input(**params)
executor.run(data=image)
check(executor.get_output(0))

factory.export_library("whole.so")
for module in (factory, tvm.runtime.load_module("whole.so")):
    executor = graph_executor.GraphModule(module["default"](device))
    assert executor.get_input_info() == ({"data": image.shape}, {"data": "float32"})
    executor.set_input("data", tvm.nd.array(image, device))
    executor.run()
    check(executor.get_output(0))
    check(executor.get_output(0, tvm.nd.empty(logits.shape)))
