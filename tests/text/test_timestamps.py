from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import WhisperTimeStampLogitsProcessor

from tensorsmith.text.timestamps import Timestamps


@pytest.mark.parametrize("latest", [None, 3])
def test_the_same_tokens_are_ruled_out_as_in_transformers(latest):
    settings = {"no_timestamps_token_id": 19, "eos_token_id": 17}
    theirs = WhisperTimeStampLogitsProcessor(
        SimpleNamespace(**settings, max_initial_timestamp_index=latest), begin_index=0
    )
    random = np.random.default_rng(0)
    for _ in range(30):
        tokens = []
        for logits in random.normal(0, 3, (20, 32)).astype(np.float32):
            wanted = theirs(torch.tensor([tokens]), torch.tensor(logits)[None])[0]
            Timestamps(20, 17, latest).constrain(logits, tokens)
            np.testing.assert_array_equal(logits, wanted)
            tokens.append(int(logits.argmax()))


@pytest.mark.parametrize(
    ("tokens", "kept", "end"),
    [
        ([], 0, None),
        ([1, 2], 2, None),
        ([20, 1, 25, 25, 2, 27], 6, None),
        ([20, 1, 25, 26, 2], 2, 5),
        ([20, 1, 23, 23, 2, 27, 28], 5, 7),
    ],
)
def test_a_phrase_without_an_end_is_heard_again(tokens, kept, end):
    assert Timestamps(20, 17, None).whole_phrases(tokens) == (tokens[:kept], end)
