"""The choice of a replica, as Ray Serve's request router. Ray's own prefix router needs the `llm` extra."""

import time
from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from qrun._fleet.prefixes import Affinity

_SEND_SECONDS = 10  # Ray says nothing of a request that is cancelled between the choice and the sending
_INSIST_SECONDS = 2  # Ray passes over a replica that takes 0.1 s to answer a probe, which is not worth a cache


class PrefixRouter(RequestRouter):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._affinity = Affinity()
        # Ray's own counts will not do: they miss a burst until it has been sent, and can be stale for seconds.
        self._chosen: dict[str, tuple[str, float]] = {}  # by request: its replica, and when to give up on it

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Ray asks again without yielding to its loop
        ask, request = pending_request.args[0], pending_request.metadata.internal_request_id
        replicas = {each.replica_id.unique_id: each for each in candidate_replicas}
        self._affinity.keep_only(list(replicas))
        now = time.monotonic()
        self._chosen = {key: entry for key, entry in self._chosen.items() if key != request and entry[1] > now}
        own = Counter(name for name, _ in self._chosen.values())
        loads = {name: own[name] for name in replicas if name not in ask.avoid}
        if not loads:
            return []
        best = self._affinity.choose(ask.marks, loads)
        self._affinity.note(best, ask.marks)
        self._chosen[request] = best, now + _SEND_SECONDS
        if time.time() - pending_request.created_at < _INSIST_SECONDS:
            return [[replicas[best]]]
        return [[replicas[best]], [replicas[name] for name in loads if name != best]]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._affinity.note(replica_id.unique_id, pending_request.args[0].marks)
        if (request := pending_request.metadata.internal_request_id) in self._chosen:  # unless it has ended already
            self._chosen[request] = replica_id.unique_id, float("inf")

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._chosen.pop(internal_request_id, None)
