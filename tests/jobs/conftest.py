from contextlib import closing

import pytest

from paceline.engine.launch import launch
from paceline.settings import Settings
from tests.serving import Gate


@pytest.fixture
def engine(tiny_model):
    """A tiny model's engine, whose runner is a `Gate`."""
    with closing(launch(tiny_model(), Settings(threads=1, max_num_seqs=4))) as engine:
        engine._loop.runner = Gate(engine._loop.runner)
        yield engine
        engine._loop.runner.allow()
