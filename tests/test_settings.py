from pathlib import Path

import pytest
from typer.testing import CliRunner

from paceline.cli.main import app
from paceline.errors import PacelineError
from paceline.settings import OPTIONS, Settings


@pytest.mark.parametrize(
    ("given", "seconds"),
    [("1s", 1), ("100ms", 0.1), (" 250 MS ", 0.25), ("0.5", 0.5), ("2min", 120), (30, 30)],
)
def test_a_target_is_read_as_seconds(given, seconds):
    assert Settings(ttft=given).ttft == seconds


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"gap": "100"}, "--gap needs a unit, as in 100ms or 100s"),
        ({"gap": "0ms"}, "--gap must be a duration above zero"),
        ({"ttft": float("nan")}, "--ttft must be a duration"),
        ({"max_num_seqs": 0}, "--max-num-seqs must be a whole number of at least 1; got 0"),
        ({"max_num_seqs": True}, "--max-num-seqs must be a whole number"),
        ({"max_num_seqs": 2.5}, "--max-num-seqs must be a whole number"),
        ({"kv_cache_tokens": 15}, "--kv-cache-tokens must be a whole number of at least 16"),
        ({"max_num_seqs": 2**31}, "--max-num-seqs must be a whole number from 1 to 2147483647"),
        ({"prefix_cache": "maybe"}, "--no-prefix-cache must be true or false"),
        ({"data_dir": " "}, "--data-dir must be text that is not empty"),
        ({"port": 70000}, "--port must be a whole number from 0 to 65535"),
        ({"policy": "fifo"}, "must be deadline, continuous, waiting-ratio or static; got 'fifo'"),
        ({"waiting_served_ratio": -1}, "--waiting-served-ratio must be a number of at least 0"),
        ({"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES chooses among GPUs"),
        ({"api_key": " "}, "--api-key must be text that is not empty"),
        ({"cors_allow_origin": "example.com"}, "must be * or origins with no path"),
        ({"cors_allow_origin": "https://example.com/app"}, "must be * or origins with no path"),
        ({"replicas": 0}, "--replicas must be a whole number from 1 to 1024"),
        ({"ray_address": "ray://head:10001"}, "must be auto, or the head node's HOST:PORT"),
        ({"ray_address": "head:70000"}, "must be auto, or the head node's HOST:PORT"),
        ({"max_num_seq": 4}, "did you mean max_num_seqs?"),
    ],
)
def test_a_bad_value_is_named(given, message):
    with pytest.raises(PacelineError) as caught:
        Settings.from_env(**given)
    assert message in str(caught.value)


def test_a_given_value_beats_the_environment(monkeypatch):
    monkeypatch.setenv("PACELINE_MAX_NUM_SEQS", "4")
    monkeypatch.setenv("PACELINE_GAP", "50ms")
    monkeypatch.setenv("PACELINE_NO_PREFIX_CACHE", "1")
    monkeypatch.setenv("PACELINE_PORT", "")
    monkeypatch.setenv("HOSTNAME", "a-container")
    assert Settings.from_env(max_num_seqs=9, gap=None) == Settings(
        max_num_seqs=9, gap=0.05, prefix_cache=False, port=8000, host="127.0.0.1"
    )


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("kv_cache_tokens", " 32_000 ", 32000),
        ("policy", "Waiting_Ratio", "waiting-ratio"),
        ("prefix_cache", "OFF", False),
        ("ray_address", "[::1]:6379", "[::1]:6379"),
        ("data_dir", Path("/caf\udce9"), "/caf\udce9"),  # a name that is not UTF-8
    ],
)
def test_a_value_may_be_spelled_as_people_do(name, given, value):
    assert getattr(Settings(**{name: given}), name) == value


@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_key_variable_stops_a_server_and_nothing_else(monkeypatch, blank):
    for option in OPTIONS.values():
        monkeypatch.setenv(option.variable, blank)
    assert Settings.from_env() == Settings()
    assert Settings.from_env(api_key="given").for_server().api_key == "given"
    with pytest.raises(PacelineError, match="PACELINE_API_KEY is set but empty; set it to the key"):
        Settings.from_env().for_server()


@pytest.mark.parametrize("options", [[], ["--replicas", "2"]])
def test_serve_refuses_a_blank_key_before_it_looks_for_the_model(monkeypatch, options):
    monkeypatch.setenv("PACELINE_API_KEY", "")
    outcome = CliRunner().invoke(app, ["serve", "./no/model", "--port", "0", *options])
    assert "PACELINE_API_KEY is set but empty" in str(outcome.exception)


def test_a_bad_variable_is_called_by_its_own_name(monkeypatch):
    monkeypatch.setenv("PACELINE_THREADS", "many")
    with pytest.raises(PacelineError, match="PACELINE_THREADS must be a whole number"):
        Settings.from_env()


def test_defaults_leave_what_depends_on_the_machine_open():
    settings = Settings().resolved()
    assert (settings.policy, settings.max_num_seqs) == ("deadline", 64)
    assert settings.max_num_batched_tokens == 384
    assert (settings.kv_cache_tokens, settings.ttft) == (None, None)


@pytest.mark.parametrize("given", [{"waiting_served_ratio": 0}, {"max_waiting_tokens": 7}])
def test_either_ratio_option_selects_its_policy_unless_another_is_named(given):
    assert Settings(**given).resolved().policy == "waiting-ratio"
    assert Settings(policy="static", **given).resolved().policy == "static"


def test_a_preset_changes_defaults_and_never_a_given_value():
    offline = Settings(preset="offline", max_waiting_tokens=7).resolved()
    assert offline.waiting_served_ratio > Settings().resolved().waiting_served_ratio
    assert offline.max_waiting_tokens == 7


def test_origins_are_spelled_as_a_browser_sends_them():
    given = ["https://App.Example:443/", "http://[::1]:8080, vscode-webview://a1"]
    origins = ("https://app.example", "http://[::1]:8080", "vscode-webview://a1")
    assert Settings(cors_allow_origin=given).cors_allow_origin == origins


def test_the_key_is_never_printed():
    assert "secret" not in repr(Settings(api_key="secret"))


def test_the_manual_names_every_option_and_alias():
    page = (Path(__file__).parents[1] / "docs/settings.md").read_text()
    flags = [flag for option in OPTIONS.values() for flag in (option.flag, *option.aliases)]
    assert [flag for flag in flags if f"`{flag}`" not in page] == []
