"""`tvm.rpc`: the native client, whose modules then take TVM's arrays."""

from __future__ import annotations

from typing import Self

from tensorsmith import rpc
from tensorsmith.compat import runtime_modules  # noqa: F401 (it wraps remote modules)
from tensorsmith.compat.wrappers import Wrapper, wrap


class _Session(Wrapper):
    spelling = "tvm.rpc.RPCSession"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.native.close()

    def cl(self, dev_id: int = 0) -> object:
        return self.native.opencl(dev_id)

    def gpu(self, dev_id: int = 0) -> object:
        return self.native.cuda(dev_id)


class _Tracker(Wrapper):
    spelling = "tvm.rpc.TrackerSession"

    def close(self) -> None:
        """The native one holds no connection between questions."""


wrap.register(rpc.Session, _Session)


def connect(url: str, port: int, key: str = "", session_timeout: float = 0) -> _Session:
    return _Session(rpc.connect(url, port, key, session_timeout))


def connect_tracker(url: str, port: int) -> _Tracker:
    return _Tracker(rpc.connect_tracker(url, port))
