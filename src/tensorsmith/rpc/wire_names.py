"""The functions that a client finds by name."""

UPLOAD = "tvm.rpc.server.upload"
DOWNLOAD = "tvm.rpc.server.download"
REMOVE = "tvm.rpc.server.remove"
LOAD = "tvm.rpc.server.load_module"
GET_FUNCTION = "tvm.rpc.server.ModuleGetFunction"
METADATA = "ffi.ModuleGetFunctionMetadata"
EVALUATOR = "runtime.RPCTimeEvaluator"

# Every library of ours has these, under any server.
DESCRIBE = "tensorsmith_describe"
LOAD_PARAMS = "tensorsmith_load_params"

# Only our server has these. A function that changes takes the next number.
MACHINE = "tensorsmith.machine.1"
LOAD_WITH_THREADS = "tensorsmith.load_module.1"
THREADS = "tensorsmith.threads.1"
RUN = "tensorsmith.run.1"
