"""Modules: the libraries and the device code that Python programs load."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, BinaryIO, NoReturn

from numpy.typing import NDArray

from tensorsmith.common.errors import ArgumentError, ArgumentTypeError, UnknownNameError
from tensorsmith.common.files import FilesRead, StrPath, job, open_file, replacing
from tensorsmith.runtime import abi, device_code
from tensorsmith.runtime.description import signatures
from tensorsmith.runtime.device import Device, cpu, require_local
from tensorsmith.runtime.device_code import Code
from tensorsmith.runtime.function import Function, Image
from tensorsmith.runtime.params import Params, contents
from tensorsmith.runtime.session import Session
from tensorsmith.runtime.timing import Plan, Timings

# Suffixes that promise something else than a shared library, or one for certain systems.
_EMBEDDABLE = "a c lib o obj"
_OTHER_FORMATS = """bc cc cl cpp csv cu cubin cxx exe gguf gz h h5 hpp html js json jsonl ll metal
metallib npy npz onnx params pb pkl pt pt2 pth ptx py rs s safetensors tar tflite tgz txt weights
whl zip"""
_SYSTEMS = {"dll": ("windows-gnu",), "dylib": ("macos", "ios"), "wasm": ("wasi",)}


class Module:
    """A compiled library. `functions` maps names to functions, and so does `module[name]`."""

    _imported: Sequence[Code] = ()

    def __init__(self, file: BinaryIO, label: StrPath, threads: int | None = None) -> None:
        self._image = Image(file, label, threads)
        self._read: FilesRead = {}
        numbered = enumerate(signatures(self._image.description).values())
        self._adopt([Function(self._image, number, signature) for number, signature in numbered])

    def _adopt(self, functions: Sequence[Function]) -> None:
        self.functions: Mapping[str, Function] = _Functions((f.name, f) for f in functions)
        self._entry = self[self.entry_name]
        self._input_names = [parameter.name for parameter in self._entry.inputs]
        self._output_names = [parameter.name for parameter in self._entry.outputs]

    def __repr__(self) -> str:
        return f"<tensorsmith.Module with {', '.join(self.functions)}>"

    @property
    def entry_name(self) -> str:
        """The function that `run` and calling the module use."""
        return "main" if "main" in self.functions else next(iter(self.functions))

    @property
    def threads(self) -> int:
        """How many threads a call may use."""
        instance = self._image.instance
        return int(instance.library.threads(instance.handle))

    def __getitem__(self, name: str) -> Function:
        return self.functions[name]

    def __call__(self, *arguments: Any) -> Any:
        return self._entry(*arguments)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        """Run the entry function on named inputs. The results are new arrays, in its order."""
        function, names = self._entry, self._input_names
        try:
            is_plain = type(inputs) is dict and len(inputs) == len(names)
            arguments = [*map(inputs.__getitem__, names)] if is_plain else None
        except KeyError:
            arguments = None
        arguments = arguments or function._by_name(inputs)
        results = function._builtin(*arguments)
        if type(results) is not tuple:
            results = function._recover(results, arguments)
        return dict(zip(self._output_names, results))  # noqa: B905 (the keyword is slow)

    def session(self) -> Session:
        """A new owner of the entry function's state, for one stream of calls."""
        return self._entry.session()

    def time_evaluator(
        self,
        name: str,
        device: Device | None = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
    ) -> Callable[..., Timings]:
        """A function that takes the arguments of `name` and times it, in native code.

        After one untimed call it makes `repeat` runs of `number` calls, and raises `number` until a
        run lasts `min_repeat_ms`. Its result has `results`, `mean`, `median`, `min`, `max` and
        `std`, in seconds per call. A GPU is timed by its own clock, without copies from the host.
        """
        device = self._timing_device(device)
        return partial(self[name]._time, Plan(number, repeat, min_repeat_ms), device)

    def _timing_device(self, device: Device | None) -> Device:
        require_local(device)
        device, own = device or cpu(), self._image.device
        if abi.DEVICE_NAMES[device.device_type] not in ("cpu", own):
            raise ArgumentError(f"this module was compiled for {own}, and cannot run on {device}")
        return device

    @property
    def imported_modules(self) -> list[DeviceModule]:
        """The device code of a GPU library, as one module. A library for the CPU has none."""
        codes = self._imported or (self._image.device != "cpu" and self._device_code())
        return [DeviceModule(codes)] if codes else []

    def import_module(self, module: Module) -> None:
        """Run the device code of `module`, such as saved PTX, in place of the library's own."""
        if not isinstance(module, DeviceModule):
            raise ArgumentTypeError(
                f"expected device code, got {type(module).__name__}",
                hint="load a file such as kernels.ptx, or take one of `imported_modules`",
            )
        code = device_code.choose(module._codes, [*device_code.LOADABLE, *device_code.SOURCES])
        device_code.attach(self._image.instance, code)
        self._imported = [code]

    def _device_code(self) -> Sequence[Code]:
        devices = self._image.instance.devices
        return device_code.read_library(devices) if devices else []

    def load_params(self, params: Params) -> None:
        """Give a library that was exported without weights its `.params` file: contents or path."""
        with job() as read:
            instance, data = self._image.instance, contents(params)
        self._read |= read
        if instance.library.load_params(instance.handle, data, len(data)):
            raise instance.error()

    def export_library(self, path: StrPath) -> None:
        """Write the library to `path`. A file already there stays whole until the new one is."""
        _require_suffix(path, self._image.description["target"]["triple"])
        if self._imported and self._imported[0].data not in (c.data for c in self._device_code()):
            raise ArgumentError(
                "a library cannot be exported with device code that was imported into it",
                hint="save that code beside the library, and import it after loading",
            )
        with job(self._read), replacing(path, mode=0o777) as file:
            self._write_library(file, os.path.basename(path))

    def _write_library(self, file: BinaryIO, name: str) -> None:
        while chunk := os.pread(self._image.file.fileno(), 1 << 22, file.tell()):
            file.write(chunk)


class DeviceModule(Module):
    """Device code, in one or more forms. It has no functions: a library launches its kernels."""

    def __init__(self, codes: Sequence[Code]) -> None:
        self._codes = codes
        self.functions = {}

    def __repr__(self) -> str:
        forms = ", ".join(dict.fromkeys(code.format for code in self._codes))
        return f"<tensorsmith.Module with device code: {forms}>"

    def _refuse(self, *_: Any) -> NoReturn:
        raise ArgumentError("device code cannot run alone", hint="pass it to `import_module`")

    _image = _entry = entry_name = property(_refuse)
    __getitem__ = _refuse

    def get_source(self, fmt: str = "") -> str:
        """The kernels' source, or with "ptx" their PTX."""
        if fmt in ("cubin", "metallib"):
            raise ArgumentError(f"a {fmt} is not text", hint="use `save`")
        formats = [fmt] if fmt else [*device_code.SOURCES, "ptx"]
        return device_code.choose(self._codes, formats).data.decode(errors="replace")

    def save(self, path: StrPath, fmt: str = "") -> None:
        """Write the form that `fmt` or else the suffix names, such as "ptx", "cu" or "cl"."""
        code = device_code.choose(self._codes, [fmt.lower() or device_code.format_of(path)])
        with replacing(path) as file:
            file.write(code.data)


class _Functions(dict[str, Function]):
    def __missing__(self, name: str) -> Function:
        hint = f"the functions are {', '.join(self)}"
        raise UnknownNameError(f"there is no function {name!r}", hint=hint)


def _require_suffix(path: StrPath, triple: str) -> None:
    suffix = device_code.format_of(path)
    if suffix in _EMBEDDABLE.split():
        raise ArgumentError(
            f"a loaded module can be exported only as a shared library, not as {path}",
            hint="export the module that `ts.compile` or `ts.build` returns",
        )
    if suffix in _OTHER_FORMATS.split() or not triple.endswith(_SYSTEMS.get(suffix, triple)):
        raise ArgumentError(
            f"cannot write {path}: a shared library for {triple} is no .{suffix} file",
            hint="name the right target" if suffix in _SYSTEMS else "write a .so, .a, .o or .c",
        )


def load_module(path: StrPath, *, threads: int | None = None) -> Module:
    """Load a compiled library. By default it uses one thread per core that the process may use.

    A file of device code, such as kernels.ptx, gives a module for `import_module`.
    """
    if code := device_code.read_file(path):
        return DeviceModule([code])
    module = Module(open_file(path), path, threads)
    _ = module.threads  # A library that cannot run here fails now, not at the first call.
    return module
