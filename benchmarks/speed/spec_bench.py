"""Spec-Bench (Xia et al., 2024): real prompts, on which drafts are as good as in real use.

Answers to random prompts fall into loops, which any drafter predicts perfectly.
"""

from pathlib import Path

from benchmarks.speed.runs import Turn
from benchmarks.speed.workloads import Workload
from paceline.models import Model
from paceline.textfiles import json_values, read_text

NAME = "spec-bench"
# Any other category is one of MT-Bench's eight, which Spec-Bench counts as one.
_CATEGORIES = {
    "translation": "translation",
    "summarization": "summary",
    "qa": "questions",
    "math_reasoning": "maths",
    "rag": "retrieval",
}


def sample(path: Path, per_category: int) -> list[tuple[str, str]]:
    """(category, first turn) of questions that are evenly spaced within each category."""
    questions: dict[str, list[str]] = {}
    for where, question in json_values(str(path), read_text(path)):
        match question:
            case {"category": str(category), "turns": [str(first), *_]}:
                questions.setdefault(_CATEGORIES.get(category, "chat"), []).append(first)
            case _:
                raise RuntimeError(f"{path}, {where} is not a question with `category` and `turns`")
    if not questions:
        raise RuntimeError(f"{path} has no questions")
    return [
        (category, text)
        for category, texts in questions.items()
        for text in texts[:: max(1, len(texts) // per_category)][:per_category]
    ]


def turns(questions: list[tuple[str, str]], answer_tokens: int, model: Model) -> list[Turn]:
    """One for each question. Together they are a single run."""
    prompts = [(category, _prompt(text, model)) for category, text in questions]
    longest = max(len(prompt) for _, prompt in prompts)
    workload = Workload(NAME, 1, 1, longest, answer_tokens, "decode", runs=1, real_prompts=True)
    return [Turn(workload, 0, [prompt], category) for category, prompt in prompts]


def _prompt(text: str, model: Model) -> list[int]:
    rendered = model.tokenizer.render_chat([{"role": "user", "content": text}], None, {})
    return model.tokenizer.encode_rendered(rendered)
