"""A function of a library on a server, which takes what a local one takes."""

from __future__ import annotations

import json
import math
import re
import struct
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError, ExecutionError
from tensorsmith.rpc import wire_names
from tensorsmith.rpc.channel import MalformedError
from tensorsmith.rpc.client.connection import Connection
from tensorsmith.rpc.client.remote_tensor import RemoteTensor, SessionDevice
from tensorsmith.rpc.packets import I32, U64, Code, Handle, Place, Tag, frame
from tensorsmith.runtime import abi
from tensorsmith.runtime.arguments import Arguments, literal
from tensorsmith.runtime.description import Parameter, Signature
from tensorsmith.runtime.device import Device
from tensorsmith.runtime.function import Function, Rooms, placed_on
from tensorsmith.runtime.tensor import Tensor, from_dlpack, tensor
from tensorsmith.runtime.timing import Plan, Timings

_WRONG_OUTPUT = re.compile(r"output '(.*)' has shape (\([\d, ]*\)), expected \(([\d, ]*)\)", re.S)
# TVM's defaults: how often the clock may read zero, and no pause, flushing or preparation.
_PLAIN_TIMING = (100, 0, 1, 0, "")


class Held:
    """A server's function or module, which is released with this object."""

    def __init__(self, connection: Connection, handle: Any, tag: Tag) -> None:
        self.connection = connection
        self.handle = Handle(connection.expect(handle, Handle).number, tag)
        connection.discard_with(self, Code.RELEASE, Handle(self.handle.number))

    def __call__(self, *arguments: Any) -> Any:
        """The tensors among `arguments` stay referenced, and so allocated, during the call."""
        return self.connection.call(self.handle.number, *map(_on_wire, arguments))

    def member(self, name: str) -> Held | None:
        found = self.connection.call(wire_names.GET_FUNCTION, self.handle, name, False)
        return None if found is None else Held(self.connection, found, Tag.FUNCTION)


class RemoteFunction(Function):
    """Remote tensors are used in place. Any other is sent, and if it is an output fetched back."""

    def __init__(self, module: Held, signature: Signature) -> None:
        self._module = module
        self._connection = module.connection
        self._host = SessionDevice(abi.CPU, connection=module.connection)
        self._signature = signature
        self.name = signature.name
        self.inputs = signature.inputs
        self.outputs = signature.outputs
        self.state = signature.state
        self._in_place = {}

    def __call__(self, *arguments: Any) -> Any:
        connection, count = self._connection, len(self._signature.parameters)
        ours = [
            x.encoded for x in arguments if type(x) is RemoteTensor and x.connection is connection
        ]
        if len(ours) == len(arguments) == count:
            connection.exchange(frame(Code.CALL, self._start + b"".join(ours)))
            return None
        results = self._call(self._with_defaults(arguments))
        return results[0] if len(results) == 1 else results or None

    def _results(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        return self._call(arguments)

    def _call(self, given: Sequence[Any], rooms: Rooms | None = None) -> tuple[Any, ...]:
        sent = self._send_all(given)
        if len(given) < len(self._signature.parameters):
            outputs = self._outputs_for(sent)
            return tuple(x.numpy() if x.device == self._host else x for x in outputs)
        self._remote(*sent)
        for item, copy, is_output in zip(given, sent, self._signature.is_output, strict=True):
            if is_output and copy is not item:
                (Tensor(item) if isinstance(item, np.ndarray) else from_dlpack(item)).copyfrom(copy)
        return ()

    def _time(self, plan: Plan, device: Device, *given: Any) -> Timings:
        given = placed_on(device, given)
        return self.timer(plan, Place(device.device_type, device.device_id))(*self.complete(given))

    def complete(self, given: Sequence[Any]) -> list[Any]:
        """Every parameter, on the server. Outputs that are not given come from one run."""
        sent = self._send_all(self._with_defaults(given))
        if len(sent) == len(self._signature.parameters):
            return sent
        return self._in_order(sent, self._outputs_for(sent))

    def timer(self, plan: Plan, place: Place | None = None) -> Callable[..., Timings]:
        """A function that times calls with every parameter, which are on the server already."""
        counts = int(plan.number), int(plan.repeat), math.ceil(plan.min_repeat_ms)
        where = place or self._host.place
        settings = self._module.handle, self.name, *where, *counts, *_PLAIN_TIMING
        connection = self._connection
        evaluator = Held(connection, connection.call(wire_names.EVALUATOR, *settings), Tag.FUNCTION)

        def timings(*arguments: Any) -> Timings:
            data = connection.expect(evaluator(*arguments), bytes)
            if len(data) != 8 * plan.repeat:
                raise MalformedError(f"{connection.peer} sent {len(data)} bytes of timings")
            return Timings(struct.unpack(f"<{plan.repeat}d", data))

        return timings

    def _send_all(self, given: Sequence[Any]) -> list[Any]:
        """Every parameter, or the inputs only, as numbers and remote tensors."""
        signature = self._signature
        if len(given) == len(signature.parameters):
            return list(map(self._send, given, signature.parameters, signature.is_output))
        if len(given) == len(self.inputs):
            return list(map(self._send, given, self.inputs, [False] * len(given)))
        raise self._miscounted(given)

    def _outputs_for(self, inputs: Sequence[Any]) -> list[RemoteTensor]:
        """Run on inputs that are on the server, and leave the outputs there, on the inputs' GPU."""
        devices = (item.device for item in inputs if isinstance(item, RemoteTensor))
        device = next((one for one in devices if one.device_type != abi.CPU), self._host)
        connection = self._connection
        if not connection.find(wire_names.RUN):
            return self._guess_outputs(inputs, device)
        text = connection.call(wire_names.RUN, self._remote.handle, *map(_on_wire, inputs))
        try:
            return [
                RemoteTensor(device, memory, tuple(shape), abi.numpy_dtype(parameter.dtype))
                for (memory, shape), parameter in zip(json.loads(text), self.outputs, strict=True)
            ]
        except (ValueError, TypeError, RecursionError, struct.error):
            raise MalformedError(f"{connection.peer} cannot describe the outputs") from None

    @cached_property
    def _remote(self) -> Held:
        return self._connection.expect(self._module.member(self.name), Held)

    @cached_property
    def _start(self) -> bytes:
        return U64.pack(self._remote.handle.number) + I32.pack(len(self._signature.parameters))

    def _send(self, item: Any, parameter: Parameter, is_output: bool) -> Any:
        label = f"{'output' if is_output else 'input'} {parameter.name!r}"
        if isinstance(item, RemoteTensor) and parameter.shape is not None:
            if item.connection is not self._connection:
                raise ArgumentError(f"{label} belongs to another session")
            return item
        (value,) = Arguments.typed([item], [parameter], [is_output]).values
        if value.tag != abi.TAG_TENSOR:
            return abi.read_value(value)
        array = item if hasattr(item, "__dlpack__") else literal(item, parameter, label)
        return tensor(array, self._host)

    def _guess_outputs(self, inputs: Sequence[Any], device: SessionDevice) -> list[RemoteTensor]:
        """TVM's servers pass only tensors that exist. So open sizes are guessed from the inputs,
        and the library, which checks them, says what a wrong one should have been."""
        known = {
            size: actual
            for parameter, item in zip(self.inputs, inputs, strict=True)
            if isinstance(item, RemoteTensor)
            for size, actual in zip(parameter.shape or (), item.shape, strict=False)
            if isinstance(size, str)
        }

        def guess(unknown: int) -> list[tuple[int, ...]]:
            sizes = (output.shape or () for output in self.outputs)
            return [
                tuple(known.get(n, unknown) if isinstance(n, str) else n for n in x) for x in sizes
            ]

        outputs = self._correct(inputs, guess(0), device)
        shapes = [output.shape for output in outputs]
        # A guess of 0 that stands is right, unless the function takes any size.
        pairs = zip(shapes, guess(0), guess(1), strict=True)
        stands = any(size == low != high for x in pairs for size, low, high in zip(*x, strict=True))
        if stands and [x.shape for x in self._correct(inputs, guess(1), device)] != shapes:
            cause = f"the inputs of {self.name} do not determine the sizes of its outputs"
            raise ArgumentTypeError(cause, hint="pass the outputs too")
        return outputs

    def _correct(
        self, inputs: Sequence[Any], shapes: list[tuple[int, ...]], device: SessionDevice
    ) -> list[RemoteTensor]:
        pairs = zip(shapes, self.outputs, strict=True)
        outputs = [device.allocate(shape, abi.numpy_dtype(x.dtype)) for shape, x in pairs]
        for _ in range(len(outputs) + 1):
            try:
                self._remote(*self._in_order(inputs, outputs))
                return outputs
            except ExecutionError as error:
                if not (found := _WRONG_OUTPUT.search(str(error))):
                    raise
            shape = tuple(map(int, re.findall(r"\d+", found[3])))
            for at, parameter in enumerate(self.outputs):
                if (parameter.name, str(outputs[at].shape)) == found.group(1, 2):
                    outputs[at] = device.allocate(shape, abi.numpy_dtype(parameter.dtype))
                    break
        cause = f"the sizes of the outputs of {self.name} change from call to call"
        raise ExecutionError(cause, hint="that needs a tensorsmith server")


def _on_wire(item: Any) -> Any:
    return item.descriptor if isinstance(item, RemoteTensor) else item
