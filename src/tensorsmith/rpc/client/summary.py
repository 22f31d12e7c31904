"""A tracker's summary, as a table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any


def key_of(server: Mapping[str, Any]) -> str:
    return str(server.get("key")).removeprefix("server:")


def as_table(summary: Mapping[str, Any]) -> str:
    queues, places = summary["queue_info"], defaultdict(list)
    for server in summary["server_info"]:
        address = server.get("addr")
        places[key_of(server)].append(":".join(map(str, address)) if type(address) is list else "?")
    rows: list[tuple[Any, ...]] = [("key", "servers", "free", "waiting", "addresses")]
    for key in sorted({*queues, *places}):
        counts = (queues.get(key, {}).get(name, 0) for name in ("free", "pending"))
        rows.append((key, len(places[key]), *counts, " ".join(sorted(places[key]))))
    # Anyone may name a device, so control codes must not reach the terminal.
    cells = [[x if x.isprintable() else repr(x) for x in map(str, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
