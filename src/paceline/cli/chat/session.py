"""A conversation in the terminal. Answers go to the output, and all else to standard error."""

import re
import sys
import time
from itertools import chain
from pathlib import Path

import typer

from paceline.cli.chat.partners import Partner, Token
from paceline.engine.inputs.conversation import Message
from paceline.errors import ContextExceeded, PacelineError
from paceline.textfiles import read_text

MAX_PIPED_BYTES = 4 * 2**20

_QUOTES = '"""'
_HELP = f"""\
/clear  Forget the conversation
/bye    Leave, as Ctrl-D does
{_QUOTES}     Begin and end a message of several lines
Ctrl-C  Stop a reply"""
# What can drive a terminal, or reorder a line: every control character but tab and newline.
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_Exchange = tuple[Message, Message]  # a question and its answer


def piped_message() -> str:
    data = sys.stdin.buffer.read(MAX_PIPED_BYTES + 1)
    if len(data) > MAX_PIPED_BYTES:
        raise PacelineError(f"the input is over the limit of {MAX_PIPED_BYTES // 2**20} MiB")
    if not (message := read_text(Path("the input"), data).strip()):
        raise PacelineError("the input is empty; pipe a message in, or run this in a terminal")
    return message


class Session:
    def __init__(self, partner: Partner, system: str | None, max_tokens: int | None) -> None:
        self._partner = partner
        self._system: list[Message] = [{"role": "system", "content": system}] if system else []
        self._max_tokens = max_tokens
        self._exchanges: list[_Exchange] = []

    def converse(self) -> None:
        """Until the user leaves. No error and no Ctrl-C loses the conversation."""
        import readline  # which gives `input` editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
        _note(f"Chatting with {self._partner.name}. /help lists the commands.")
        while True:
            try:
                match message := _typed_message():
                    case "/bye" | "/exit" | "/quit":
                        return
                    case "/clear":
                        self._exchanges.clear()
                        _note("The conversation is forgotten.")
                    case _ if re.fullmatch(r"/(\w+|\?)", message):
                        _note(_HELP)
                    case _ if message:
                        self.ask(message)
            except EOFError:
                _note("")
                return
            except KeyboardInterrupt:
                _note("\nCtrl-D or /bye leaves.")
            except PacelineError as error:
                _note(f"Error: {error}")

    def ask(self, text: str) -> None:
        question, printer = {"role": "user", "content": text}, _Printer()
        stopped = False
        try:
            self._reply(question, printer, self._exchanges)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            stopped = True
        finally:
            printer.end_line()
        if printer.answer:  # what the user has read of a stopped reply stays in the conversation
            self._exchanges.append((question, {"role": "assistant", "content": printer.answer}))
        _note(f"[{'stopped; ' * stopped}{printer.speed()}]")
        if printer.finish_reason == "length" and printer.tokens != self._max_tokens:
            _note("The context is full, so the reply was cut short.")
        elif printer.finish_reason == "length":
            _note("The reply was cut short by --max-tokens.")

    def _reply(self, question: Message, printer: "_Printer", kept: list[_Exchange]) -> None:
        """Half of the conversation goes at a time, which leaves room for more than one answer."""

        def take(token: Token) -> None:
            self._forget_all_but(kept)  # only now, so that a message that never fits loses nothing
            printer.show(token)

        try:
            self._partner.reply([*self._system, *chain(*kept), question], take)
        except ContextExceeded as error:
            if not kept:
                raise PacelineError(f"this message is too long: {error}") from None
            self._reply(question, printer, kept[(len(kept) + 1) // 2 :])

    def _forget_all_but(self, kept: list[_Exchange]) -> None:
        if lost := len(self._exchanges) - len(kept):
            of_all = f"{2 * lost} of {2 * len(self._exchanges)} messages"
            _note(f"The context is full, so the model forgets the first {of_all}.")
            self._exchanges = kept


class _Printer:
    """Shows one reply as it comes, and times it."""

    def __init__(self) -> None:
        self.answer = ""
        self.tokens = 0
        self.finish_reason: str | None = None
        self._asked_at = self._first_at = self._last_at = time.monotonic()
        self._thinking = False
        self._in_line = False

    def show(self, token: Token) -> None:
        self._last_at = time.monotonic()
        if not self.tokens:
            self._first_at = self._last_at
        self.tokens += 1
        self.finish_reason = token.finish_reason
        if token.thought:
            if not self._thinking:
                _note("Thinking:")
            self._thinking = True
            self._write(token.thought)
        if token.text:
            if self._thinking:
                self.end_line()
                _note("Answer:")
            self._thinking = False
            self.answer += token.text
            self._write(token.text)

    def end_line(self) -> None:
        if self._in_line:
            self._write("\n")

    def speed(self) -> str:
        if not self.tokens:
            return "no tokens"
        parts = [f"{self.tokens} token{'s' * (self.tokens > 1)}"]
        parts.append(f"first after {self._first_at - self._asked_at:.2f} s")
        if seconds := self._last_at - self._first_at:
            parts.append(f"{(self.tokens - 1) / seconds:.1f} tokens/s")
        return ", ".join(parts)

    def _write(self, text: str) -> None:
        self._in_line = not text.endswith("\n")
        shown = _harmless(text)
        typer.echo(_faint(shown) if self._thinking else shown, nl=False, err=self._thinking)


def _typed_message() -> str:
    text = input(">>> ")
    if not text.startswith(_QUOTES):
        return text.strip()
    text = text.removeprefix(_QUOTES)
    while not text.rstrip().endswith(_QUOTES):
        text += "\n" + input("... ")
    return text.rstrip().removesuffix(_QUOTES).strip("\n")


def _note(text: str) -> None:
    typer.echo(_faint(_harmless(text)), err=True)


def _faint(text: str) -> str:
    """`echo` takes the style off again unless it writes to a terminal."""
    return typer.style(text, dim=True)


def _harmless(text: str) -> str:
    """A control character is spelled out, so no escape sequence can span two tokens either."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))
