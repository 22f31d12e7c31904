"""Tiny libraries for text and for speech, and a way to watch and steer a model's calls."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import tensorsmith as ts

CONTEXT, VOCABULARY = 640, 272
START, END = 256, 257
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def byte_tokenizer():
    """Each byte is the token of its own number, and two special tokens follow."""
    visible = [byte for byte in range(256) if chr(byte) in pre_tokenizers.ByteLevel.alphabet()]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = {chr(b): b for b in visible} | {chr(256 + at): b for at, b in enumerate(hidden)}
    tokenizer = Tokenizer(models.BPE(letters, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    return tokenizer


def make_library(path):
    """Seeded, and named "tiny"."""
    from checkpoints import checkpoint
    from transformers import PreTrainedTokenizerFast

    folder = Path(path).with_name("tiny")
    checkpoint(folder, vocab_size=VOCABULARY, max_position_embeddings=CONTEXT, eos_token_id=END)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    ts.compile(folder).export_library(path)
    return path


def make_whisper(path, **options):
    """Seeded, for English alone, with windows of 2 s. Its checkpoint is the folder beside it."""
    import torch
    import transformers

    folder, tokenizer = Path(path).with_suffix(""), byte_tokenizer()
    tokenizer.add_special_tokens(["<|notimestamps|>"])
    tokenizer.add_tokens([f"<|{at / 50:.2f}|>" for at in range(101)])
    special = {"decoder_start_token_id": START, "begin_suppress_tokens": [32, END]}
    special |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), END)
    sizes = {"d_model": 64, "max_source_positions": 100, "max_target_positions": 70}
    for part, layers in (("encoder", 2), ("decoder", 3)):
        sizes |= {f"{part}_layers": layers, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 96}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(vocab_size=360, init_std=0.2, **sizes, **special)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        no_timestamps_token_id=END + 1, suppress_tokens=[*range(128, 257)], max_length=70, **special
    )
    model.half().save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=2).save_pretrained(folder)
    names = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|end|>")
    transformers.WhisperTokenizer(tokenizer_object=tokenizer, **names).save_pretrained(folder)
    ts.compile(folder, **options).export_library(path)
    return path


def write_audio(path, channels, rate=16000, codec=None):
    """`channels[channel, time]`, in the format that the suffix of `path` names."""
    import av

    channels = np.array(channels, np.float32, ndmin=2)
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec or file.default_audio_codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
        frame.sample_rate = rate
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return path


class Spy:
    """Notes the shape of the tokens of each call. The model ends only where a `script` says so."""

    def __init__(self, model):
        self._function, model._cache._function = model._cache._function, self
        self.shapes, self.script = [], []
        self.before_call = lambda: None

    def __call__(self, tokens, *others):
        self.before_call()
        self._function(tokens, *others)
        self.shapes.append(tokens.shape)
        logits = others[len(self._function.inputs) - 1]
        logits[:, END] = -1e4
        if self.script:
            logits[:, self.script.pop(0)] = 1e4

    @property
    def tokens_read(self):
        return sum(rows * length for rows, length in self.shapes)
