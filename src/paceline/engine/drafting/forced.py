"""Where a grammar allows only one token, such as in a JSON key, that token is a sure draft."""

from paceline.records import Row
from paceline.scheduling import Sequence
from paceline.scheduling.speculation import Allowance, Draft, Guess


class Forced:
    def seconds(self, drafts: list[Draft]) -> float:
        return 0.0

    def propose(
        self, drafts: list[Draft], allowance: Allowance
    ) -> tuple[list[Guess | None], float]:
        return [_only_token(draft.row) for draft in drafts], 0.0

    def forget(self, sequence: Sequence) -> None:
        """It keeps nothing."""


def _only_token(row: Row) -> Guess | None:
    if not row.allowed:
        return None
    allowed = int.from_bytes(row.draft_allowed[-1] if row.draft_allowed else row.allowed, "little")
    return Guess(allowed.bit_length() - 1, 1.0) if allowed.bit_count() == 1 else None
