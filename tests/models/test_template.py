"""No chat template can hold up the server, whatever it does."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from paceline.engine.inputs.chat import Chat
from paceline.engine.inputs.prompts import Prompts
from paceline.errors import InvalidRequest
from paceline.models import RenderBudget, load_model, template
from paceline.protocols.decisions.readers.prompt import Encoder
from tests.chats import encode_chat
from tests.routes import spelled
from tests.serving import PATIENCE_SECONDS, wait_until

INNER_LOOP = "{% for j in range(99999) %}{% endfor %}"
LOOPS = "{% for i in range(99999) %}" + INNER_LOOP + "{% endfor %}"
BRANCHING = "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}"
DOUBLING = (
    "{% set n = namespace(x=[0]) %}{% for i in range(64) %}{% set n.x = [n.x, n.x] %}{% endfor %}"
)


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
def with_template(folder):
    def load(source):
        (folder / "chat_template.jinja").write_text(source)
        return load_model(folder).tokenizer

    return load


def on_demand(source):
    return "{% if messages[0].content == 'go' %}" + source + "{% endif %}fine"


def worker_of(tokenizer):
    return psutil.Process(tokenizer.template._worker._process.pid)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (LOOPS, "takes too long"),
        ("{{ 9 ** (9 ** 9) }}", "takes too long"),  # which Jinja works out as it compiles
        (BRANCHING + "{{ f(60) }}", "takes too long"),
        (DOUBLING + "{{ n.x | tojson }}", "takes too long"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 10 ** 10 }}", "needs more than 512 MiB"),
        ("{{ 'a'.ljust(10 ** 10) }}", "needs more than 512 MiB"),
        ("{{ 'a' * 600000 }}", "writes more than 500,"),
        ("{{ raise_exception('a' * 600000) }}", "writes more than 500,"),
    ],
)
def test_a_template_is_stopped_at_its_limits(with_template, source, message):
    budget = RenderBudget(0.15) if message == "takes too long" else None
    with pytest.raises(InvalidRequest, match=message):
        encode_chat(with_template(source), user("Hi"), budget=budget)


def test_a_request_that_drives_a_template_slow_costs_only_itself(with_template):
    tokenizer = with_template("{{ (7 ** power) % 10 }}")
    with pytest.raises(InvalidRequest, match="it may use 2 s of CPU time"):
        encode_chat(tokenizer, user(""), None, {"power": 10**9}, RenderBudget(0.1))
    assert tokenizer.decode(encode_chat(tokenizer, user(""), None, {"power": 2})) == "9"


def test_the_questions_of_a_decision_share_one_budget(with_template, folder):
    with_template(INNER_LOOP * 25 + "x")
    model = load_model(folder)
    encoder = Encoder(Chat(model.tokenizer, Prompts(model, 2048)))
    encoder._budget.seconds = 0.2
    with pytest.raises(InvalidRequest, match="takes too long"):
        for _ in range(1024):
            encoder.question("Why?")


def test_the_limits_grow_with_the_conversation(tiny_model):
    tokenizer, messages = load_model(tiny_model()).tokenizer, user("a" * 30) * 20_000
    prompt = tokenizer.template.render(messages, None, {}, RenderBudget(0))
    assert prompt.count("a" * 30) == 20_000
    assert len(prompt) > template.MAX_CHARACTERS


def test_no_number_of_messages_buys_unlimited_time(with_template, monkeypatch):
    monkeypatch.setattr(template, "MAX_TOTAL_CPU_SECONDS", 0.05)
    with pytest.raises(InvalidRequest, match="takes too long"):
        encode_chat(
            with_template("{% for m in messages %}" + INNER_LOOP + "{% endfor %}"),
            user("Hi") * 2000,
        )


def test_a_pause_does_not_count(with_template):
    tokenizer = with_template(on_demand(INNER_LOOP * 50))
    expected = encode_chat(tokenizer, user("Hi"))
    worker, answers = worker_of(tokenizer), []
    idle_seconds = worker.cpu_times().user
    chat = threading.Thread(
        target=lambda: answers.append(encode_chat(tokenizer, user("go"), budget=RenderBudget(0.8)))
    )
    chat.start()
    wait_until(lambda: worker.cpu_times().user > idle_seconds)
    worker.suspend()
    time.sleep(1)
    worker.resume()
    chat.join()
    assert answers == [expected]


def test_an_interrupted_chat_does_not_answer_the_next(with_template):
    tokenizer = with_template("{{ messages[0].content }}")
    encode_chat(tokenizer, user("first"))
    worker_of(tokenizer).suspend()
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        encode_chat(tokenizer, user("second"))
    assert tokenizer.decode(encode_chat(tokenizer, user("third"))) == "third"


def test_the_process_is_replaced_if_it_dies_and_ends_with_the_model(with_template):
    tokenizer = with_template("fine")
    expected, first = encode_chat(tokenizer, user("")), worker_of(tokenizer)
    first.kill()
    wait_until(lambda: first.status() == psutil.STATUS_ZOMBIE)
    assert encode_chat(tokenizer, user("")) == expected
    second = worker_of(tokenizer)
    del tokenizer
    gc.collect()
    assert not second.is_running()


@pytest.mark.parametrize(
    ("path", "body"),
    [spelled("chat", "Hi"), spelled("decision", "Hi"), ("/tokenize", {"messages": user("Hi")})],
)
def test_other_requests_are_answered_while_a_template_runs(tiny_model, serve, path, body):
    server = serve(tiny_model())
    tokenizer = server.engine.model.tokenizer
    encode_chat(tokenizer, user("Hi"))
    worker = worker_of(tokenizer)
    with ThreadPoolExecutor() as pool:
        worker.suspend()  # as slow as a template can be
        waiting = pool.submit(server.http.post, path, json=body)
        try:
            wait_until(tokenizer.template._lock.locked)
            assert server.http.get("/health").status_code == 200
            assert server.complete("Hi", max_tokens=1).status_code == 200
        finally:
            worker.resume()
    assert waiting.result().status_code == 200


def test_sigterm_ends_a_server_whose_template_never_would(folder, serve_command):
    (folder / "chat_template.jinja").write_text(on_demand(LOOPS))
    server = serve_command(folder)
    assert server.complete("Hi", "chat", max_tokens=1).status_code == 200
    (worker,) = psutil.Process(server.process.pid).children()
    idle_seconds = worker.cpu_times().user
    with server.send("go", "chat"):
        wait_until(lambda: worker.cpu_times().user > idle_seconds)
        server.process.terminate()
        assert server.process.wait(PATIENCE_SECONDS) == 0
    assert not worker.is_running()
    assert "Traceback" not in server.log
