"""Whisper's timestamps, by which long audio is cut between phrases. The rules are transformers'.

They are the tokens from `zero` on, one for each position of a window, and they enclose each phrase.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorsmith.text.cache import Logits


@dataclass(frozen=True)
class Timestamps:
    zero: int
    end_of_text: int
    latest_start: int | None

    def constrain(self, logits: Logits, tokens: list[int]) -> None:
        """Rule out what cannot follow `tokens`."""
        words, times = logits[: self.zero], logits[self.zero :]
        words[-1] = -np.inf  # It says that there are no timestamps.
        stamps = [token - self.zero for token in tokens if token >= self.zero]
        if not tokens:
            words[:] = -np.inf
            if self.latest_start is not None:
                times[self.latest_start + 1 :] = -np.inf
        elif tokens[-1] < self.zero:  # inside a phrase
            times[: stamps[-1] + 1] = -np.inf
        elif len(tokens) == 1 or tokens[-2] >= self.zero:  # at its start
            times[:] = -np.inf
        else:  # after its end
            words[: self.end_of_text] = times[: stamps[-1]] = -np.inf
        # The chance of a pause is spread over many timestamps.
        if (top := times.max()) > -np.inf and top + np.log(np.exp(times - top).sum()) > words.max():
            words[:] = -np.inf

    def whole_phrases(self, tokens: list[int]) -> tuple[list[int], int | None]:
        """Those of a window, and where they end if the rest has to be heard again."""
        is_time = [token >= self.zero for token in tokens]
        ends = [at for at in range(len(tokens) - 1) if is_time[at] and is_time[at + 1]]
        if not ends or is_time[-2:] == [False, True]:
            return tokens, None
        return tokens[: ends[-1]], tokens[ends[-1]] - self.zero
