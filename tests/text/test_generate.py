"""`Model.generate` and chats."""

import pytest
from text.tiny import CONTEXT, END, START

from tensorsmith import text


def test_greedy_tokens_are_the_likeliest(model, spy):
    reply = model.generate("Once", max_tokens=20, temperature=0)
    assert "".join(reply) == reply.text
    assert spy.shapes == [(1, 4), *[(1, 1)] * 19]
    tokens = list(b"Once")
    for _ in range(20):
        tokens.append(model.session().feed(tokens).argmax())
    assert (reply.tokens, reply.finish_reason) == (tokens[4:], "length")
    assert reply.text == model.decode(tokens[4:]).rstrip("\ufffd")


def test_a_stop_token_ends_a_reply(model, spy):
    spy.script = [*b"hi", START, 270, END, *b"never"]  # The tokenizer has no 270.
    reply = model.generate([1, 2])
    assert (list(reply), reply.finish_reason, len(reply.tokens)) == (["h", "i"], "stop", 5)


def test_no_character_is_split(model, spy):
    spy.script = list("é😀!日".encode())
    assert list(model.generate("a", max_tokens=9)) == ["é", "😀", "!"]


@pytest.mark.parametrize(
    ("stop", "pieces", "reason"),
    [
        ("abc", ["a", "ab "], "stop"),
        (["c", "bc"], ["a", "a", "b ", "a"], "stop"),
        ("é", ["a", "a", "b", " ", "a", "b", "c"], "stop"),
        ("cé!", ["a", "a", "b", " ", "a", "b", "cé"], "length"),
    ],
)
def test_stop_strings(model, spy, stop, pieces, reason):
    spy.script = list("aab abcé".encode())
    reply = model.generate("x", stop=stop, max_tokens=9)
    assert (list(reply), reply.finish_reason) == (pieces, reason)


def test_the_checkpoint_s_settings_are_defaults(model, spy):
    def words(**options):
        return "".join(model.generate("a", max_tokens=20, **options))

    greedy = words(temperature=0)
    model._about["sampling"] = {"temperature": 50, "top_k": 1}
    assert words() == greedy != words(top_k=0, seed=1) == words(top_k=0, seed=1)


def test_a_full_context_is_an_error(model, spy):
    with pytest.raises(text.ContextError, match="640 tokens, which leaves no room"):
        model.generate("a" * CONTEXT)
    reply = model.generate("a" * (CONTEXT - 3))
    with pytest.raises(text.ContextError, match="the context of 640 tokens is full"):
        list(reply)
    assert (len(reply.tokens), reply.finish_reason) == (3, None)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "at least one token"),
        ("\udcff", {}, "not valid Unicode"),
        ("a", {"max_tokens": 0}, "max_tokens must be an integer from 1"),
        ("a", {"stop": [""]}, "not empty"),
        ([{"role": "user"}], {}, "a role and content"),
    ],
)
def test_bad_arguments_fail_at_the_call(model, prompt, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.generate(prompt, **options)


def test_a_special_token_in_a_message_stays_text(model):
    assert model.encode("a<|end|>") == [97, END]
    tokens = model.encode([{"role": "user", "content": "a<|end|>"}])
    assert tokens == [START, *b"user\na<|end|>", END, START, *b"assistant\n"]


def test_a_chat_reads_only_what_is_new(model, spy):
    chat = model.chat("Be brief.")
    spy.script = [*b"Hello", END]
    assert "".join(chat.say("Hi")) == "Hello"
    spy.shapes.clear()
    second = chat.say("Why?", max_tokens=8, temperature=0)
    messages = chat.messages[:-1]
    list(second)
    assert spy.shapes[0] == (1, len("..user\nWhy?..assistant\n"))
    assert [m["content"] for m in chat.messages] == [
        "Be brief.",
        "Hi",
        "Hello",
        "Why?",
        second.text,
    ]
    tokens = second.tokens
    del chat, second
    afresh = model.generate(messages, max_tokens=8, temperature=0)
    list(afresh)
    assert (afresh.tokens, afresh.cached_tokens) == (tokens, 0)


def test_a_chat_outlives_a_cut_reply_and_a_long_message(model, spy):
    chat, spy.script = model.chat(), list(b"Hello")
    assert next(chat.say("Hi")) == "H"
    with pytest.raises(text.ContextError):
        chat.say("a" * CONTEXT)
    assert next(chat.say("Go on")) == "e"
    assert [message["content"] for message in chat.messages] == ["Hi", "H", "Go on", "e"]


def test_a_model_without_a_template_or_a_tokenizer(model):
    model._about["chat_template"] = None
    with pytest.raises(ValueError, match="has no chat template"):
        model.chat()
    del model._module.functions["tokenizer"], model._tokenizer
    assert model.session().feed([1]).size
    with pytest.raises(ValueError, match="compiled without a tokenizer"):
        model.generate("a")
