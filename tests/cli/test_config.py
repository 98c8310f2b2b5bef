"""How `paceline serve` reads its models and settings."""

import configparser
import os
import shlex
from pathlib import Path

import pytest

from paceline.cli.config_file import MAX_CONFIG_BYTES, MAX_MODELS, served_models
from paceline.engine import DEFAULT_MODEL
from paceline.errors import PacelineError
from paceline.settings import warn_of_unknown_variables

EXAMPLES = Path(__file__).parents[2] / "examples"
TWO = """
port = 9000
max-memory = "4GiB"
ttft = 2
gap = "50ms"
max_num_seqs = 8
no-speculation = true

[models.chat]
model = "org/chat"
gap = "70ms"
ctx = 512
prefix-cache = false

[models."org/vectors.v2"]
"""


@pytest.fixture
def read(tmp_path):
    def read(text, *named, encoding="utf-8", **flags):
        (path := tmp_path / "paceline.toml").write_bytes(text.encode(encoding))
        return served_models(named, flags, path)

    return read


def test_a_table_has_the_top_as_its_defaults(read):
    chat, vectors = read(TWO)
    assert (chat.name, chat.model) == ("chat", "org/chat")
    assert (vectors.name, vectors.settings.served_model_name) == ("org/vectors.v2", None)
    assert (chat.settings.gap, vectors.settings.gap) == (0.07, 0.05)
    assert (chat.settings.max_model_len, vectors.settings.max_model_len) == (512, None)
    assert (chat.settings.prefix_cache, vectors.settings.prefix_cache) == (False, True)
    for _, settings in (chat, vectors):
        assert (settings.port, settings.max_memory, settings.ttft) == (9000, 2**32, 2)
        assert (settings.max_num_seqs, settings.speculation) == (8, False)


def test_a_flag_beats_a_variable_which_beats_the_file(read, monkeypatch):
    monkeypatch.setenv("PACELINE_GAP", "20ms")
    assert [it.settings.gap for it in read(TWO, gap=None)] == [0.02, 0.02]
    assert [it.settings.gap for it in read(TWO, gap="30ms")] == [0.03, 0.03]


def test_models_rank_the_same_way(read, monkeypatch):
    assert [it.model for it in served_models([], {})] == [DEFAULT_MODEL]
    assert [it.model for it in read('model = "org/one"')] == ["org/one"]
    monkeypatch.setenv("PACELINE_MODEL", " org/x, chat ")
    assert [it.model for it in read(TWO)] == ["org/x", "org/chat"]
    assert [(it.model, it.settings.gap) for it in read(TWO, "chat")] == [("org/chat", 0.07)]


def test_a_number_given_for_text_stays_as_typed(read):
    assert read("api-key = 1.10")[0].settings.api_key == "1.10"


def test_relative_paths_start_at_the_file(read, tmp_path):
    (tmp_path / "weights").mkdir()
    [(model, settings)] = read('data-dir = "jobs"\n[models.weights]')
    assert (model, settings.served_model_name) == (str(tmp_path / "weights"), "weights")
    assert settings.data_dir == str(tmp_path / "jobs")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_windows_saves_it(read, encoding):
    assert read(f"# café\n{TWO}".replace("\n", "\r\n"), encoding=encoding) == read(TWO)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("port = ", "not valid TOML"),
        ("port =\xa01", "line 1.*no-break space"),
        ("prot = 1", "no option 'prot'; did you mean port"),
        ("gap = 100", "gap needs a unit"),
        ("max-memory = 4", "must be a size with its unit"),
        ('api-key = ""', "api-key must be text"),
        ("ctx = 9\nmax-model-len = 9", "repeats --max-model-len"),
        ("[chat]", r"written \[models.NAME\]"),
        ('models = ["a"]', "a table for each"),
        ("[models.qwen2.5]", "a name with a dot needs quotes"),
        ("[models.a]\nport = 1", r"\[models.a\]: port is for the whole server"),
        ("[models.a]\nmodel = 3", "model must be text"),
        ('model = "a"\n[models.b]', "both model and"),
        ('name = "x"\n[models.a]\n[models.b]', "--served-model-name is for one model"),
        ('[models.a]\n[models.b]\nname = "a"', "2 models are called a"),
        ("".join(f"[models.m{n}]\n" for n in range(MAX_MODELS + 1)), "at most"),
        ("#" * (MAX_CONFIG_BYTES + 1), "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named(read, text, complaint):
    with pytest.raises(PacelineError, match=complaint):
        read(text)


def test_an_unknown_variable_is_named_without_its_value(monkeypatch, caplog):
    for name in [name for name in os.environ if name.startswith("PACELINE_")]:
        monkeypatch.delenv(name)
    for name in ("PACELINE_APIKEY", "PACELINE_CACHE_DIR", "PACELINE_MODEL", "PACELINE_GAP"):
        monkeypatch.setenv(name, "secret")
    warn_of_unknown_variables()
    assert caplog.messages == [
        "PACELINE_APIKEY is set, but Paceline has no such variable; did you mean PACELINE_API_KEY?"
    ]


def test_the_units_command_serves_a_config_file(serve_command, tiny_model, tmp_path, monkeypatch):
    unit = configparser.ConfigParser(strict=False, interpolation=None)
    unit.read(EXAMPLES / "paceline.service")
    _, command, *options, path = shlex.split(unit["Service"]["ExecStart"])
    example = EXAMPLES / Path(path).name
    text = example.read_text()
    for each in served_models([], {}, example):
        text = text.replace(each.model, str(tiny_model()))
    (config := tmp_path / "paceline.toml").write_text(text)
    monkeypatch.setenv("PACELINE_TREADS", "1")
    server = serve_command(*options, config)
    assert command == "serve" and server.complete("hi", model="chat").status_code == 200
    assert [card.id for card in server.openai.models.list()] == ["chat", "embed", "rerank"]
    assert "did you mean PACELINE_THREADS?" in server.log and "all stay loaded" in server.log
