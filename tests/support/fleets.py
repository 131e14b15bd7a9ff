"""Run fleets on loopback, and look at their processes. Run as a program, this is a Ray cluster of logical nodes."""

import ipaddress
import os
import signal
import sys
import tempfile
import time
from collections import namedtuple
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from support.serving import QRUN, Server

PATIENCE = 180  # seconds; Ray starts a dozen processes, perhaps on a busy machine
ENDLESS = {"max_tokens": 100_000, "stream": True, "extra_body": {"ignore_eos": True}}
Process = namedtuple("Process", "pid parent command")


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.2)
    return result


class Fleet(Server):
    """A command in a session of its own. Ray's workers leave its process group, but not that."""

    def __init__(self, artifact, *flags, command=QRUN, environment=None, ready="Serving on http://127.0.0.1:"):
        self._ray_folder = tempfile.TemporaryDirectory()  # pytest's paths are too long for Ray's Unix sockets
        self.environment = (
            os.environ | {"RAY_TMPDIR": self._ray_folder.name, "RAY_worker_niceness": "0"} | (environment or {})
        )
        super().__init__(artifact, *flags, command=command, wait=False, environment=self.environment)
        try:
            if ready:
                eventually(lambda: ready in self.log or self.process.poll() is not None)
                assert self.process.poll() is None, self.log
                self.port = int(self.log.partition(ready)[2].split()[0])
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        while left := self.members():
            for each in left:
                with suppress(ProcessLookupError):
                    os.kill(each.pid, signal.SIGKILL)
        super().__exit__()
        self._ray_folder.cleanup()

    def members(self):
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                state, parent, _, session = (folder / "stat").read_text().rpartition(")")[2].split()[:4]
                if int(session) == self.process.pid and state != "Z":
                    command = (folder / "cmdline").read_text(errors="replace").replace("\0", " ")
                    found.append(Process(int(folder.name), int(parent), command))
        return found

    def pids(self):
        return {each.pid for each in self.members()}

    def servers(self):
        """Each replica's server, whose parent is the replica's actor."""
        both = {each.pid: each for each in self.members() if "qrun._fleet.child" in each.command}
        return [each for each in both.values() if each.parent not in both]

    def engines(self):
        servers = {each.pid for each in self.servers()}
        return [each for each in self.members() if each.parent in servers]

    def metric(self, name):
        """Its value in each replica that is serving."""
        with closing(self.send("/metrics")) as connection:
            response = connection.getresponse()
            families = text_string_to_metric_families(response.read().decode() if response.status == 200 else "")
        samples = (sample for family in families for sample in family.samples)
        return {each.labels["replica"]: each.value for each in samples if each.name == f"vllm:{name}"}

    def running(self):
        return self.metric("num_requests_running")

    def addresses(self):
        """Both ends of every TCP and UDP socket that its processes hold. A listener has one."""
        links = set()
        for pid in self.pids():
            with suppress(OSError):
                for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                    with suppress(OSError):
                        links.add(os.readlink(descriptor))
        tables = [Path("/proc/net", name) for name in ("tcp", "tcp6", "udp", "udp6")]
        rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
        ends = [end.split(":") for row in rows if f"socket:[{row[9]}]" in links for end in row[1:3]]
        return [_address(host) for host, port in ends if int(port, 16)]


def _address(digits):
    words = (int(digits[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(digits), 8))
    address = ipaddress.ip_address(b"".join(words))
    return getattr(address, "ipv4_mapped", None) or address


@contextmanager
def paused(processes):
    """A stopped engine keeps requests open for as long as a test needs, and uses no core."""
    for each in processes:
        os.kill(each.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for each in processes:
            with suppress(ProcessLookupError):
                os.kill(each.pid, signal.SIGCONT)


def _cluster(nodes):
    from qrun._fleet import loopback

    loopback.set_environment(None)
    loopback.leave_out_api_server()
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for _ in range(nodes):
        cluster.add_node(node_ip_address=loopback.ADDRESS, num_cpus=1, resources={"TPU": 0}, include_dashboard=False)
    print(f"Ray is at {cluster.address}", file=sys.stderr, flush=True)
    signal.pause()


if __name__ == "__main__":
    _cluster(int(sys.argv[1]))
