"""What a server, a tracker and a proxy refuse, and that they go on afterwards."""

import os
import socket
import struct
from contextlib import ExitStack
from unittest import mock

import pytest
from rpc.farm import HOST, channel_with, wait_until
from rpc.samples import X, add_one_on

import tensorsmith as ts
from tensorsmith import rpc
from tensorsmith.rpc import limits, wire_names
from tensorsmith.rpc.client.connection import Connection
from tensorsmith.rpc.greetings import MAGIC, Greeting
from tensorsmith.rpc.listening import Door
from tensorsmith.rpc.packets import I32, U64, Code, Handle, Stream, Tag, blob, frame, sequence
from tensorsmith.rpc.tracking import MAGIC as TRACKER_MAGIC
from tensorsmith.rpc.tracking import encode_message

STALL = 1.0


@pytest.fixture(scope="module")
def server(lasting_farm):
    return lasting_farm.server(stall=STALL)


@pytest.fixture(scope="module")
def services(lasting_farm, server):
    others = {
        "tracker": lasting_farm.tracker(stall=STALL),
        "proxy": lasting_farm.proxy(stall=STALL),
    }
    return {"server": server, **others}


@pytest.fixture
def session(server):
    with rpc.connect(server.address, timeout=30) as session:
        yield session
    assert "Traceback" not in server.log.read_text()


def all_that_comes(connection):
    connection.settimeout(20)
    try:
        return b"".join(iter(lambda: connection.recv(4096), b""))
    except ConnectionResetError:
        return b""


def test_only_loopback_is_open_unless_networks_are_named():
    with mock.patch("socket.create_server") as bind, pytest.raises(ts.Error, match="--allow NET"):
        Door("0.0.0.0", 0)
    bind.assert_not_called()
    with pytest.raises(ts.Error, match="cannot read --allow"):
        Door(HOST, 0, ["everyone"])
    door = Door(HOST, 0, ["10.1.0.0/16, 127.0.0.1"])
    with door.socket, pytest.raises(ts.Error, match=r"cannot listen on .*in use"):
        assert [*map(door.allows, ["10.1.2.3", HOST, "10.2.0.1", "::1"])] == [1, 1, 0, 0]
        Door(*door.endpoint)


def test_who_is_not_allowed_hears_nothing(farm):
    allow = "127.0.0.2"
    for service, hello in [
        (farm.server("--allow", allow), Greeting("client", "other").encode()),
        (farm.proxy(allow=[allow]), Greeting("client", "").encode()),
        (farm.tracker(allow=[allow]), TRACKER_MAGIC + bytes(4)),
    ]:
        for source in HOST, allow:
            with socket.create_connection((HOST, service.port), 20, (source, 0)) as connection:
                connection.sendall(hello)
                assert bool(all_that_comes(connection)) == (source == allow)


def test_a_door_of_another_user_s_stays_shut(caplog):
    with mock.patch("os.geteuid", return_value=os.geteuid() + 1):
        door = Door(HOST, 0)
    with door.socket, socket.create_connection(door.endpoint):
        assert door.accept() is None
    assert f"--allow-user {os.geteuid()} would let in" in caplog.text


def test_names_cannot_leave_the_folder(session, server, tmp_path):
    (outside := tmp_path / "outside").write_text("kept")
    for name in [str(outside), "../up", "a/b", "..", ".", "", "a\0b", "a\\b", "x" * 300]:
        for attempt in session.download, session.remove, session.load_module:
            with pytest.raises(OSError, match="cannot use the name"):
                attempt(name)
        with pytest.raises(OSError, match="cannot use the name"):
            session.upload(bytes(1 << 20), name)
    (folder,) = server.scratch.iterdir()
    assert outside.read_text() == "kept" and not any(folder.iterdir())
    assert os.stat(folder).st_mode & 0o777 == 0o700


def test_handles_and_bounds_are_checked(session, libraries):
    session.upload(libraries / "kernels.so")
    module, connection = session.load_module("kernels.so"), session._connection
    tensor, function = ts.tensor(X, session.cpu()), module["add_one"]._remote.handle.number
    fits, place = tensor.descriptor, session.cpu().place

    def read(descriptor, size):
        request = frame(Code.READ, descriptor.encode() + U64.pack(size))
        connection.exchange(request, into=memoryview(bytearray(16)))

    def write(descriptor, size):
        request = frame(Code.WRITE, descriptor.encode() + U64.pack(size), size)
        connection.exchange(request, Stream.of(bytes(size)))

    longer, shifted = fits._replace(shape=(4,)), fits._replace(offset=2**64 - 4)
    for attempt, message in [
        (lambda: read(fits, 13), "do not fit"),
        (lambda: read(shifted, 8), "do not fit"),
        (lambda: write(fits._replace(offset=4), 12), "do not fit"),
        (lambda: connection.call(function, longer, longer), "do not fit"),
        (lambda: connection.call(function, fits._replace(shape=(2**62, 4)), fits), "do not fit"),
        (lambda: connection.system_call(Code.COPY, longer, longer, None), "do not fit"),
        (lambda: read(fits._replace(memory=id(X)), 4), "has no handle"),
        (lambda: read(fits._replace(memory=function), 4), "is not memory"),
        (lambda: connection.call(fits.memory), "is not a function"),
        (lambda: connection.call(function, "text", fits), "neither a tensor nor a number"),
        (lambda: connection.call(wire_names.THREADS, Handle(function, Tag.MODULE)), "argument 0"),
        (lambda: connection.call("os.system", "true"), "has no function"),
    ]:
        with pytest.raises(ts.Error, match=message):
            attempt()
    assert tensor.numpy().tolist() == X.tolist()
    # A call that was checked once is not made again after its memory has gone.
    other = connection.system_call(Code.ALLOCATE, fits, None)
    connection.call(function, fits, freed := fits._replace(memory=other.number))
    connection.system_call(Code.FREE, place, other)
    with pytest.raises(ts.Error, match="has no handle"):
        connection.call(function, fits, freed)


@pytest.mark.parametrize(
    ("packet", "message"),
    [
        (frame(Code.CALL, more=2**63), "bytes, 17,179,869,184 at most"),
        (frame(Code.FIND, I32.pack(2**31 - 1), more=1 << 30), "values, 4,096 at most"),
        (frame(Code.FIND, I32.pack(1) + I32.pack(8) + U64.pack(1 << 30), 1 << 30), "too large"),
        (frame(Code.FIND, I32.pack(1) + I32.pack(70)), "unknown tag 70"),
        (frame(Code.FIND, sequence(["name"]) + b"extra"), "5 bytes are left"),
        (frame(Code.FIND, sequence(["name"])[:-1]), "in the middle of a value"),
        (frame(Code.READ, bytes(16) + I32.pack(65) + bytes(4)), "the rank 65"),
        (frame(99), "unknown code 99"),
        (frame(Code.FIND, more=9), "stalled for 1 s"),
    ],
)
def test_a_bad_packet_ends_its_session_with_the_reason(session, server, packet, message):
    with pytest.raises(ConnectionError, match=message):
        session._connection.exchange(packet)
    wait_until(server.is_clean)


def test_a_trickle_counts_as_a_stall(session):
    channel = session._connection._channel
    channel.write(frame(Code.FIND, I32.pack(1) + I32.pack(Tag.STRING) + U64.pack(500), 500))
    for _ in range(100):
        if channel.is_readable(0.1):
            break
        channel.write(b"x")
    assert b"stalled" in channel.begin(0)


def test_bad_and_stalled_greetings_are_dropped_and_hold_up_nobody(services, libraries):
    starts = [
        b"",
        b"GET / HTTP/1.1\r\n\r\n",
        *(struct.pack("<ii", MAGIC, n) for n in (9, -1, 2**30)),
    ]
    messages = [I32.pack(2**30), I32.pack(9), I32.pack(50_000) + b"[" * 50_000]
    messages += map(encode_message, [[99], {}, [4, "a", "", float("nan")], [3, "a", "b"]])
    with ExitStack() as stack:
        connections = []
        for kind, service in services.items():
            for start in [*starts, *(TRACKER_MAGIC + x for x in messages if kind == "tracker")]:
                connections.append(socket.create_connection((HOST, service.port)))
                stack.enter_context(connections[-1]).sendall(start)
        with rpc.connect(services["server"].address) as session:
            assert add_one_on(session, libraries) == [2, 3, 4]
        assert rpc.connect_tracker(services["tracker"].address).summary()["queue_info"] == {}
        assert set(map(all_that_comes, connections)) <= {b"", TRACKER_MAGIC}
    assert not any("Traceback" in service.log.read_text() for service in services.values())


def test_sessions_are_counted(farm):
    server = farm.server()
    with ExitStack() as stack:
        for _ in range(limits.SESSIONS):
            stack.enter_context(rpc.connect(server.address))
        with pytest.raises(ConnectionError, match="already has 16 sessions"):
            rpc.connect(server.address)


def older_sequence(tags, payload):
    return struct.pack(f"<{len(tags) + 1}i", len(tags), *tags) + payload


@pytest.mark.parametrize(
    ("version", "first"),
    [
        (b"0.8.0", frame(Code.FIND, older_sequence([11], blob(wire_names.UPLOAD.encode())))),
        (b"0.8.0", frame(Code.ATTRIBUTE, older_sequence([6, 0], struct.pack("<iiq", 1, 0, 0)))),
        (b"0.8.0", frame(Code.ALLOCATE, older_sequence([7, 4], bytes(32)))),
        (b"0.7.0", b""),
    ],
)
def test_a_client_with_the_older_encoding_is_refused_in_that_encoding(server, version, first):
    with socket.create_connection((HOST, server.port)) as connection:
        start = Greeting("client", "").encode()
        connection.sendall(start)
        assert connection.recv(4096) == Greeting("server", "").encode()
        connection.sendall(frame(Code.INIT, blob(version) + I32.pack(0)) + first)
        reply = all_that_comes(connection).removeprefix(frame(Code.RETURN, I32.pack(0)))
    assert reply == frame(Code.EXCEPTION, older_sequence([11], blob(text := reply[28:])))
    assert b"needs TVM 0.22 or later" in text


@pytest.mark.parametrize(
    "reply",
    [
        frame(Code.RETURN, older_sequence([4], b"")),
        frame(Code.EXCEPTION, older_sequence([11], blob(b"protocol version mismatch"))),
    ],
)
def test_a_server_with_the_older_encoding_is_refused(reply):
    with pytest.raises(ConnectionError, match=r"encoding of TVM 0\.20 or earlier"):
        Connection(channel_with(reply), timeout=5)
