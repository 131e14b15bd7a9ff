"""Collectives on host memory, over sockets: for the cpu target, and for GPUs that do without NCCL."""

import socket
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from qrun._plan import COLLECTIVES, RECEIVE, SEND, SUM, Plan
from qrun._ranks import wire

Bytes = NDArray[np.uint8]


class Links:
    """A sum goes through its first rank, in the order of the ranks, so that all get the same bits."""

    def __init__(self, plan: Plan, listener: socket.socket, addresses: Sequence[wire.Address], key: str) -> None:
        self._rank = rank = plan.rank
        peers = set()
        for launch in (each for program in plan.programs.values() for each in program if each.kernel in COLLECTIVES):
            ranks = [int(argument.value) for argument in launch.arguments[2:]]
            peers.update(ranks[1:] if launch.kernel == SUM and ranks[0] == rank else ranks[:1])
        self._peers: dict[int, socket.socket] = {}
        for peer in sorted(each for each in peers if each < rank):  # rank 0 calls nobody, so there is no deadlock
            self._peers[peer] = wire.connect(addresses[peer], key)
            self._peers[peer].sendall(wire.frame(rank))
        while len(self._peers) < len(peers):
            caller = wire.accept(listener, key)
            self._peers[wire.receive(caller)] = caller

    def run(self, kind: str, data: Bytes, ranks: Sequence[int]) -> None:
        """Raises OSError if a peer is lost."""
        if kind == SEND:
            self._peers[ranks[0]].sendall(data.data)
        elif kind == RECEIVE:
            wire.fill(self._peers[ranks[0]], data.data)
        elif self._rank != ranks[0]:
            self.run(SEND, data, ranks)
            self.run(RECEIVE, data, ranks)
        else:
            total, theirs = data.view(np.float32), np.empty_like(data)
            for peer in ranks[1:]:
                self.run(RECEIVE, theirs, [peer])
                with np.errstate(all="ignore"):  # the sampler reports what is not finite
                    total += theirs.view(np.float32)
            for peer in ranks[1:]:
                self.run(SEND, data, [peer])
