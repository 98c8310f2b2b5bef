"""The router's choices, among stand-ins: Ray would replace an unhealthy replica within seconds."""

import asyncio
from unittest.mock import Mock

import pytest

from paceline.scheduling.routing import Memory

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # importing Ray gives many


def ranking(holder="", **unhealthy):
    """Of replicas of which `busy` has a request open."""
    from paceline.cluster.serve.router import AffinityRouter

    router = AffinityRouter.__new__(AffinityRouter)  # the base class would need a running Ray
    router.initialize_state()
    router._memories, router._sent = {name: Memory(1) for name in unhealthy}, {"earlier": "busy"}
    replicas = [
        Mock(
            replica_id=Mock(unique_id=name),
            replica_metadata={"queue_limit": 8},
            routing_stats={"is_unhealthy": is_unhealthy},
        )
        for name, is_unhealthy in unhealthy.items()
    ]
    ranks = asyncio.run(router.choose_replicas(replicas, Mock(args=[[], holder])))
    return [replica.replica_id.unique_id for (replica,) in ranks]


def test_an_unwell_replica_gets_nothing_however_idle_unless_all_are_unwell():
    assert ranking(busy=False, idle=False) == ["idle", "busy"]
    assert ranking(busy=False, idle=True) == ["busy"]
    assert ranking(busy=True, idle=True) == ["idle", "busy"]


def test_the_holder_of_a_stored_response_gets_its_request_while_it_lives():
    assert ranking("busy", busy=False, idle=False) == ["busy"]
    assert ranking("gone", busy=False, idle=False) == ["idle", "busy"]
