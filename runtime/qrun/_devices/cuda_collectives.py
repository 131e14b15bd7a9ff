"""A GPU's side of its plan's collectives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qrun._devices.cuda_driver import Driver
from qrun._plan import RECEIVE, SEND
from qrun._ranks.links import Links

if TYPE_CHECKING:
    from qrun._devices.nccl import Nccl


class Transfer(NamedTuple):
    kind: str
    address: int
    size: int
    ranks: Sequence[int]


class Collectives:
    def __init__(self, driver: Driver, peers: Links | Nccl) -> None:
        self._driver, self._peers = driver, peers
        self.in_graphs = not isinstance(peers, Links)  # through the host, each one waits for the GPU

    def run(self, transfers: Sequence[Transfer]) -> None:
        driver = self._driver
        if not isinstance(self._peers, Links):
            self._peers.queue(transfers, driver.stream)
            return
        for kind, address, size, ranks in transfers:
            data = np.empty(size, np.uint8)
            if kind != RECEIVE:
                driver.download(data, address)
                driver.wait()
            self._peers.run(kind, data, ranks)
            if kind != SEND:
                driver.upload(address, data)  # memory that is not pinned has been read when this returns
