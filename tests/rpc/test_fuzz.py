"""Damaged conversations, from fixed seeds. Nothing but a `ts.Error` may come of one."""

import random
import struct
from contextlib import suppress

import pytest
from rpc.farm import HOST, channel_with

import tensorsmith as ts
from tensorsmith.rpc import wire_names
from tensorsmith.rpc.addresses import Endpoint
from tensorsmith.rpc.client.connection import Connection
from tensorsmith.rpc.client.remote_session import Session
from tensorsmith.rpc.greetings import Greeting, is_whole, read_greeting
from tensorsmith.rpc.listening import Door
from tensorsmith.rpc.packets import (
    U64,
    VERSION,
    Code,
    Descriptor,
    ElementType,
    Handle,
    Packet,
    Place,
    Tag,
    blob,
    frame,
    sequence,
)
from tensorsmith.rpc.server import session_devices
from tensorsmith.rpc.server.session_process import Activity, Worker
from tensorsmith.rpc.tracker import _Pool
from tensorsmith.rpc.tracking import MAGIC, encode_message

CPU = Place(1, 0)
EXTREMES = [0, 1, 2, 3, 7, 9, 64, 65, 255, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, 2**63, 2**64 - 1]

rounds = pytest.mark.parametrize("count", [300, pytest.param(5000, marks=pytest.mark.slow)])


def tensor(handle):
    return Descriptor(handle, CPU, ElementType(2, 32, 1), (3,))


def call(function, *arguments):
    return frame(Code.CALL, U64.pack(function) + sequence(arguments))


def system(code, *arguments):
    return frame(code, sequence(arguments))


# Handles count up from 1. The kernel is `add_one`; no damage to its name gives one that crashes.
REQUESTS = [
    frame(Code.INIT, blob(VERSION) + sequence([])),
    *(
        system(Code.FIND, name)
        for name in (wire_names.LOAD, wire_names.GET_FUNCTION, wire_names.RUN)
    ),
    *(
        system(Code.FIND, name)
        for name in (wire_names.UPLOAD, wire_names.DOWNLOAD, wire_names.EVALUATOR)
    ),
    call(1, "kernels.so"),
    call(2, Handle(7, Tag.MODULE), "add_one", False),
    system(Code.ALLOCATE, tensor(0), None),
    system(Code.ALLOCATE_BYTES, CPU, 12, 64, ElementType(2, 32, 1)),
    frame(Code.WRITE, tensor(9).encode() + blob(struct.pack("<3f", 1, 2, 3))),
    call(8, tensor(9), tensor(10)),
    call(3, Handle(8, Tag.FUNCTION), tensor(10)),
    system(Code.COPY, tensor(11), tensor(9), None),
    frame(Code.READ, tensor(9).encode() + U64.pack(12)),
    call(4, "file", b"contents"),
    call(5, "file"),
    call(6, Handle(7, Tag.MODULE), "add_one", 1, 0, 1, 1, 0, 100, 0, 1, 0, ""),
    system(Code.ATTRIBUTE, CPU, 0),
    system(Code.FREE, CPU, Handle(9)),
    system(Code.RELEASE, Handle(7)),
]


def damaged(messages, seed):
    chance, messages = random.Random(seed), list(map(bytearray, messages))
    for _ in range(chance.randint(1, 3)):
        message = chance.choice(messages)
        at = chance.randrange(len(message) + 1)
        match chance.randrange(6):
            case 0:
                message[at : at + 1] = chance.randbytes(1)
            case 1 | 2:
                width = chance.choice([4, 8])
                message[at & ~3 : (at & ~3) + width] = U64.pack(chance.choice(EXTREMES))[:width]
            case 3:
                message[at : at + chance.randrange(9)] = chance.randbytes(chance.randrange(9))
            case 4:
                messages.insert(chance.randrange(len(messages)), message[:])
            case 5:
                del message[at:]
    return b"".join(messages)


def any_value(chance):
    number = chance.choice([*EXTREMES, *range(14)])
    signed = number - 2**63 if number >= 2**63 or chance.random() < 0.1 else number
    element = ElementType(*chance.choice([(2, 32, 1), (0, 0, 0), (255, 255, 65535), (6, 8, 1)]))
    shape = tuple(chance.choices([0, 3, 3, 2**62], k=chance.randrange(3)))
    place = chance.choice([CPU, CPU, Place(3, 0), Place(-1, -1)])
    descriptor = Descriptor(number, place, element, shape, chance.choice([0, 0, 1, number]))
    scalars = [
        None,
        True,
        signed,
        float("nan"),
        "",
        "add_one",
        "file",
        b"",
        b"bytes",
        place,
        element,
    ]
    return chance.choice([*scalars, *[Handle(number), descriptor, tensor(number)] * 3])


@pytest.fixture
def serve(libraries, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(session_devices, "_physical_bytes", lambda: 1 << 20)

    def serve(data):
        """The replies."""
        (library := tmp_path / "kernels.so").unlink(missing_ok=True)
        library.hardlink_to(libraries / "kernels.so")
        with channel_with(data) as channel, suppress(ConnectionError):
            channel.write = lambda reply: replies.append(bytes(reply))
            replies = []
            Worker(channel, Activity(), 5).serve()
        return b"".join(replies)

    return serve


def test_the_undamaged_requests_do_their_work(serve):
    replies = serve(b"".join(REQUESTS))
    assert struct.pack("<3f", 3, 4, 5) in replies and b"contents" in replies
    assert replies.count(b"Error") == 1 and replies.endswith(b"closed the connection")


@rounds
def test_damaged_requests(serve, count):
    replies = [serve(damaged(REQUESTS, seed)) for seed in range(count)]
    assert sum(b"malformed" in reply for reply in replies) > count / 4


@rounds
def test_well_formed_requests_with_wild_values(serve, count):
    refusals = 0
    for seed in range(count // 10):
        chance, requests = random.Random(seed), REQUESTS[:-2]
        for _ in range(100):
            values = [any_value(chance) for _ in range(chance.randrange(4))]
            code, function = chance.randint(9, 21), chance.randrange(12)
            requests.append(chance.choice([system(code, *values), call(function, *values)]))
        replies = serve(b"".join(requests))
        assert replies.endswith(b"closed the connection")
        refusals += replies.count(b"Error")
    assert refusals > count


@rounds
def test_values_come_back_as_they_were_encoded(count):
    for seed in range(count):
        chance = random.Random(seed)
        values = [*(any_value(chance) for _ in range(chance.randrange(8))), 0]
        with channel_with(system(Code.RETURN, *values)) as channel:
            assert repr(Packet(channel).values()) == repr(values)


@rounds
def test_damaged_replies(count):
    description = '{"functions": [{"name": "f", "inputs": [], "outputs": [{"name": "y", \
        "dtype": "uint8", "shape": ["n"], "position": 0}]}]}'
    answers = [[], [Handle(1)], [Tag.MODULE, Handle(2)], [Handle(3)], [Tag.FUNCTION, Handle(4)]]
    answers += [
        [65, description],
        [None],
        [Handle(5)],
        [Tag.FUNCTION, Handle(6)],
        [65, "[[7, [2]]]"],
    ]
    replies = [*(system(Code.RETURN, *x) for x in answers), frame(Code.DATA, b"\1\2")]

    def run(data):
        with Session(Connection(channel_with(data), 5)) as session:
            return session.load_module("any").run({})

    assert run(b"".join(replies))["y"].tolist() == [1, 2]
    for seed in range(count):
        with suppress(ts.Error):
            run(damaged(replies, seed))


@rounds
def test_damaged_greetings(count):
    for seed in range(count):
        data = damaged([Greeting("client", "key", 2.5).encode()], seed)
        with channel_with(data) as channel:
            try:
                channel.fill()
                assert 0 <= read_greeting(channel).timeout < 1e9
            except ts.Error as error:
                assert is_whole(data) == ("closed" not in str(error))


@rounds
def test_damaged_requests_to_a_tracker_leave_nothing_in_it(count):
    requests = [[5, {"key": "server:a", "addr": [None, 1]}], [3, "a", [1, "a:1"], None], [7], [6]]
    requests += [[3, "b", [2, "b:1"], HOST], [1], [2, "stop"], [4, "nobody's", "", 1]]
    wild = [None, True, -1, 2**70, 1e999, "", "x" * 2000, [], {}, [[]], {"key": 1}, "\ud800"]
    door = Door(HOST, 0)
    door.socket.close()
    pool = _Pool(door)
    for seed in range(count):
        chance, changed = random.Random(seed), [list(request) for request in requests]
        request = chance.choice(changed)
        request[chance.randrange(len(request))] = chance.choice(wild)
        messages = [MAGIC, *map(encode_message, changed)]
        data = damaged(messages, seed) if seed % 2 else b"".join(messages)
        with channel_with(data) as channel, suppress(ts.Error):
            pool.serve(channel, Endpoint(HOST, 1))
        assert not pool._queues and not pool._peers
