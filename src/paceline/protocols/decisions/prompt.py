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


@dataclass(frozen=True, slots=True)
class Wording:
    question: str
    answers: list[str]  # each as the model's reply would begin


def word(question: AnyQuestion) -> Wording:
    asked = as_text(question.instructions)
    asked += "?" if asked[-1:].isalnum() else ""
    if isinstance(question, NoulQuestion):
        criteria = question.criteria or NoulCriteria()
        # With "no" named last, a small model leans to it.
        meanings = {"no": as_text(criteria.false), "yes": as_text(criteria.true)}
        lines = [f"({label} means: {meaning})" for label, meaning in meanings.items() if meaning]
        question_text = "\n".join([asked or "Is this true?", *lines])
        return Wording(question_text, [f"{_LEAD_IN} no", f"{_LEAD_IN} yes"])
    if isinstance(question, ChoiceQuestion):
        options = {name.strip(): as_text(meaning) for name, meaning in question.criteria.items()}
    else:
        options = {as_text(level): "" for level in question.criteria}
    # An option is answered by its name. Letters for them were right less often.
    lines = [f"- {name}: {means}" if means else f"- {name}" for name, means in options.items()]
    question_text = "\n".join([asked or "Which fits the text best?", "Options:", *lines])
    return Wording(question_text, [f"Answer: {name}" for name in options])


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
        message = {"role": "user", "content": FRAME.format(state=state, question=question)}
        try:
            # The answer is read where its text begins, so any thought is closed first.
            conversation = Conversation([message], reasoning_effort="none")
            return self._chat.prompt(conversation, self._budget).tokens
        except InvalidRequest as error:
            raise InvalidRequest(f"a decision is put to the model as a chat, but {error}") from None
