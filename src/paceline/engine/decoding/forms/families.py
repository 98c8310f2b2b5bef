"""How each family of models marks a thought and writes a tool call.

A marker is given by its spelling, whether the vocabulary has it as a control token, as an ordinary
token or not at all. In a call, each newline is layout that the model may leave out.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

NAME, ID = "{name}", "{id}"


@dataclass(frozen=True, slots=True)
class ThoughtForm:
    start: str  # with the layout that templates put around the marker
    end: str
    text_header: str = ""  # what comes before the answer's text, if anything must

    @property
    def opening(self) -> str:
        return self.start.strip()

    @property
    def closing(self) -> str:
        return self.end.strip()

    @property
    def gap(self) -> str:
        """The layout between the thought and the answer."""
        return self.end[len(self.end.rstrip()) :]


@dataclass(frozen=True, slots=True)
class CallForm:
    """Calls are `opening`, each call with `separator` between them, and `closing`.

    A call is one of `heads`, its arguments, and one of `tails`. With no `opening`, nothing
    would tell a call from words that quote one, so a call can only be the whole answer.
    """

    opening: str
    heads: tuple[str, ...]  # here and below, the first alternative is the usual one
    arguments: Literal["json", "tags", "gemma", "python"] = "json"
    tails: tuple[str, ...] = ("",)
    separator: str | None = None  # None: one call a turn
    closing: str = ""
    list_starts: tuple[str, ...] = ("",)  # between the opening and the first call
    may_be_empty: bool = False  # whether a list of no calls is the way to call nothing
    short_ids: bool = False  # whether templates take only ids of nine letters and digits
    # For a template that does not render calls: what gives the form away in a prompt with tools.
    clue: str | None = None
    other_opening: str = ""  # which the model writes, though its template does not ask for it

    @property
    def openings(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opening, self.other_opening)))


THINK_TAGS = ThoughtForm("<think>\n", "\n</think>\n\n")
MISTRAL_THOUGHT = ThoughtForm("[THINK]", "[/THINK]")
GEMMA_THOUGHT = ThoughtForm("<|channel>thought\n", "<channel|>")
HARMONY_THOUGHT = ThoughtForm(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
)
THOUGHT_FORMS = (HARMONY_THOUGHT, GEMMA_THOUGHT, MISTRAL_THOUGHT, THINK_TAGS)

GEMMA_QUOTE = '<|"|>'
_JSON_HEAD = f'{{"name": "{NAME}", "arguments": '

# Qwen2.5, Qwen3, SmolLM3, Granite 4
HERMES = CallForm(
    "<tool_call>",
    (f"\n{_JSON_HEAD}",),
    tails=("}\n</tool_call>",),
    separator="\n<tool_call>",
    clue="<tool_call>",
)
# Qwen3.5, Qwen3-Coder
QWEN_TAGS = CallForm(
    "<tool_call>", (f"\n<function={NAME}>",), "tags", ("\n</tool_call>",), "\n<tool_call>"
)
GEMMA = CallForm("<|tool_call>", (f"call:{NAME}",), "gemma", ("<tool_call|>",), "<|tool_call>")
# gpt-oss. Its template names the function before the channel, and the model mostly after it.
HARMONY = CallForm(
    "",
    tuple(
        f"{address}{kind}<|message|>"
        for address in (
            f" to=functions.{NAME}<|channel|>commentary",
            f"<|channel|>commentary to=functions.{NAME}",
        )
        for kind in (" json", " <|constrain|>json", "<|constrain|>json", "")
    ),
)
LLAMA = CallForm(
    "",
    tuple(
        tag + head
        for tag in ("", "<|python_tag|>")
        for head in (
            f'{{"name": "{NAME}", "parameters": ',
            f'{{"name":"{NAME}","parameters":',
            f'{{"type": "function", "name": "{NAME}", "parameters": ',
        )
    ),
    tails=("}",),
)
# Mistral since Small 3.2
MISTRAL = CallForm("[TOOL_CALLS]", (f"{NAME}[ARGS]",), separator="[TOOL_CALLS]", short_ids=True)
MISTRAL_WITH_IDS = CallForm(
    "[TOOL_CALLS]",
    (f"{NAME}[CALL_ID]{ID}[ARGS]", f"{NAME}[ARGS]"),
    separator="[TOOL_CALLS]",
    short_ids=True,
)
# Mistral 7B and Nemo
MISTRAL_LIST = CallForm(
    "[TOOL_CALLS]",
    (_JSON_HEAD,),
    tails=("}", f', "id": "{ID}"}}'),
    separator=", ",
    closing="]",
    list_starts=("[", " ["),
    short_ids=True,
)
LFM2 = CallForm(
    "<|tool_call_start|>",
    (f"{NAME}(",),
    "python",
    separator=", ",
    closing="]<|tool_call_end|>",
    list_starts=("[",),
    clue="List of tools:",
)
GRANITE = CallForm(
    "<|tool_call|>",
    (_JSON_HEAD,),
    tails=("}",),
    separator=", ",
    closing="]",
    list_starts=("[",),
    clue="<|tool_call|>",
    other_opening="<tool_call>",  # Granite 3.1
)
CALL_FORMS = (
    *(QWEN_TAGS, HERMES, GEMMA, HARMONY, LFM2, GRANITE),
    *(MISTRAL_LIST, MISTRAL, MISTRAL_WITH_IDS, LLAMA),
)

# What Paceline asks for where the template has none of those. SmolLM2-1.7B is trained on it.
SPELLED_OUT = CallForm(
    "<tool_call>",
    (_JSON_HEAD,),
    tails=("}",),
    separator=", ",
    closing="]</tool_call>",
    list_starts=("[", "\n["),
    may_be_empty=True,
)


def declared_texts() -> Iterator[str]:
    """Every text above that may spell a marker."""
    yield GEMMA_QUOTE
    for thought in THOUGHT_FORMS:
        yield from (thought.start, thought.end, thought.text_header)
    for form in CALL_FORMS:
        yield from (*form.openings, *form.heads, *form.tails, form.separator or "", form.closing)
