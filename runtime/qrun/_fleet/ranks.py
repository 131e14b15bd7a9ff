"""The ranks of a split artifact: an actor in each bundle of the replica's placement group, on whichever host."""

import asyncio
import secrets
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from qrun._errors import RunError
from qrun._fleet.spec import Spec


class _Rank:
    """Ray ends this actor with the replica that made it, and the rank's process ends with the actor."""

    def listen(self, key: str) -> tuple[str, str]:
        from qrun._ranks.processes import listening

        self._listening = listening(ray.util.get_node_ip_address(), key)
        return ray.get_runtime_context().get_node_id(), self._listening.address

    def ping(self) -> None:
        pass


class Ranks:
    def __init__(self, spec: Spec) -> None:
        self._tp = spec.tp
        self._actors: list[Any] = []
        needs, group = spec.rank_resources, ray.util.get_current_placement_group()
        if spec.ranks > 1:
            assert group, "a config has taken the replica's placement group away"
            actor: Any = ray.remote(num_cpus=needs["CPU"], num_gpus=needs.get("GPU", 0))(_Rank)
            for bundle in range(spec.ranks):
                place = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=bundle)
                self._actors.append(actor.options(scheduling_strategy=place).remote())

    async def environment(self) -> dict[str, str]:
        """Starts the ranks, and returns what tells a server to use them."""
        if not self._actors:
            return {}
        key = secrets.token_hex(32)
        try:
            places = await asyncio.gather(*(actor.listen.remote(key) for actor in self._actors))
        except RayError as error:
            raise RunError(f"A rank could not start: {error}") from None
        return {"QRUN_RANKS": ",".join(in_rank_order(places, self._tp)), "QRUN_RANK_KEY": key}

    async def check(self) -> None:
        """A host that loses power closes no connection, so the server may be slower to notice than Ray is."""
        await asyncio.gather(*(actor.ping.remote() for actor in self._actors))

    def end(self) -> None:
        for actor in self._actors:
            ray.kill(actor)


def in_rank_order(places: Sequence[tuple[str, str]], tp: int) -> list[str]:
    """Ray packs bundles in no order. Sorts (node, address) pairs so that most runs of `tp` are on one node."""
    by_node: dict[str, list[str]] = {}
    for node, address in places:
        by_node.setdefault(node, []).append(address)
    whole, rest = [], []
    for addresses in by_node.values():
        cut = len(addresses) - len(addresses) % tp
        whole += addresses[:cut]
        rest += addresses[cut:]
    return whole + rest
