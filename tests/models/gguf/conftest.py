import pytest

from tests.models.gguf.writing import converted


@pytest.fixture
def file(tiny_model):
    """The tiny Llama, ready to be changed and written."""
    return converted(tiny_model())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tiny.gguf"
