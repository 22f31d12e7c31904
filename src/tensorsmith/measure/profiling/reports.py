"""A profile as JSON, and as a trace for Chrome's and Perfetto's viewers."""

from __future__ import annotations

from typing import Any

from tensorsmith.measure.profiling.breakdown import Profile, Row

VERSION = 1


def as_json(profile: Profile) -> dict[str, Any]:
    bandwidths = profile.limits.bandwidths.items()
    return {
        "tensorsmith_profile": VERSION,
        "target": profile.origin.target,
        "machine": profile.origin.machine,
        "threads": profile.threads,
        "runs": profile.runs,
        "seconds": profile.seconds,
        "limits": {
            "gflops": profile.limits.operations / 1e9,
            "bandwidths": [{"bytes": size, "gb_per_s": speed / 1e9} for size, speed in bandwidths],
        },
        "kernels": [
            {"name": row.name, "share": row.seconds / profile.seconds, **_details(row)}
            for row in profile.rows
        ],
    }


def as_trace(profile: Profile) -> dict[str, Any]:
    """One real run. A loop's calls of one kernel are joined, on a track of their own."""
    events = [
        {
            "name": row.name,
            "cat": row.bound,
            "ph": "X",
            "ts": row.traced.start * 1e6,
            "dur": row.traced.seconds * 1e6,
            "pid": 0,
            "tid": 0 if row.calls == 1 else at + 1,
            "args": _details(row),
        }
        for at, row in enumerate(profile.rows)
    ]
    return {"traceEvents": events, "otherData": {"tensorsmith_profile": VERSION}}


def _details(row: Row) -> dict[str, Any]:
    return {
        "layers": list(row.layers),
        "operators": list(row.operators),
        "kernel": row.kernel.name,
        "shape": list(row.shape),
        "calls": row.calls,
        "seconds": row.seconds,
        "operations": row.operations,
        "gflops": row.gflops,
        "bytes": row.bytes,
        "bound": row.bound,
        "share_of_limit": row.share_of_limit,
        "reads": list(row.sources),
    }
