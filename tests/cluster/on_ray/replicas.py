"""Ways to watch and disturb a server that has replicas."""

import contextlib
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.cluster.on_ray.processes import freeze
from tests.serving import events, read_reply, wait_until

# A tiny model that can go on for minutes.
ROOMY = {"max_position_embeddings": 2**17}
ENDLESS = {"max_tokens": 100_000, "ignore_eos": True}
TGI_ENDLESS = {"max_new_tokens": 100_000, "grammar": {"type": "regex", "value": "a{99999}"}}


def ready(server):
    """The names of the replicas that are ready."""
    states = server.http.get("/health").json().get("replicas", {})
    return [name for name, state in states.items() if state == "ready"]


def both(server):
    """The names of two replicas. A server does not wait long for its second, so this does."""
    return wait_until(lambda: len(names := ready(server)) == 2 and names)


def open_request(server, path, **body):
    """A socket with a request on it, which closing abandons."""
    data, key = json.dumps(body), server.http.headers.get("Authorization", "none")
    head = f"Host: test\r\nAuthorization: {key}\r\nContent-Length: {len(data)}"
    connection = socket.create_connection(("127.0.0.1", server.port), server.http.timeout.read)
    connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n{data}".encode())
    return connection


def by_replica(server, series):
    found = (
        (re.fullmatch(rf'{series}{{replica="(\w+)"}}', k), v) for k, v in server.metrics().items()
    )
    return {match[1]: value for match, value in found if match}


def wait_for_open(server, count):
    wait_until(lambda: sum(by_replica(server, "requests_open").values()) == count)


def process_of(name):
    """Ray names a replica's log file after it."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_replica = process.cmdline()[:1] and "ServeReplica" in process.cmdline()[0]
            if is_replica and any(name in file.path for file in process.open_files()):
                return process
    raise AssertionError(f"no process is replica {name}")


@contextlib.contextmanager
def in_the_background(server):
    """`start(path, **body)` gives a future of the whole reply."""
    pool = ThreadPoolExecutor(32)
    try:
        yield lambda path, **body: pool.submit(server.http.post, path, json=body)
    finally:
        pool.shutdown(wait=False)


def error_of(reply):
    """The message with which a reply of any protocol, streamed or not, ended."""
    if reply.status_code != 200:
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        error = reply.json()["error"]
    elif "/v1/" in reply.url.path:
        error = events(reply.text)[-1]["error"]
    else:
        error = json.loads(reply.text.split("\n\n")[-2].removeprefix("data: "))["error"]
    return error if isinstance(error, str) else error["message"]


@contextlib.contextmanager
def one_of_two_lost(server, kill):
    """Give each replica a request of every kind, and check that `kill()` ends only one's.

    This gives the name of the one that is left, and the futures of its replies.
    """
    names, before = both(server), by_replica(server, "requests_open")
    kinds = [
        ("/v1/completions", lambda text: {"prompt": text, **ENDLESS}),
        ("/v1/completions", lambda text: {"prompt": text, "stream": True, **ENDLESS}),
        ("/generate_stream", lambda text: {"inputs": text, "parameters": TGI_ENDLESS}),
    ]
    with in_the_background(server) as start:
        replies = []
        for path, body in kinds:
            for _ in range(2):  # one after the other, so that they go one to each
                replies.append(start(path, **body(str(len(replies)))))
                wait_for_open(server, sum(before.values()) + len(replies))
        assert by_replica(server, "requests_open") == {name: before[name] + 3 for name in names}

        kill()
        wait_until(lambda: sum(reply.done() for reply in replies) == 3)
        lost = [reply.result() for reply in replies if reply.done()]
        assert [reply.status_code for reply in lost] == [503, 200, 200]
        doomed, spared = names if names[0] in error_of(lost[0]) else reversed(names)
        for reply in lost:
            assert f"replica {doomed} stopped before the answer was complete" in error_of(reply)
        for number in range(6):
            assert server.complete(f"after {number}", max_tokens=2).status_code == 200
        assert by_replica(server, "requests_open")[spared] == 3
        assert server.metrics()['requests_total{replica="front",outcome="failed"}'] == 3
        yield spared, [reply for reply in replies if not reply.done()]


def stream_across_a_signal(server, spared, idle, send_signal):
    """Check that the drain lets a stream finish, beside the three of `one_of_two_lost`.

    Its replica stands still until the drain has begun, so no machine is too fast or too slow.
    """
    process = process_of(idle)
    freeze(process)
    body = {"prompt": "Last", "max_tokens": 8, "ignore_eos": True, "stream": True}
    connection = open_request(server, f"/replicas/{idle}/v1/completions", **body)
    for _ in range(5):  # the front's one loop cannot serve all these before it has taken that in
        assert server.http.get(f"/replicas/{spared}/health").status_code == 200
    send_signal()
    assert wait_until(lambda: re.search(r"Stopping: (\d+) open requests", server.log))[1] == "4"
    process.resume()
    assert server.http.get("/health").status_code == 503
    assert "shutting down" in error_of(server.complete("Too late"))
    assert events(read_reply(connection)[1])[-1]["choices"][0]["finish_reason"] == "length"
