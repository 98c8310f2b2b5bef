"""What was worked out for a sequence in one step, kept for its next."""

from typing import Generic, TypeVar

Value = TypeVar("Value")


class Memo(Generic[Value]):
    """A runner never hears that a sequence has ended, so entries that go unused are dropped.

    The caller checks that an entry still fits its row. A miss then costs only time.
    """

    def __init__(self, seats: int) -> None:
        self._generation_size = 2 * seats
        self._recent: dict[int, Value] = {}
        self._older: dict[int, Value] = {}

    def get(self, sequence_id: int) -> Value | None:
        value = self._recent.get(sequence_id)
        if value is None and (value := self._older.pop(sequence_id, None)) is not None:
            self.put(sequence_id, value)
        return value

    def put(self, sequence_id: int, value: Value) -> Value:
        if len(self._recent) >= self._generation_size:
            self._older, self._recent = self._recent, {}
        self._recent[sequence_id] = value
        return value
