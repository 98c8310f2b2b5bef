"""From the probabilities of a question's possible answers to what the client is told."""

from paceline.protocols.decisions.requests import AnyQuestion, ChoiceQuestion, NoulQuestion
from paceline.protocols.decisions.shapes import Answer


def answer(question: AnyQuestion, probabilities: list[float]) -> Answer:
    """`probabilities` are of no and yes, or of the question's criteria in their order."""
    if isinstance(question, NoulQuestion):
        return {"type": "noul", "noul": probabilities[1]}
    count, highest = len(probabilities), max(probabilities)
    if isinstance(question, ChoiceQuestion):
        names = list(question.criteria)
        # A tie is settled by name, so that the order of the options settles nothing.
        tied = (name for name, p in zip(names, probabilities, strict=True) if p == highest)
        return {
            "type": "choice",
            "choice": min(tied),
            "probabilities": dict(zip(names, probabilities, strict=True)),
            # 0 if every option is as likely as the next, and 1 if one is certain.
            "confidence": _clamp((highest - 1 / count) / (1 - 1 / count)),
        }
    # The same for a scale, where a near miss counts for less than a far one.
    likeliest = probabilities.index(highest)
    spread = sum(p * abs(level - likeliest) for level, p in enumerate(probabilities))
    even_spread = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return {
        "type": "score",
        "score": min(sum(level * p for level, p in enumerate(probabilities)), count - 1.0),
        "legend": {str(level): text for level, text in enumerate(question.criteria)},
        "probabilities": {str(level): p for level, p in enumerate(probabilities)},
        "confidence": _clamp(1 - spread / even_spread),
    }


def _clamp(value: float) -> float:
    return min(max(value, 0.0), 1.0)
