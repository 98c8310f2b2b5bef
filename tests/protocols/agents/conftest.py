import json

import pytest


@pytest.fixture(scope="package")
def named_events():
    def read(text):
        """Each event must be named after its type."""
        *frames, rest = text.replace(": keep-alive\n\n", "").split("\n\n")
        pairs = [frame.split("\n") for frame in frames]
        events = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
        assert [name for name, _ in pairs] == [f"event: {event['type']}" for event in events]
        assert not rest
        return events

    return read
