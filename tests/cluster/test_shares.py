from contextlib import closing

import pytest

from paceline.cluster.ray import shares
from paceline.cluster.ray.shares import cluster_share, local_share
from paceline.settings import ServedModel, Settings


@pytest.mark.parametrize(
    ("given", "threads"),
    [({"replicas": 2}, 4), ({"replicas": 3}, 2), ({"replicas": 9}, 1), ({"threads": 6}, 6)],
)
def test_replicas_divide_this_machines_cores(monkeypatch, given, threads):
    monkeypatch.setattr(shares, "granted_cpus", lambda: 8)
    share = local_share(Settings(**given))
    assert (share.cpus, share.gpus, share.settings.threads) == (threads, 0, threads)


@pytest.mark.parametrize(
    ("given", "nodes", "expected"),
    [
        ({"replicas": 2}, [{"CPU": 8}, {"CPU": 8}, {}], (8, 0, 1)),
        ({"replicas": 3}, [{"CPU": 8}, {"CPU": 8}], (4, 0, 2)),
        ({"replicas": 3}, [{"CPU": 16}, {"CPU": 6}], (6, 0, 2)),
        ({"replicas": 2}, [{"CPU": 8, "GPU": 2}, {"CPU": 8}], (1, 1, 2)),
        ({"replicas": 2, "quantization": "int8"}, [{"CPU": 8, "GPU": 2}], (4, 0, 2)),
        ({"replicas": 2}, [{"CPU": 0}, {"CPU": 6}], (3, 0, 2)),
    ],
)
def test_each_gets_the_most_with_which_all_fit_on_the_nodes(caplog, given, nodes, expected):
    share = cluster_share(Settings(**given), nodes)
    assert (share.cpus, share.gpus, share.per_machine) == expected
    assert not caplog.text


def test_a_cluster_that_is_too_small_is_told_of(caplog):
    assert cluster_share(Settings(replicas=3), [{"CPU": 2}, {}]).cpus == 1
    assert "room for 2 of the 3 replicas" in caplog.text


@pytest.mark.parametrize(("replicas", "tokens"), [(2, 8192), (4, 4096), (64, 2048 + 16)])
def test_neighbours_split_the_cache_but_keep_the_context(monkeypatch, tiny_model, replicas, tokens):
    monkeypatch.setattr(shares, "granted_memory_bytes", lambda: 16 * 2**20)  # a token takes 256 B
    with closing(local_share(Settings(replicas=replicas)).launch(str(tiny_model()))) as engine:
        assert (engine.config.kv_cache_tokens, engine.max_model_len) == (tokens, 2048)


def test_gpus_that_are_in_use_are_waited_for(caplog):
    assert cluster_share(Settings(replicas=1), [{"CPU": 8, "GPU": 0}]).gpus == 1
    assert "room for 0 of the 1 replicas" in caplog.text


def test_neighbours_split_the_bound_on_several_models(monkeypatch, tiny_model):
    monkeypatch.setattr(shares, "granted_memory_bytes", lambda: 2**30)
    served = [
        ServedModel(str(tiny_model()), Settings(served_model_name=name, max_num_seqs=seats))
        for name, seats in (("a", 2), ("b", 3))
    ]
    engines, summary = local_share(Settings(replicas=2, threads=1)).launch_all(served)
    with closing(engines):
        assert [(it.config.max_num_seqs, it.config.threads) for it in engines] == [(2, 1), (3, 1)]
        assert "the bound is 512 MiB" in summary[-1]
