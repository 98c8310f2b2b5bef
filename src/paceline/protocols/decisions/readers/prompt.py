"""What the model is asked, and which answers it is offered.

Whatever comes after the text is computed again for each question, so that part is kept short.
"""

from dataclasses import dataclass

from paceline.engine.inputs.chat import Chat
from paceline.engine.inputs.conversation import Conversation
from paceline.errors import InvalidRequest
from paceline.models import RenderBudget
from paceline.protocols.decisions.requests import (
    AnyQuestion,
    ChoiceQuestion,
    NoulCriteria,
    NoulQuestion,
    as_text,
)

FRAME = "{state}\n\nQuestion: {question}"

# The reply is begun for the model. Left to begin it, a small model leans to yes; told to "answer
# No or Yes", it leans to no. This way neither label is named first, or at all.
_LEAD_IN = "According to the text, the answer is"

_MOST_ORDERS = 5  # of a choice's options; each costs their names' tokens again


@dataclass(frozen=True, slots=True)
class Wording:
    questions: list[str]  # one for each order of the criteria
    answers: list[str]  # each as the model's reply would begin, in the order that they were given


def word(question: AnyQuestion) -> Wording:
    """A small model leans to whatever it is shown first, so the criteria take turns there."""
    asked = as_text(question.instructions)
    asked += "?" if asked[-1:].isalnum() else ""
    if isinstance(question, NoulQuestion):
        criteria = question.criteria or NoulCriteria()
        meanings = {"no": as_text(criteria.false), "yes": as_text(criteria.true)}
        lines = [f"({label} means: {meaning})" for label, meaning in meanings.items() if meaning]
        texts = ["\n".join([asked or "Is this true?", *order]) for order in _rotations(lines)]
        return Wording(texts, [f"{_LEAD_IN} no", f"{_LEAD_IN} yes"])
    lines = [asked or "Which fits the text best?"]
    if isinstance(question, ChoiceQuestion):
        options = {name.strip(): as_text(meaning) for name, meaning in question.criteria.items()}
        names, orders = list(options), _rotations(sorted(options))
        # Descriptions can be long, so they stand once, ahead of what differs between the orders.
        lines += [f"- {name}: {options[name]}" for name in orders[0] if options[name]]
    else:
        names = [as_text(level) for level in question.criteria]
        orders = [names, names[::-1]]  # in any other, it would no longer be a scale
    separator = "\n- " if any("," in name or "\n" in name for name in names) else ", "
    opening = "\n".join([*lines, "Options:"]) + separator.lstrip(",")
    # An option is answered by its name. Letters for them were right less often.
    answers = [f"Answer: {name}" for name in names]
    return Wording([opening + separator.join(order) for order in orders], answers)


def _rotations(items: list[str]) -> list[list[str]]:
    """Each of a few items takes every place once. Many are turned by even steps."""
    count = min(max(len(items), 1), _MOST_ORDERS)
    starts = (turn * len(items) // count for turn in range(count))
    return [items[start:] + items[:start] for start in starts]


class Encoder:
    """Tokenises the prompt in two parts, so that a long text is read once for all its questions.

    The cut is after "Question:", where the space that follows would start a new token anyway.
    """

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._budget = RenderBudget()
        # Two prompts that differ only in their question show where the cut falls.
        one, other = self._encode("-", "a"), self._encode("-", "b")
        self._before_cut = next((i for i, token in enumerate(one) if token != other[i]), 0)
        self._after_cut = len(one) - self._before_cut

    def shared(self, state: str) -> list[int]:
        return self._encode(state, "a")[: -self._after_cut]

    def question(self, question: str) -> list[int]:
        return self._encode("-", question)[self._before_cut :]

    def _encode(self, state: str, question: str) -> list[int]:
        return chat_tokens(self._chat, FRAME.format(state=state, question=question), self._budget)


def chat_tokens(chat: Chat, content: str, budget: RenderBudget) -> list[int]:
    """One message of the user's. The answer is read where its text begins, so thinking is off."""
    try:
        conversation = Conversation([{"role": "user", "content": content}], reasoning_effort="none")
        return chat.prompt(conversation, budget).tokens
    except InvalidRequest as error:
        raise InvalidRequest(f"a decision is put to the model as a chat, but {error}") from None
