"""The life of a rank's process: it opens its device, and then does as the leader says."""

from __future__ import annotations

import gc
import os
import select
import signal
import socket
import threading
import time
import traceback
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from qrun._artifact import Artifact
from qrun._errors import RunError
from qrun._ranks import wire
from qrun._ranks.processes import KEY_VARIABLE

if TYPE_CHECKING:
    from qrun._step import Device

_STALL_SECONDS = 300  # for the ranks to find each other, and for one step on GPUs
_GRACE_SECONDS = 5  # for the leader to see for itself which rank was lost


class _Leader:
    """The connection, and a thread that minds it while this one may be stuck in a collective."""

    def __init__(self, given: socket.socket, parent: int) -> None:
        self.limit: float | None = None  # on the time for one command
        self.host: str | None = None
        self._connection: socket.socket | None = None
        self._parent, self._sending, self._commands, self._busy = parent, threading.Lock(), 0, False
        threading.Thread(target=self._watch, daemon=True).start()
        if given.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            with given as listener:
                given = wire.accept(listener, os.environ.pop(KEY_VARIABLE))
            self.host = given.getsockname()[0]
        self._connection = given

    def next(self) -> Any:
        assert self._connection
        self._busy = False
        try:
            command = wire.receive(self._connection)
        except OSError:
            os._exit(0)
        self._commands, self._busy = self._commands + 1, True
        return command

    def tell(self, message: object) -> None:
        assert self._connection
        with self._sending, suppress(OSError):  # its hanging up is noticed elsewhere
            self._connection.sendall(wire.frame(message))

    def fail(self, message: str) -> NoReturn:
        self.tell(wire.Failed(message))
        os._exit(1)

    def _watch(self) -> NoReturn:
        hang_up, seen, beats = select.poll(), 0, 0
        while os.getppid() == self._parent:
            if self._connection:
                hang_up.register(self._connection, select.POLLRDHUP)
            if hang_up.poll(1000 * wire.BEAT_SECONDS):
                break
            beats = beats + 1 if self._busy and seen == self._commands else 0
            seen = self._commands
            if beats and self.limit and beats * wire.BEAT_SECONDS > self.limit:
                self.fail(f"It has waited {self.limit} s for its GPU or for other ranks. NCCL_DEBUG=INFO may say why.")
            if beats:
                self.tell(wire.Busy())
        os._exit(0)


def main(descriptor: int, parent: int) -> NoReturn:
    leader = _Leader(socket.socket(fileno=descriptor), parent)
    try:
        _serve(leader, _open(leader))
    except OSError as error:
        if isinstance(error, ConnectionError):
            time.sleep(_GRACE_SECONDS)
            leader.fail(f"It lost its link to another rank: {error}.")
        leader.fail(str(error))
    except RunError as error:
        leader.fail(str(error))
    except MemoryError:
        leader.fail("Memory ran out. Lower --max-model-len or --max-num-seqs.")
    except Exception as error:
        traceback.print_exc()
        leader.fail(repr(error))


def _open(leader: _Leader) -> Device:
    from qrun import _devices
    from qrun._ranks.links import Links

    invited: wire.Invitation = leader.next()
    if invited.stop_with:  # it may have streams to finish
        signal.signal(signal.SIGTERM, lambda number, _: os.kill(invited.stop_with, number))
    artifact, rank = Artifact(invited.artifact), invited.rank
    if artifact.manifest.get("sha256") != invited.sha256:
        raise RunError(f"{artifact.path} on {socket.gethostname()} is not the artifact that the leader opened.")
    target, name = (
        (invited.target, str(invited.device)) if invited.target else _devices.choose(artifact, invited.device)
    )
    image, ids, nccl = artifact.image(target, rank, invited.variant), {}, None
    if name != "cpu" and invited.nccl:
        from qrun._devices.nccl import Nccl

        nccl = Nccl(artifact.split, rank)
        ids = nccl.found()
    with wire.listen(leader.host) as listener:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "") if name != "cpu" else ""
        leader.tell(wire.Placed(target, f"{socket.gethostname()} {name} {visible}", wire.address_of(listener), ids))
        placed, limits = leader.next()
        leader.limit = _STALL_SECONDS
        if nccl:
            nccl.join(_devices.gpu_index(name) or 0, {key: id for each in placed for key, id in each.nccl_ids.items()})
        peers = nccl or Links(image.plan, listener, [each.address for each in placed], invited.key)
    leader.limit = None  # weights may come from a slow disk
    device = _devices.open_device(image, name, limits, peers)
    leader.limit = None if name == "cpu" else _STALL_SECONDS
    leader.tell(wire.Opened(device.description, device.pages, device.window_pages, device.seats, device.overlaps))
    return device


def _serve(leader: _Leader, device: Device) -> NoReturn:
    """A command is a method of the device and its arguments. Each is answered, except `submit`."""
    gc.freeze()
    while True:
        method, *arguments = leader.next()
        result = getattr(device, method)(*arguments)
        if method != "submit":
            leader.tell((result, device.logprobs()) if method == "collect" else result)
