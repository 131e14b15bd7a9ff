"""Keep a local Ray on loopback. Two parts of Ray have no setting for that, and are replaced here.

Those are private to Ray, which is why the extra names one minor version. If one has moved, the start fails.
"""

import ipaddress
import logging
import os
import secrets
from typing import Any

ADDRESS = "127.0.0.1"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def set_environment(address: str | None) -> None:
    """Before Ray is imported. `address` is a running cluster's, or None for a local Ray."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None or is_loopback(address.rpartition(":")[0]):
        # Despite its name this holds on Linux. Without it, Ray turns 127.0.0.1 into the address that reaches 8.8.8.8.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    if address is None:
        # Each of these makes replicas listen on every interface.
        for name in ("ENABLE_HA_PROXY", "ENABLE_DIRECT_INGRESS", "THROUGHPUT_OPTIMIZED"):
            os.environ[f"RAY_SERVE_{name}"] = "0"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # ranks that Ray starts would take it for a cluster
        # Ray's ports run code for whoever reaches them, which includes the other users of this machine.
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


def leave_out_api_server() -> None:
    """With no dashboard, all that this process does is usage statistics.

    Even when those are off, it asks the metadata addresses of three clouds which one it runs in.
    """
    from ray._private.node import Node

    replace_private(Node, "start_api_server", lambda *_, **__: None)


def start_local(cpus: int, gpus: int) -> None:
    import ray

    leave_out_api_server()
    ray.init(
        "local",
        _node_ip_address=ADDRESS,
        num_cpus=cpus,
        num_gpus=gpus,
        resources={"TPU": 0},  # Ray asks Google's metadata server about any that it finds
        include_dashboard=False,
        object_store_memory=256 << 20,  # it holds only large requests, and by default takes 30% of memory
        logging_level=logging.ERROR,
    )


def confine_replica() -> None:
    """Call in a deployment's constructor. Serve then opens a gRPC port on every interface, whatever the node's."""
    import ray
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == ADDRESS:
        from ray._common.tls_utils import add_port_to_grpc_server

        replace_private(
            replica, "add_port_to_grpc_server", lambda server, _: add_port_to_grpc_server(server, f"{ADDRESS}:0")
        )


def replace_private(owner: Any, name: str, function: object) -> None:
    getattr(owner, name)  # to add one that Ray never calls would hide the change
    setattr(owner, name, function)
