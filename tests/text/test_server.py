"""The server, as OpenAI's own client sees it."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import openai
import pytest
from text.tiny import CONTEXT, END

from tensorsmith.text.server.access import BODY_BYTES, listen
from tensorsmith.text.server.app import Server

# The client has marked `completions` so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HI = [{"role": "user", "content": "Hi"}]
JSON = {"Content-Type": "application/json"}


class Served:
    def __init__(self, model, key=None, parallel=4, queue=4):
        self._listener = listen("127.0.0.1", 0, key)
        self._server = Server(model, key, parallel, queue)
        self.port = self._listener.getsockname()[1]
        url = f"http://127.0.0.1:{self.port}/v1"
        http = openai.DefaultHttpxClient(trust_env=False, verify=False)
        self.client = openai.OpenAI(base_url=url, api_key="a key", max_retries=0, http_client=http)
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],))
        self._thread.start()

    def close(self):
        self._server.should_exit = True
        self._thread.join()
        self.client.close()

    def complete(self, prompt="Once", **options):
        return self.client.completions.create(model="tiny", prompt=prompt, **options)

    def chat(self, messages=HI, **options):
        return self.client.chat.completions.create(model="tiny", messages=messages, **options)

    def send(self, body, headers=JSON, path="completions"):
        connection = HTTPConnection("127.0.0.1", self.port)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("POST", f"/v1/{path}", body, headers)
        return connection

    def refusal(self, *arguments, **options):
        with closing(self.send(*arguments, **options)) as connection:
            response = connection.getresponse()
            error = json.load(response)["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return f"{response.status} {error['message']}"

    def wait_for_requests(self, count):
        deadline = time.monotonic() + 60
        while len(self._server._batcher._replies) != count:
            assert time.monotonic() < deadline
            time.sleep(0.002)


@pytest.fixture
def serve(model, spy):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(Served(model, **options)))


@pytest.fixture
def served(serve):
    return serve()


@pytest.fixture
def gate(served, spy):
    """No call of the model ends before this is set."""
    event = threading.Event()
    spy.before_call = event.wait
    yield event
    event.set()


def test_models(served):
    (card,) = served.client.models.list()
    assert card == served.client.models.retrieve("tiny")
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        served.client.completions.create(model="other", prompt="a")


def test_completions(served, model):
    extra = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.2}
    options = {"temperature": 0.9, "top_p": 0.8, "seed": 3}
    expected = "".join(model.generate("Once", max_tokens=16, **options, **extra))
    for prompt in ("Once", ["Once"], list(b"Once")):
        whole = served.complete(prompt, **options, extra_body=extra)
        assert (whole.choices[0].text, whole.choices[0].finish_reason) == (expected, "length")
        assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (4, 20)
    chunks = [c.choices[0] for c in served.complete(**options, extra_body=extra, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == expected
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_chat(served, spy):
    spy.script = [*"é!".encode(), END] * 2 + list(b"a.b")
    whole = served.chat(n=1, presence_penalty=0.0, tools=[], stop=None, user="me")
    assert (whole.object, whole.choices[0].finish_reason) == ("chat.completion", "stop")
    assert whole.choices[0].message.to_dict() == {"role": "assistant", "content": "é!"}
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (20, 4)

    *chunks, last = served.chat(stream=True, stream_options={"include_usage": True})
    deltas = [(c.delta.role, c.delta.content, c.finish_reason) for x in chunks for c in x.choices]
    assert deltas == [("assistant", "é", None), (None, "!", None), (None, "", "stop")]
    assert (last.object, last.choices, last.usage.total_tokens) == ("chat.completion.chunk", [], 24)

    parts = {"role": "user", "content": [{"type": "text", "text": "And?"}]}
    later = served.chat([*HI, whole.choices[0].message.model_dump(), parts], stop=".")
    assert (later.choices[0].message.content, later.choices[0].finish_reason) == ("a", "stop")
    assert served.chat(max_completion_tokens=3).usage.completion_tokens == 3


def test_a_reply_that_fills_the_context_says_so(served):
    whole = served.chat([{"role": "user", "content": "a" * (CONTEXT - 25)}])
    assert (whole.choices[0].finish_reason, whole.usage.total_tokens) == ("length", CONTEXT)


def test_clients_step_together_and_get_what_they_would_alone(served, model, spy, gate):
    prompts = ["a", "b" * 300, "b" * 300 + "c", "Once", "the fifth waits"]

    def ask(at):
        return served.complete(prompts[at], max_tokens=30, seed=at, temperature=at / 4)

    with ThreadPoolExecutor(5) as pool:
        answers = pool.map(ask, range(5))
        served.wait_for_requests(5)
        gate.set()
    answers = list(answers)
    assert max(spy.shapes) == (4, 1)
    assert len(spy.shapes) < 75
    assert sum(one.usage.prompt_tokens_details.cached_tokens for one in answers) >= 299
    served._server._batcher._kept.clear()
    for at, answer in enumerate(answers):
        alone = model.generate(prompts[at], max_tokens=30, seed=at, temperature=at / 4)
        assert answer.choices[0].text == "".join(alone)


def test_recent_prompts_are_reused_and_old_ones_forgotten(served, spy):
    def cached(prompt):
        return served.complete(prompt, max_tokens=1).usage.prompt_tokens_details.cached_tokens

    assert [cached("a" * 200), cached("b" * 100), cached("a" * 150 + "z")] == [0, 0, 150]
    assert spy.tokens_read == 301
    assert [cached("b" * length) for length in range(101, 141)] == list(range(100, 140))
    assert cached("a" * 201) == 200
    assert [cached("c" * 600), cached("a" * 200)] == [0, 0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_costing(served, spy, gate, stream):
    with closing(served.send({"prompt": "a", "max_tokens": 500, "stream": stream})):
        served.wait_for_requests(1)
    served.wait_for_requests(0)
    gate.set()
    served.complete("b", max_tokens=5)
    assert spy.tokens_read <= 1 + 5


def test_the_queue_has_a_limit(served, gate):
    with ExitStack() as stack:
        waiting = [stack.enter_context(closing(served.send({"prompt": "a"}))) for _ in range(8)]
        served.wait_for_requests(8)
        with pytest.raises(openai.RateLimitError, match="4 requests run and 4 wait"):
            served.complete(stream=True)
        gate.set()
        assert [connection.getresponse().status for connection in waiting] == [200] * 8


def test_a_failed_step_is_told_and_the_server_goes_on(served, spy):
    spy.before_call = lambda: 1 / 0
    with pytest.raises(openai.InternalServerError, match="division by zero"):
        served.complete()
    with pytest.raises(openai.APIError, match="division by zero"):
        list(served.complete(stream=True))
    spy.before_call = lambda: None
    assert served.complete().usage.completion_tokens == 16


def test_bad_requests(served):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]
    for change, message in [
        ({"temperature": 2.5}, "temperature: Input should be less than or equal to 2"),
        ({"temperature": "1"}, "temperature: Input should be a valid number"),
        ({"min_p": float("nan")}, "min_p must be a number from 0 to 1"),
        ({"max_tokens": 0}, "max_tokens: Input should be greater"),
        ({"max_tokens": CONTEXT}, "the prompt's 1 tokens and 640 new ones do not fit"),
        ({"prompt": "a" * CONTEXT, "stream": True}, "the prompt has 640 tokens"),
        ({"prompt": [10**30]}, "there is no token"),
        ({"prompt": ["a", "b"]}, "one prompt"),
        ({"prompt": None}, "prompt: Field required"),
        ({"stop": ""}, "not empty"),
        ({"n": 2}, "does not support n"),
        ({"logprobs": 0}, "does not support logprobs"),
        ({"frequency_penalty": 0.5}, "does not support frequency_penalty"),
        ({"misspelt": 1}, "does not support misspelt"),
        ({"messages": []}, "messages: List should have at least 1 item"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        ({"messages": image}, "messages.0.content.0"),
        ({"messages": HI, "response_format": {"type": "json_object"}}, "support response_format"),
    ]:
        if "messages" in change:
            found = served.refusal(change, path="chat/completions")
        else:
            found = served.refusal({"prompt": "a"} | change)
        assert found.startswith("400 ") and message in found
    for body in (b"{", b"[]", b"\xff", b"[" * 100_000, b'{"prompt": "\\udcff"}'):
        assert served.refusal(body).startswith("400 the body: ")
    assert served.refusal({}, path="embeddings") == "404 Not Found: POST /v1/embeddings"
    with pytest.raises(openai.BadRequestError) as caught:
        served.complete("a" * CONTEXT)
    assert caught.value.code == "context_length_exceeded"


def test_a_body_has_a_limit(served):
    for body in (b" " * (BODY_BYTES + 1), iter([b" " * BODY_BYTES, b" "])):
        assert served.refusal(body) == "413 the request has more than 1048576 bytes"


def test_a_web_page_cannot_drive_it(served, spy):
    for headers, status in [
        ({"Origin": "http://page.example"}, "403"),
        ({"Origin": "null"}, "403"),
        ({"Origin": "http://page.example", "Host": "page.example"}, "403"),
        ({"Content-Type": "text/plain"}, "415"),
    ]:
        assert served.refusal({"prompt": "a"}, JSON | headers).startswith(status)
    assert not spy.shapes
    with closing(served.send({"prompt": "a"}, JSON | {"Host": "localhost:80"})) as connection:
        assert connection.getresponse().status == 200


def test_a_key(serve):
    served = serve(key="a key")
    assert served.complete().usage.completion_tokens == 16
    with pytest.raises(openai.AuthenticationError):
        served.client.with_options(api_key="another").models.list()
    for headers in (JSON, JSON | {"Authorization": "Bearer é"}):
        assert served.refusal({"prompt": "a"}, headers).startswith("401")


def test_any_other_address_needs_a_key(monkeypatch):
    monkeypatch.delattr(socket, "create_server")  # Nothing is bound, whatever happens.
    with pytest.raises(ValueError, match="would let other machines use the model"):
        listen("0.0.0.0", 0, None)
    with pytest.raises(ValueError, match="the key is empty"):
        listen("0.0.0.0", 0, "")
