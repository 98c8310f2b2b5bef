import json
import shutil

import pytest

from paceline.errors import PacelineError
from paceline.models import load_model


@pytest.fixture
def folder(tiny_model, tmp_path):
    """A tiny model that the test may change."""
    return shutil.copytree(tiny_model(), tmp_path / "model")


@pytest.fixture
def edit():
    """`edit(path, key=value)` changes a JSON file; the value `...` removes a key."""

    def edit(path, **changes):
        content = json.loads(path.read_text()) | changes
        path.write_text(json.dumps({k: v for k, v in content.items() if v is not ...}))

    return edit


@pytest.fixture
def refusal():
    """`refusal(model)` is the one line with which loading `model` fails."""

    def refusal(model):
        with pytest.raises(PacelineError) as caught:
            load_model(model)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return refusal
