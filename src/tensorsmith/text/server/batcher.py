"""Steps the replies of all clients together, so that a step reads the weights once."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from tensorsmith.text.reply import Reply, advance
from tensorsmith.text.server.protocol import Refusal
from tensorsmith.text.session import Session

log = logging.getLogger("tensorsmith.serve")

_KEPT_SESSIONS = 32

Pieces = AsyncIterator[str]


class _Client(NamedTuple):
    outbox: asyncio.Queue[str | Refusal | None]  # pieces of text, and last a failure or None
    leaving: asyncio.Task[None]


class Batcher:
    """Lives in the event loop, and so needs no lock. Only the model runs in another thread."""

    def __init__(self, parallel: int, queue: int, kept_tokens: int) -> None:
        self._parallel, self._queue, self._kept_tokens = parallel, queue, kept_tokens
        self._replies: dict[Reply, _Client] = {}  # in the order of arrival
        self._kept: list[Session] = []
        self._thread = ThreadPoolExecutor(1)
        self._task: asyncio.Task[None] | None = None

    def start(self, reply: Reply, leaves: Callable[[], Coroutine[Any, Any, None]]) -> Pieces:
        """The reply goes on until it is finished, or until `leaves` returns."""
        if len(self._replies) >= self._parallel + self._queue:
            message = f"the server is full: {self._parallel} requests run and {self._queue} wait"
            raise Refusal(429, message, code="rate_limit_exceeded")
        client = self._replies[reply] = _Client(asyncio.Queue(), asyncio.create_task(leaves()))
        client.leaving.add_done_callback(lambda _: self._retire(reply))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work())
        return _pieces(client)

    def abandon(self) -> None:
        for reply in list(self._replies):
            self._retire(reply, Refusal(503, "the server is stopping"))

    async def _work(self) -> None:
        """Prompts are read in turn, so that each can use the last, and between others' tokens."""
        while self._replies:
            await self._step([reply for reply in self._active() if not reply.tokens][:1])
            await self._step([reply for reply in self._active() if reply.tokens])

    def _active(self) -> list[Reply]:
        return list(self._replies)[: self._parallel]

    async def _step(self, batch: list[Reply]) -> None:
        if not batch:
            return
        try:
            pieces = await asyncio.wrap_future(self._thread.submit(advance, batch))
        except Exception as error:
            log.exception("a step failed")
            for reply in batch:
                self._retire(reply, Refusal(500, str(error) or type(error).__name__))
            return
        for reply, piece in zip(batch, pieces, strict=True):
            if piece and reply in self._replies:
                self._replies[reply].outbox.put_nowait(piece)
            if reply.finish_reason:
                self._retire(reply)

    def _retire(self, reply: Reply, failure: Refusal | None = None) -> None:
        if (client := self._replies.pop(reply, None)) is None:
            return
        client.outbox.put_nowait(failure)
        client.leaving.cancel()
        if reply.tokens and not failure:
            self._keep(reply._session)

    def _keep(self, session: Session) -> None:
        """While a session lives, later prompts that begin alike use its pages."""
        tokens = session.tokens
        # Those that it continues, such as a chat's earlier turns, have nothing to add.
        others = [old for old in self._kept if old._tokens != tokens[: len(old._tokens)]]
        self._kept = [*others, session][-_KEPT_SESSIONS:]
        while len(self._kept) > 1 and _positions(self._kept) > self._kept_tokens:
            del self._kept[0]


def _positions(sessions: list[Session]) -> int:
    pages = set[int]().union(*(session._pages for session in sessions))
    return len(pages) * sessions[0]._cache.page_tokens


async def _pieces(client: _Client) -> Pieces:
    while (piece := await client.outbox.get()) is not None:
        if isinstance(piece, Refusal):
            raise piece
        yield piece
