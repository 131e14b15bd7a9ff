"""The Ray Serve application: a gateway in front of the replicas."""

from typing import Any

from ray import serve

from qrun._fleet.gateway import Gateway
from qrun._fleet.replica import Replica
from qrun._fleet.router import PrefixRouter
from qrun._fleet.spec import Spec
from qrun._server.lifetime import DRAIN_SECONDS
from qrun._server.routes import LONGEST_QUEUE

_BOTH: dict[str, Any] = {
    "graceful_shutdown_timeout_s": DRAIN_SECONDS,
    "graceful_shutdown_wait_loop_s": 0.2,
    "health_check_period_s": 1,
    "logging_config": {"enable_access_log": False, "log_level": "WARNING"},  # each server logs its own requests
}


def application(spec: Spec, runtime_env: dict[str, Any] | None = None) -> serve.Application:
    # Beyond what a server queues, so that it is the one to refuse, and a health probe never waits for a place.
    most_requests = 2 * (spec.sequences + LONGEST_QUEUE)
    actor: dict[str, Any] = {"num_cpus": 0} | ({"runtime_env": runtime_env} if runtime_env else {})
    replicas = serve.deployment(
        Replica,
        name="replica",
        max_ongoing_requests=most_requests,
        max_queued_requests=LONGEST_QUEUE,
        max_constructor_retry_count=2,
        request_router_config={"request_router_class": PrefixRouter},
        **_count(spec),
        **_placement(spec, actor),
        **_BOTH,
    )
    gateway = serve.deployment(
        Gateway,
        name="gateway",
        max_ongoing_requests=most_requests * spec.replicas.most,
        ray_actor_options=actor,
        **_BOTH,
    )
    return gateway.bind(replicas.bind(spec), spec.front, spec.takes_images)


def _count(spec: Spec) -> dict[str, Any]:
    fewest, most = spec.replicas
    if fewest == most:
        return {"num_replicas": most}
    return {
        "autoscaling_config": {
            "min_replicas": fewest,
            "max_replicas": most,
            # Half a batch leaves room for what comes while another replica loads.
            "target_ongoing_requests": max(spec.sequences / 2, 1),
            "metrics_interval_s": 1,
            "look_back_period_s": 10,
            "upscale_delay_s": 5,
            "downscale_delay_s": 300,
        }
    }


def _placement(spec: Spec, actor: dict[str, Any]) -> dict[str, Any]:
    needs = spec.rank_resources
    if spec.ranks == 1:
        return {"ray_actor_options": actor | {"num_cpus": needs["CPU"], "num_gpus": needs.get("GPU", 0)}}
    return {
        "ray_actor_options": actor,
        "placement_group_bundles": [needs] * spec.ranks,
        "placement_group_strategy": "PACK",
    }
