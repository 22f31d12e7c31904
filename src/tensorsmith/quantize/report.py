"""What quantisation did to a model, as measured."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

_VERSION = 1


@dataclass(frozen=True)
class Verdict:
    """For float32, a layer's `reason` is "requested", "speed", "accuracy" or "no data"."""

    name: str
    operator: str
    dtype: str
    reason: str | None


@dataclass(frozen=True)
class Report:
    """`outputs` has each output's error on samples that were held out of calibration, or None if
    there was only one. Sizes and times have an entry for the model as it was, "float32", and one
    for the result, "int8". `seconds` is None for a library that cannot run here."""

    outputs: Mapping[str, float | None]
    weight_bytes: Mapping[str, int]
    library_bytes: Mapping[str, int]
    seconds: Mapping[str, float] | None
    layers: Sequence[Verdict]

    @property
    def error(self) -> float | None:
        """The largest error of any output."""
        return max((x for x in self.outputs.values() if x is not None), default=None)

    def as_dict(self) -> dict[str, Any]:
        return {"version": _VERSION, "error": self.error, **asdict(self)}

    def __str__(self) -> str:
        reasons = Counter(layer.reason for layer in self.layers)
        kept = [f"{count} float32 ({reason})" for reason, count in reasons.items() if reason]
        errors = (f"{x:.2%} in {name!r}" for name, x in self.outputs.items() if x is not None)
        return "\n".join(
            [
                f"layers   {', '.join([f'{reasons[None]} int8', *kept])}",
                f"error    {', '.join(errors) or 'not measured: that takes two samples'}",
                f"weights  {_change(self.weight_bytes, 1e-6, 'MB')}",
                f"library  {_change(self.library_bytes, 1e-6, 'MB')}",
                f"time     {_change(self.seconds, 1e3, 'ms') if self.seconds else 'not measured'}",
            ]
        )


def _change(figures: Mapping[str, float], factor: float, unit: str) -> str:
    before, after = figures["float32"] * factor, figures["int8"] * factor
    return f"{before:.4g} {unit} to {after:.4g} {unit} ({after / before:.0%})"
