"""Servers, trackers and proxies for tests, ours and TVM's: each a process on 127.0.0.1."""

import importlib.util
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path

import pytest

import tensorsmith as ts
from tensorsmith.rpc import connect_tracker
from tensorsmith.rpc.bundle import server_source
from tensorsmith.rpc.channel import Channel

HOST = "127.0.0.1"

# What the commands run, without the time that they take to import NumPy and Typer.
_SERVICE = """
import sys, types
package = sys.modules["tensorsmith"] = types.ModuleType("tensorsmith")
package.__path__ = [sys.argv[1]]
inner = sys.modules["tensorsmith.rpc"] = types.ModuleType("tensorsmith.rpc")
inner.__path__ = [sys.argv[1] + "/rpc"]
from tensorsmith.rpc import limits, proxy, tracker, tracking
from tensorsmith.rpc.addresses import Endpoint
from tensorsmith.rpc.listening import Door
from tensorsmith.rpc.server.entry_point import main
limits.STALL_SECONDS, tracking._CLAIM_SECONDS = {stall}, {claim}
del sys.argv[1]
"""
_TVM_SERVICE = """
from tvm.rpc import {module}
state = {module}.Popen{name}State({host!r}, **{options})
print("listening on {host}:%d" % state.port, flush=True)
state.thread.join()
"""


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)


def free_port():
    with socket.create_server((HOST, 0)) as holder:
        return holder.getsockname()[1]


def processes_in(folder):
    """The processes that work in `folder`, or once did in a folder there that is now removed."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            if os.readlink(link).startswith(str(folder)):
                found.append(int(link.parent.name))
    return found


class Service:
    """A process whose first line of output ends with its port. Its sessions live in `scratch`."""

    def __init__(self, command, folder):
        self.scratch, self.log = folder / "scratch", folder / "log"
        self.scratch.mkdir(parents=True)
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                env={**os.environ, "TMPDIR": str(self.scratch)},
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        self.port = None

    def await_port(self):
        is_ready = select.select([self.process.stdout], [], [], 300)[0]
        line = self.process.stdout.readline() if is_ready else ""
        assert line, self.log.read_text()
        self.port = int(line.rpartition(":")[2])
        self.address = f"{HOST}:{self.port}"

    def is_clean(self):
        return not any(self.scratch.iterdir()) and not processes_in(self.scratch)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.stdout.close()
        self.process.wait()


class Farm:
    """Starts services, and ends them with its `with` block."""

    def __init__(self, folder):
        self._folder = folder
        self._services = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for service in self._services:
            if service.process.returncode is None:
                service.kill()

    def start(self, *command):
        service = Service(list(map(str, command)), self._folder / f"service{len(self._services)}")
        self._services.append(service)
        service.await_port()
        return service

    def server(self, *options, **limits):
        port = () if "--proxy" in options else ("--port", 0)
        return self._ours("main()", *port, *options, **limits)

    def one_file_server(self, *options, python=(sys.executable,)):
        """-I and -S leave the interpreter its standard library and nothing else."""
        (path := self._folder / "server.py").write_bytes(server_source())
        return self.start(*python, "-I", "-S", path, "--port", 0, *options)

    def tracker(self, port=0, allow=(), **limits):
        return self._ours(f"tracker.run_tracker(Door({HOST!r}, {port}, {allow}))", **limits)

    def proxy(self, tracker=None, allow=(), **limits):
        place = tracker and f"Endpoint({HOST!r}, {tracker.port})"
        return self._ours(f"proxy.run_proxy(Door({HOST!r}, 0, {allow}), {place})", **limits)

    def tvm_server(self, key="", tracker=None, proxy=None):
        port = proxy.port if proxy else None
        return self._tvms("server", "RPCServer", tracker, port, key=key, is_proxy=bool(proxy))

    def tvm_tracker(self):
        return self._tvms("tracker", "TrackerServer")

    def tvm_proxy(self, tracker=None):
        return self._tvms("proxy", "ProxyServer", tracker)

    def _tvms(self, module, name, tracker=None, port=None, **options):
        """What TVM's `Server`, `Tracker` and `Proxy` run in the process that they start."""
        if not importlib.util.find_spec("tvm"):
            pytest.skip("apache-tvm is not installed")
        port = port or free_port()
        options |= {"port": port, "port_end": port + 50}
        options |= {"tracker_addr": (HOST, tracker.port)} if tracker else {}
        program = _TVM_SERVICE.format(module=module, name=name, host=HOST, options=options)
        return self.start(sys.executable, "-c", program)

    def _ours(self, statement, *options, stall=10, claim=5):
        program = _SERVICE.format(stall=stall, claim=claim) + statement
        return self.start(sys.executable, "-S", "-c", program, ts.__path__[0], *options)


def free_devices(tracker, key):
    queues = connect_tracker(tracker.address).summary()["queue_info"]
    return queues.get(key, {}).get("free", 0)


def channel_with(incoming):
    """A channel whose peer sends `incoming` and then no more, and ignores what it is sent."""
    source, sink = os.pipe()
    with open(sink, "wb") as file:
        file.write(incoming)
    return Channel("the peer", FileIO(source), FileIO(os.devnull, "w"))
