"""Asks a model that was trained for decisions with the prompt that transformers would give it.

Each option has a one-token label, such as a letter, whose logit is read where the template puts
a mark, or else at its end. The model was trained on one such prompt, so no other order is tried.
A choice's options are sorted, so that the order in which they are given still changes nothing.
"""

import json
import re
import reprlib
import secrets
import string
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any
from weakref import WeakKeyDictionary

from paceline.engine.engine import Engine
from paceline.errors import InvalidRequest
from paceline.models import ChatTemplate, DecisionConfig, RenderBudget
from paceline.protocols.decisions.readers.prompt import chat_tokens
from paceline.protocols.decisions.readers.reader import Logprobs, Readout, softmax
from paceline.protocols.decisions.requests import (
    AnyQuestion,
    ChoiceQuestion,
    DecisionRequest,
    NoulCriteria,
    NoulQuestion,
)

# In a template, <|mark|> says where to read and <|split|> that no token may span that place. They
# are swapped for secrets, so that the same spellings in a request stay text.
_MARK, _SPLIT = (f"{secrets.randbelow(10**30):030}" for _ in range(2))
_TAGS = re.compile(r"\{[{%].*?[%}]\}", re.DOTALL)
_STRINGS = re.compile(r"\"(?:\\.|[^\"\\])*\"|'(?:\\.|[^'\\])*'|\{#.*?#\}", re.DOTALL)

_templates: WeakKeyDictionary[Engine, ChatTemplate] = WeakKeyDictionary()  # each has a process


@dataclass(frozen=True, slots=True)
class _Shown:
    """A question as a template receives it."""

    name: str
    type: str
    instructions: Any
    options: list[str]
    labels: list[str]
    descriptions: list[Any]


class TrainedReader:
    def __init__(self, request: DecisionRequest, engine: Engine, config: DecisionConfig) -> None:
        if config.adapter:
            rule = "this model decides with a LoRA adapter, and Paceline loads none"
            raise InvalidRequest(f"{rule}; merge it into the weights", "model")
        self.shared: list[int] = []  # the template decides where the state goes
        self.with_prior: set[str] = set()
        self.blank: list[int] = []
        self._request, self._engine, self._config = request, engine, config
        self._tokenizer = engine.model.tokenizer
        self._budget = RenderBudget()
        self._shown = {name: _shown(name, one, config) for name, one in request.questions.items()}

    def readouts(self) -> Iterator[Readout]:
        together = _takes_all_questions(self._config.chat_template or "")
        every = list(self._shown.values())
        for group in [every] if together else [[one] for one in every]:
            tokens, marks = self._prompt(group)
            if len(marks) != len(group) or not all(marks):
                raise InvalidRequest(
                    "this model's decision template does not mark one place for each question, so "
                    "it needs a decision head; Paceline reads only the logits of labels",
                    "model",
                )
            for shown, mark in zip(group, marks, strict=True):
                yield Readout(shown.name, tokens[:mark], self._label_tokens(shown.labels))

    def probabilities(self, name: str, read: Logprobs, prior: Logprobs | None) -> list[float]:
        shown = self._shown[name]
        temperature = self._config.temperature.get(shown.type, 1.0)
        shares = softmax([logprob / temperature for logprob in read[0]])
        by_option = dict(zip(shown.options, shares, strict=True))
        return [by_option[option] for option in _options(self._request.questions[name])]

    def _prompt(self, group: list[_Shown]) -> tuple[list[int], list[int]]:
        """Its tokens, and how many of them come before each mark."""
        if self._config.chat_template is None:
            content = _default_prompt(self._request.state, group[0])
            tokens = chat_tokens(self._engine.chat, content, self._budget)
            return tokens, [len(tokens)]
        questions = list(map(asdict, group))
        given = {"state": self._request.state, "question": questions[0], "questions": questions}
        variables = self._tokenizer.controls.hide(given) | {"enable_thinking": False}
        messages = [{"role": "user", "content": ""}]
        try:
            text = self._template().render(messages, None, variables, self._budget)
        except InvalidRequest as error:
            raise InvalidRequest(self._tokenizer.controls.for_error(str(error))) from None
        tokens, marks = [], []
        for piece in re.split(f"({_MARK}|{_SPLIT})", text):
            if piece == _MARK:
                marks.append(len(tokens))
            elif piece != _SPLIT:
                tokens += self._tokenizer.encode_rendered(piece)
        return tokens, marks or [len(tokens)]

    def _template(self) -> ChatTemplate:
        if self._engine not in _templates:
            source = str(self._config.chat_template)
            source = source.replace("<|mark|>", _MARK).replace("<|split|>", _SPLIT)
            named = self._tokenizer.template.named_tokens
            _templates[self._engine] = ChatTemplate({"default": source}, named)
        return _templates[self._engine]

    def _label_tokens(self, labels: list[str]) -> tuple[int, ...]:
        encoded = [self._tokenizer.encode(label, add_start=False) for label in labels]
        tokens = tuple(one[0] for one in encoded if len(one) == 1)
        if len(set(tokens)) < len(labels):
            rule = "must each be one token, and differ"
            raise InvalidRequest(f"this model's decision labels {reprlib.repr(labels)} {rule}")
        return tokens


def _options(question: AnyQuestion) -> Mapping[str, Any]:
    """Each with its description, in the order of an answer's probabilities."""
    if isinstance(question, NoulQuestion):
        criteria = question.criteria or NoulCriteria()
        return {"false": criteria.false, "true": criteria.true}
    if isinstance(question, ChoiceQuestion):
        return question.criteria
    return {str(number): level for number, level in enumerate(question.criteria)}


def _shown(name: str, question: AnyQuestion, config: DecisionConfig) -> _Shown:
    described = _options(question)
    orders = {"noul": config.noul_options, "choice": sorted(described), "score": described}
    options = list(orders[question.type])
    usual = ["Yes", "No"] if question.type == "noul" else list(string.ascii_uppercase)
    labels = config.labels.get(question.type) or usual
    if len(labels) < len(options):
        rule = f"this model has labels for {len(labels)} answers to a {question.type}"
        raise InvalidRequest(f"{rule}, and {reprlib.repr(name)} has {len(options)}", "questions")
    descriptions = [described[option] for option in options]
    return _Shown(
        name, question.type, question.instructions, options, labels[: len(options)], descriptions
    )


def _takes_all_questions(template: str) -> bool:
    """Whether it reads the variable `questions`, and so makes one prompt for a whole request."""
    code = _STRINGS.sub("", " ".join(_TAGS.findall(template)))
    return bool(re.search(r"(?<![\w.])questions\b", code))


def _default_prompt(state: object, shown: _Shown) -> str:
    """For a model with settings but no template. The words are those that it was tuned to."""
    lines, labels = [_text(shown.instructions)], shown.labels
    for option, label, description in zip(shown.options, labels, shown.descriptions, strict=True):
        meaning = _text(description)
        if shown.type == "score":
            lines.append(f"{label}. {meaning}")
        elif shown.type == "choice":
            lines.append(f"{label}. {option}: {meaning}" if meaning else f"{label}. {option}")
        elif meaning or labels != ["Yes", "No"]:
            lines.append(f"{label}: {meaning or option}")
    if shown.type == "noul":
        last = f"Answer {labels[0]} or {labels[1]} only."
    else:
        kind = "letter" if labels == list(string.ascii_uppercase[: len(labels)]) else "label"
        noun = "option" if shown.type == "choice" else "level"
        span = f"{labels[0]} to {labels[-1]}"
        last = f"Answer with the {kind} of the {noun} that fits best ({span}) only."
    return "\n".join([_text(state), "", "\n".join(filter(None, lines)), last])


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
