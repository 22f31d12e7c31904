"""A client's files. They are in the working directory of its process, and cannot name another."""

from __future__ import annotations

import os
import shutil

from tensorsmith.common.errors import FileError, accessing
from tensorsmith.common.files import open_file, replacing
from tensorsmith.rpc.packets import Packet, Stream

_LONGEST_NAME = 255


def confined(name: str) -> str:
    is_plain = name.isprintable() and not {"/", "\\"} & set(name) and name not in ("", ".", "..")
    if not is_plain or len(name.encode()) > _LONGEST_NAME:
        hint = "a session's files have plain names, with no folder"
        raise FileError(f"cannot use the name {name[:_LONGEST_NAME]!r}", hint=hint)
    return name


def upload(name: str, contents: Packet) -> None:
    if contents.left > (free := shutil.disk_usage(".").free):
        raise FileError(f"cannot write {confined(name)}: {free:,} bytes of the disk are free")
    with replacing(confined(name), durable=False) as file:
        for chunk in contents.chunks():
            file.write(chunk)


def download(name: str) -> Stream:
    return Stream.from_file(open_file(confined(name)))


def remove(name: str) -> None:
    with accessing(name, "remove"):
        os.unlink(confined(name))
