"""The files that hold a model's weights, and where they may lie.

A model from a stranger could else name a private file as its weights, and give it out as a result.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath

import onnx
from google.protobuf.message import Message

from tensorsmith.common.errors import FileError, ModelError
from tensorsmith.common.files import open_file

# Where a hub cache keeps the files that its repositories share, relative to the cache.
_SHARED_BLOB = re.compile(r"blobs/[0-9a-f]{2}/[0-9a-f]{64}")


def external_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Those in any graph, function or attribute."""
    if not isinstance(message, onnx.TensorProto):
        for field, value in message.ListFields():
            if field.message_type:
                for item in [value] if isinstance(value, Message) else value:
                    yield from external_tensors(item)
    elif message.data_location == onnx.TensorProto.EXTERNAL:
        yield message


def entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def location(tensor: onnx.TensorProto) -> PurePath:
    """The file with the data of `tensor`, relative to the model's folder."""
    return PurePath(entries(tensor).get("location", "").replace("\\", "/"))


def refusal(tensor: onnx.TensorProto, cause: str, hint: str | None = None) -> ModelError:
    where = f"the data of {tensor.name!r} is in {str(location(tensor))!r}"
    return ModelError(f"{where}, {cause}", hint=hint)


def confine(message: Message, path: Path) -> None:
    """Refuse external data that does not belong to the file `path`, which held `message`."""
    by_file = {entries(tensor).get("location", ""): tensor for tensor in external_tensors(message)}
    for written, tensor in by_file.items():
        name = location(tensor)
        if name.anchor or ".." in name.parts or not name.parts or "\0" in written:
            raise refusal(tensor, "which is outside the model's folder")
        # Other engines may take a backslash as part of the name.
        for file in (_real(path.parent / name), _real(path.parent / written)):
            if not _belongs(file, path):
                cause = f"which links to {file}, outside the model's folder"
                raise refusal(tensor, cause, "if that file holds its weights, copy it there")
        # The job must not write over it, even if no node that is compiled needs it.
        with suppress(FileError):
            open_file(path.parent / name).close()


def _belongs(file: Path, model: Path) -> bool:
    """In a hub cache, the model's folder holds only links."""
    target = _real(model)
    if file.is_relative_to(_real(model.parent)) or file.parent == target.parent:
        return True
    cache = target.parent.parent.parent
    is_cached = model.is_symlink() and file.is_relative_to(cache)
    return is_cached and bool(_SHARED_BLOB.fullmatch(file.relative_to(cache).as_posix()))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
