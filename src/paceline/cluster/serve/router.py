"""Ray Serve's request router for our replicas. It runs in the front's process.

Ray copies this module's classes by value, so whatever they share with the front lives elsewhere.
"""

import random
import weakref
from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from paceline.cluster.serve.roster import Address, publish
from paceline.scheduling.routing import Marks, Memory, ranked


class AffinityRouter(RequestRouter):
    """It counts open requests itself: Ray's count lags, and would send a burst all one way."""

    def initialize_state(self, **_: Any) -> None:
        self._memories: dict[str, Memory] = {}
        self._unsent: dict[str, str] = {}  # by request: the replica that was chosen for it
        self._sent: dict[str, str] = {}

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        request_id, marks = pending_request.metadata.internal_request_id, _marks(pending_request)
        self._unsent.pop(request_id, None)
        loads = Counter([*self._unsent.values(), *self._sent.values()])
        # A replica that fails every request at once looks idle, and would attract them all.
        healthy = [
            each for each in candidate_replicas if not each.routing_stats.get("is_unhealthy")
        ]
        # Only its holder can go on from a stored response. If that is gone, any other says so.
        holder = [
            each
            for each in candidate_replicas
            if each.replica_id.unique_id in pending_request.args[1:]
        ]
        usable = holder or healthy or candidate_replicas
        shuffled = random.sample(usable, len(usable))  # to break ties
        replicas = {replica.replica_id.unique_id: replica for replica in shuffled}
        names = ranked(
            {name: loads[name] for name in replicas},
            {name: self._memories[name].saved_tokens(marks) for name in replicas},
            min(replica.replica_metadata["queue_limit"] for replica in shuffled),
        )
        self._memories[names[0]].add(marks)  # now, since the same text may be right behind
        self._unsent[request_id] = names[0]
        weakref.finalize(pending_request, self._unsent.pop, request_id, None)  # if it is cancelled
        return [[replicas[name]] for name in names]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: object
    ) -> None:
        request_id = pending_request.metadata.internal_request_id
        if self._unsent.pop(request_id, None) and replica_id.unique_id in self._memories:
            self._sent[request_id] = replica_id.unique_id
            self._memories[replica_id.unique_id].add(_marks(pending_request))

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._unsent.pop(internal_request_id, None)
        self._sent.pop(internal_request_id, None)

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._publish_replicas()

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        super().on_replica_actor_died(replica_id)
        self._publish_replicas()

    def _publish_replicas(self) -> None:
        told = {key.unique_id: each.replica_metadata for key, each in self.curr_replicas.items()}
        self._memories = {
            name: self._memories.get(name) or Memory(facts["cache_blocks"])
            for name, facts in told.items()
        }
        publish(self.app_name, [Address(**facts["address"]) for facts in told.values()])


def _marks(request: PendingRequest) -> Marks:
    return request.args[0] if request.args else []
