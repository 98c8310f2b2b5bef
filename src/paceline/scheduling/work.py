"""The amounts in a step that its time depends on."""

from collections.abc import Iterable
from dataclasses import dataclass

from paceline.records import Row


def is_decode(row: Row) -> bool:
    """Whether a row extends an answer. All else is prefill, recomputation included."""
    return row.count == 1 and row.start >= row.prompt_tokens and row.readout is not None


def attention_pairs(start: int, count: int) -> int:
    """Each of `count` new tokens attends to `start` cached ones, those before it, and itself."""
    return count * start + count * (count + 1) // 2


@dataclass(slots=True)
class Work:
    prompt_tokens: int = 0
    decode_tokens: int = 0  # drafts included
    context_tokens: int = 0
    attention_pairs: int = 0
    # Prompt tokens whose logprobs are wanted. Each needs its logits, and so costs as a decode does.
    scored_tokens: int = 0
    rows: int = 0
    draft_tokens: int = 0

    def add_row(self, row: Row) -> None:
        start, count = row.start, row.count
        self.rows += 1
        self.context_tokens += start
        if not is_decode(row):
            self.attention_pairs += attention_pairs(start, count)
            self.prompt_tokens += count
            self.scored_tokens += count * (row.prompt_logprobs is not None)
        elif drafts := len(row.drafts):
            self.decode_tokens += 1 + drafts
            self.draft_tokens += drafts
            self.attention_pairs += attention_pairs(start, 1 + drafts)
        else:
            self.decode_tokens += 1
            self.attention_pairs += start + 1

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Work":
        work = Work()
        for row in rows:
            work.add_row(row)
        return work

    def with_chunk(self, start: int, count: int, scored: bool = False) -> "Work":
        """This, and `count` prompt tokens that follow `start` cached ones."""
        return Work(
            self.prompt_tokens + count,
            self.decode_tokens,
            self.context_tokens + start,
            self.attention_pairs + attention_pairs(start, count),
            self.scored_tokens + count * scored,
            self.rows + 1,
            self.draft_tokens,
        )

    def with_decodes(self, count: int, context_tokens: int) -> "Work":
        """This, and `count` streams that have `context_tokens` cached between them."""
        return Work(
            self.prompt_tokens,
            self.decode_tokens + count,
            self.context_tokens + context_tokens,
            self.attention_pairs + context_tokens + count,
            self.scored_tokens,
            self.rows + count,
            self.draft_tokens,
        )

    def with_draft(self, position: int) -> "Work":
        """This, and one more draft token in a row that it has already."""
        return Work(
            self.prompt_tokens,
            self.decode_tokens + 1,
            self.context_tokens,
            self.attention_pairs + position + 1,
            self.scored_tokens,
            self.rows,
            self.draft_tokens + 1,
        )
