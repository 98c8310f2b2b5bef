import pytest

from paceline.engine import sizing
from paceline.errors import PacelineError
from paceline.runners import cache_bytes_per_token
from paceline.settings import Settings

MIB = 2**20


@pytest.fixture
def fit(smol, monkeypatch):
    def fit(granted_mib, **given):
        monkeypatch.setattr(sizing, "granted_memory_bytes", lambda: granted_mib * MIB)
        monkeypatch.setattr(sizing, "granted_cpus", lambda: 3)
        return sizing.fit(Settings(**given), smol.description)

    return fit


def test_threads_and_cache_fit_the_grant(fit, smol):
    settings = fit(2048)
    cache_bytes = settings.kv_cache_tokens * cache_bytes_per_token(smol.description, "int8")
    assert 511 * MIB < cache_bytes <= 512 * MIB
    assert (settings.threads, settings.max_model_len) == (3, 8192)


def test_the_cache_takes_only_what_the_weights_leave(fit, smol):
    settings = fit(400)
    assert settings.kv_cache_tokens * cache_bytes_per_token(smol.description, "int8") < 70 * MIB
    assert settings.max_model_len == settings.kv_cache_tokens


def test_the_cache_is_no_larger_than_the_seats_can_fill(fit):
    assert fit(65536, max_num_seqs=3, max_model_len=100).kv_cache_tokens == 3 * 112


def test_the_context_is_never_more_than_the_cache_holds(fit):
    settings = fit(2048, kv_cache_tokens=260, max_model_len=1000)
    assert (settings.kv_cache_tokens, settings.max_model_len) == (256, 256)


def test_int4_needs_memory_to_be_packed_in_as_well(fit, smol):
    running = sizing.loaded_bytes(
        fit(2048, quantization="int4", kv_cache_tokens=256), smol.description
    )
    running_mib = (sizing.PROGRAM_BYTES + running) // MIB
    with pytest.raises(PacelineError, match="in int4"):
        fit(running_mib + 2, quantization="int4")
    assert fit(running_mib + 25, quantization="int4").kv_cache_tokens > 256


@pytest.mark.parametrize(
    ("granted_mib", "given", "advice"),
    [
        (256, {}, "256 MiB is granted; use a smaller model or more memory"),
        (330, {}, r"in int8, 30\d MiB in int4 and .* --quantization int4 or more"),
        (420, {"quantization": "none"}, "--quantization int8"),
        (1024, {"kv_cache_tokens": 10**6}, "--kv-cache-tokens 1000000 needs .* give at most"),
        (1024, {"max_model_len": 8193}, "--max-model-len 8193 is more than the 8192"),
    ],
)
def test_what_cannot_fit_says_what_to_change(fit, granted_mib, given, advice):
    with pytest.raises(PacelineError, match=advice):
        fit(granted_mib, **given)
