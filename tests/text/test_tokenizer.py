"""The kind of tokenizer that Llama 2, Mistral, Phi-3 and Gemma have, and chat templates."""

import zlib
from datetime import datetime

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

import tensorsmith as ts
from tensorsmith.text.template import Template
from tensorsmith.text.tokenizer import Decoder, Tokenizer

BEGIN, SPACE, A, SPACE_A = range(256, 260)


@pytest.fixture(scope="module")
def tokenizer():
    words = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "▁", "a", "▁a"]
    numbers = {word: at for at, word in enumerate(words)}
    made = tokenizers.Tokenizer(models.BPE(numbers, [("▁", "a")], byte_fallback=True))
    made.add_special_tokens([tokenizers.AddedToken("<s>", normalized=True)])
    made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BEGIN)])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    made.enable_truncation(2)
    return Tokenizer(zlib.compress(made.to_str().encode()))


def test_encoding(tokenizer):
    assert tokenizer.encode("a aa", framed=True) == [BEGIN, SPACE_A, SPACE_A, A]
    assert tokenizer.encode("a<s>a", framed=False) == [SPACE_A, BEGIN, A]
    assert tokenizer.encode(tokenizer.plain("a<s>a"), framed=False) == [SPACE_A, *b"<s>", A]


@pytest.mark.parametrize(
    ("after", "tokens", "pieces"),
    [
        ([], [SPACE_A, SPACE_A], ["a", " a"]),
        ([BEGIN], [SPACE_A], ["a"]),
        ([BEGIN, A], [SPACE_A], [" a"]),
        ([A, *"é".encode()], [*"é".encode(), SPACE_A], ["", "é", " a"]),
        ([A, 0xFF], [A], ["a"]),
        ([], [*"é".encode(), 0xFF, A, SPACE_A], ["", "é", "", "\ufffda", " a"]),
    ],
)
def test_decoding(tokenizer, after, tokens, pieces):
    assert list(map(Decoder(tokenizer, after).add, tokens)) == pieces


def render(source):
    messages = [{"role": "user", "content": "<é> {{ 1 }}"}, {"role": "assistant", "content": "b"}]
    return Template(source, {"bos_token": "<s>"}).render(messages)


def test_a_template_has_what_transformers_gives_it():
    source = """{% set found = namespace(role=none) %}
    {% for message in messages %}
        {% set found.role = message.role %}
        {% generation %}{{ bos_token + message.content | tojson }}{% endgeneration %}
        {% break %}
    {% endfor %}
{{ dict(b=found.role, a=tools) | tojson }} {{ strftime_now("%Y") }} {{ add_generation_prompt }}"""
    assert render(source) == (
        f'<s>"<é> {{{{ 1 }}}}"{{"b": "user", "a": null}} {datetime.now().year} True'
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "refuses these messages: Roles must"),
        ("{% if %}", "cannot read the model's chat template"),
        ("{{ 1 // 0 }}", "template failed: .* by zero"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
    ],
)
def test_a_template_that_fails(source, message):
    with pytest.raises(ts.Error, match=message):
        render(source)
