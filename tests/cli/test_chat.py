"""`paceline chat`, on a pseudo-terminal and in a pipe, with a model whose words are dictated."""

import os
import pty
import re
import select
import subprocess
import sys
import termios

import pytest

from paceline import LLM, SamplingParams
from paceline.cli.chat.session import MAX_PIPED_BYTES, _harmless
from tests.serving import PATIENCE_SECONDS, wait_until

CHAT = [sys.executable, "-m", "paceline.cli.main", "chat"]
# A process gets Ctrl-C only from its controlling terminal.
IN_TERMINAL = "import os, sys; os.login_tty(os.dup(0)); os.execv(sys.argv[1], sys.argv[1:])"


class Terminal:
    def __init__(self, *arguments):
        self._screen, terminal = pty.openpty()
        termios.tcsetwinsize(terminal, (24, 4000))
        command = [sys.executable, "-c", IN_TERMINAL, *CHAT, *map(str, arguments)]
        environment = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull}
        self.process = subprocess.Popen(command, stdin=terminal, env=environment)
        os.close(terminal)
        self._unread = b""

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def read(self, until=">>> "):
        while until.encode() not in self._unread:
            assert select.select([self._screen], [], [], PATIENCE_SECONDS)[0], self._unread
            self._unread += os.read(self._screen, 4096)
        shown, _, self._unread = self._unread.partition(until.encode())
        return shown.decode(errors="replace")

    def say(self, line):
        self.type(line + "\r")
        return self.read()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)


def piped(paceline, monkeypatch, tmp_path, arguments, data):
    (tmp_path / "input").write_bytes(data)
    with (tmp_path / "input").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        return paceline(f"chat {arguments}")


def test_a_conversation_with_a_server(stage):
    with Terminal(stage.url, "--system", "Be kind.") as terminal:
        terminal.read()
        stage.will_say("Hello.", thought="A greeting")
        shown = terminal.say("Hi")
        assert re.search(r"Thinking:.*\x1b\[2mA.*Answer:.*\nHello\.\r\n", shown, re.DOTALL)
        assert re.search(r"\[\d+ tokens, first after [\d.]+ s, [\d.]+ tokens/s\]", shown)

        stage.will_say("\x1b]0;title\x07\x1b[2J\x9b31m\rok")
        shown = terminal.say('"""one\r\rtwo"""')
        assert r"\x1b]0;title\x07\x1b[2J\x9b31mok" in shown
        assert not re.search("\x1b]|\x07|\x1b\\[2J|\x9b", shown)
        said = re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", stage.prompt, re.DOTALL)
        expected = {"system": "Be kind.", "user": "Hi", "assistant": "Hello."}
        assert said == [*expected.items(), ("user", "one\n\ntwo")]

        stage.will_say("abcdefgh")
        stage.gate.allow(3)
        terminal.type("Go on\r")
        terminal.read("abc")
        terminal.type("\x03")
        assert "[stopped; 3 tokens" in terminal.read()
        wait_until(lambda: not stage.awaited)
        stage.gate.allow()
        terminal.say("And?")
        assert "assistant\nabc<|im_end|>" in stage.prompt

        terminal.type("half a line")
        terminal.read("half a line")
        terminal.type("\x03")
        terminal.read()
        terminal.say("/clear")
        terminal.say("a" * 900)
        assert "Hello" not in stage.prompt and "half a line" not in stage.prompt
        terminal.say("b" * 900)
        assert "this message is too long: " in terminal.say("c" * 2100)
        assert "forgets the first 2 of 4 messages" in terminal.say("d" * 900)
        assert [letter * 900 in stage.prompt for letter in "abcd"] == [False, True, False, True]

        terminal.type("\x04")
        assert terminal.process.wait() == 0


def test_ctrl_c_stops_a_local_model_and_not_the_program(smol):
    with Terminal(smol.name, "--temperature", 0, "--threads", 1) as terminal:
        terminal.read()
        terminal.type("Write a very long story about a dragon.\r")
        terminal.read("\n")
        terminal.read(" the ")
        terminal.type("\x03")
        assert "[stopped; " in terminal.read()
        terminal.say("/clear")
        assert "Paris" in terminal.say("What is the capital of France? Answer in one word.")
        terminal.type("/bye\r")
        assert terminal.process.wait() == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_piped_input_is_one_message_and_only_the_answer_is_output(
    paceline, monkeypatch, tmp_path, stage, encoding
):
    stage.will_say("Oui", thought="Hm")
    data = "Un café?\r\n/bye\r\n".encode(encoding)
    outcome = piped(paceline, monkeypatch, tmp_path, stage.url, data)
    assert (outcome.out, outcome.error) == ("Oui\n", None)
    assert "user\nUn café?\n/bye<|im_end|>" in stage.prompt


def test_a_local_model_gives_the_python_apis_answer(tiny_model):
    with LLM(tiny_model(), threads=1, max_model_len=48) as llm:
        answer = llm.chat([{"role": "user", "content": "hi"}], SamplingParams(temperature=0))
    assert answer.choices[0].finish_reason == "length"
    arguments = [tiny_model(), "--temperature", "0", "--threads", "1", "--max-model-len", "48"]
    ran = subprocess.run([*CHAT, *arguments], input=b"hi", capture_output=True)
    assert ran.stdout.decode().rstrip("\n") == _harmless(answer.text).rstrip("\n")
    assert b"The context is full, so the reply was cut short." in ran.stderr


@pytest.mark.parametrize(
    ("arguments", "data", "error"),
    [
        ("{url}", b" \n", "the input is empty"),
        ("{url}", b"a" * (MAX_PIPED_BYTES + 1), "over the limit of 4 MiB"),
        ("{url}", b"a" * 3000, "this message is too long: "),
        ("{url}/elsewhere", b"hi", "lists no models"),
        ("{url} --temperature -1", b"hi", "temperature must be"),
        ("--model other", b"hi", "--model goes with a server's URL"),
    ],
    ids=range(6),
)
def test_a_mistake_is_named(paceline, monkeypatch, tmp_path, stage, arguments, data, error):
    outcome = piped(paceline, monkeypatch, tmp_path, arguments.format(url=stage.url), data)
    assert error in outcome.error and not outcome.out
