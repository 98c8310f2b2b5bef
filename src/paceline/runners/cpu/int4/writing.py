"""Has a model write the text that its packing is fitted to, so that no data set is needed."""

from collections.abc import Iterator
from itertools import count, islice

from paceline import _native
from paceline.models import Model, ModelDescription
from paceline.records import BLOCK_TOKENS, Draw, Recurrence, Row, Step, Window
from paceline.runners.cpu.memory import reserve

# They steer it to the kinds of text that people ask for. A chat template would be of less use: each
# text would begin with the same system prompt, and some put today's date in it.
OPENINGS = (
    "It was late in the autumn when she",
    "def parse(",
    "Question: Why does",
    "The committee said on Tuesday that",
    "To solve the equation 3x +",
    "Die Geschichte der Stadt",
    '{"name": "',
    "Dear Ms.",
    "In biology, the",
    '"I don\'t believe you," he said.',
    "#include <",
    "Here are five tips for",
    "El gobierno anunció que",
    "A shop sells 24",
    "User: Can you explain",
    "Between 1850 and",
    "Abstract. We show that",
    "function render(",
    "这个问题的答案是",
    "Ingredients:\n- 2",
    "The court held that",
    "Honestly, my favourite",
    "| Year | Country |",
    "Theorem 2. Let",
    "Shares of the company",
    "Il était une fois",
    "# Installation\n\n",
    "Patients with",
    "Which of the following",
    "The river runs",
    "Summary: The article",
    "After the match, the coach",
)
_TEXT_TOKENS = 64
_TEXTS_AT_ONCE = 8  # enough rows to keep the CPU busy, in a cache that is small beside the weights


def cache_bytes(description: ModelDescription) -> int:
    layout = _native.CacheLayout(description.mixers, half=True)
    return _TEXTS_AT_ONCE * sum(_seat_blocks(layout, _TEXT_TOKENS)) * layout.block_bytes


def write_texts(weights: object, model: Model, threads: int) -> Iterator[float]:
    """Runs the steps one by one, and yields the share that is done."""
    layout = _native.CacheLayout(model.description.mixers, half=True)
    length = min(_TEXT_TOKENS, model.description.context_tokens)
    sizes, unused = _seat_blocks(layout, length), count()
    seats = [[list(islice(unused, size)) for size in sizes] for _ in range(_TEXTS_AT_ONCE)]
    cache = reserve(next(unused) * layout.block_bytes, "packing the weights")
    # Always the fastest instruction set, so that choosing another does not change the weights.
    fastest = _native.instruction_sets()[0]
    decoder = _native.Decoder(weights, cache, True, fastest, _native.ThreadPool(threads))
    for first in range(0, len(OPENINGS), _TEXTS_AT_ONCE):
        texts = [model.tokenizer.encode(text) for text in OPENINGS[first:][:_TEXTS_AT_ONCE]]
        for at in range(length):
            rows = [
                _row(first + index, tokens, at, *seat)
                for index, (tokens, seat) in enumerate(zip(texts, seats, strict=False))
            ]
            for tokens, reading in zip(texts, decoder.run(Step(rows)), strict=True):
                if len(tokens) == at + 1:
                    tokens.append(reading.token)
            yield (first + len(texts) * (at + 1) / length) / len(OPENINGS)


def _seat_blocks(layout: _native.CacheLayout, tokens: int) -> tuple[int, int, int]:
    """For one text: of full attention, of windows, and of recurrent state."""
    spans = -(-tokens // BLOCK_TOKENS)
    return spans * layout.full_attention, spans * layout.window_blocks, layout.state_blocks


def _row(
    seed: int, tokens: list[int], at: int, full: list[int], sliding: list[int], state: list[int]
) -> Row:
    # The plain packing is coarse, and without `min_p` it would soon stray into nonsense.
    row = Row(seed, tokens, 1, at, 1, full, Draw(temperature=1.0, min_p=0.02, seed=seed))
    if sliding:
        row.window = Window(0, sliding)
    if state:
        row.recurrence = Recurrence(state if at else [], [(at + 1, state)])
    return row
