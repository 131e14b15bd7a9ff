"""`qrun ARTIFACT --ray`: start Ray or join it, deploy, and take it all down at a signal."""

import logging
import os
import re
import shlex
import signal
import socket
import sys
import time
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from typing import Any

import qrun
from qrun._artifact import WHEEL, Artifact
from qrun._devices.cpu_host import available_memory, usable_cores
from qrun._errors import RunError
from qrun._fleet import loopback
from qrun._fleet.spec import Front, Replicas, Spec, make_spec
from qrun._options import Options

REQUIREMENT = "ray[serve]>=2.61,<2.62"
APPLICATION = "qrun"
_CONNECT_SECONDS = 5

log = logging.getLogger("qrun")


def import_ray(address: str | None) -> None:
    loopback.set_environment(address)
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # the lines for requests differ only in their numbers
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    os.environ.setdefault("PYTHONWARNINGS", "ignore:This API is deprecated")  # Ray warns of its own calls
    os.environ.setdefault("RAY_worker_niceness", "0")  # a server would inherit it, and yield to all else on the machine
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # it takes SIGTERM for a crash, and aborts while we drain
    try:
        import ray.serve
    except ImportError as error:
        raise _lacking(f"lacks {error.name or 'a part of it'}") from None
    if not ray.__version__.startswith(re.findall(r">=([\d.]+)", REQUIREMENT)[0] + "."):
        raise _lacking(f"has version {ray.__version__}")
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)


def _lacking(how: str) -> RunError:
    command = shlex.join([sys.executable, "-m", "pip", "install", REQUIREMENT])
    return RunError(f"--ray needs Ray Serve, and this Python {how}. Install it:\n  {command}")


def run(
    artifact: Artifact, options: Options, front: Front, replicas: Replicas, listener: socket.socket, address: str | None
) -> None:
    """`listener` holds the port until Ray's proxy takes it."""
    import ray
    from ray import serve

    from qrun._fleet.application import application

    if address is None:
        spec = _local_spec(artifact, options, front, replicas)
    else:
        spec = make_spec(artifact, options, front, replicas)
    host, port = listener.getsockname()[:2]
    signals = _Signals()
    serving = False
    try:
        _connect(spec, address)
        listener.close()
        serve.start(http_options={"host": host, "port": port}, logging_config={"log_level": "WARNING"})
        serving = True
        signals.interrupting()
        _deploy(application(spec, _runtime_env(artifact)))
        log.info(
            f"{front.served_name or artifact.name} runs on Ray with --replicas {replicas}.\n"
            f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}"
        )
        while APPLICATION in serve.status().applications:
            time.sleep(1)
        raise RunError("The application was deleted from Ray.")
    except _Stopped:
        pass
    finally:
        signals.hold()
        with suppress(_Stopped), redirect_stdout(None):  # there Ray reports the end of Serve's controller as a fault
            # A local Ray ends everything with it. In a cluster, only Serve can end the replicas.
            if serving and (address or signal.SIGINT not in signals.received):
                log.info("Finishing open requests.")
                if address:
                    serve.shutdown()
                else:
                    signals.interrupting(signal.SIGINT)
                    serve.delete(APPLICATION)
        signals.hold()
        ray.shutdown()


class _Stopped(BaseException):
    pass


class _Signals:
    """Ray cannot be interrupted while it starts or stops without leaving processes behind."""

    def __init__(self) -> None:
        self.received: set[int] = set()
        self._interrupting: set[int] = set()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._note)

    def hold(self) -> None:
        self._interrupting = set()

    def interrupting(self, *numbers: int) -> None:
        self._interrupting = set(numbers or (signal.SIGINT, signal.SIGTERM))
        if self.received & self._interrupting:
            raise _Stopped

    def _note(self, number: int, _: object) -> None:
        self.received.add(number)
        if number in self._interrupting:
            self._interrupting = set()
            raise _Stopped


def _local_spec(artifact: Artifact, options: Options, front: Front, replicas: Replicas) -> Spec:
    """Shares this machine out, and refuses what Ray would wait for for ever."""
    spec = make_spec(artifact, options, front, replicas)
    if spec.on_gpu:
        present, needed = _gpus(), replicas.fewest * spec.ranks
        if present >= needed:
            return spec
        if present or options.device or "cpu" not in artifact.targets:
            raise RunError(
                f"--replicas {replicas} needs {needed} GPU{'s' * (needed > 1)}, and this machine has {present}. "
                "Ask for fewer, or join a cluster with --ray-address."
            )
    options = replace(
        options,
        device="cpu",
        threads=options.threads or max(usable_cores() // replicas.most, 1),  # its ranks divide them
        kv_cache_memory_bytes=options.kv_cache_memory_bytes
        or int(0.8 * available_memory() / replicas.most / spec.ranks),
    )
    return make_spec(artifact, options, front, replicas)


def _gpus() -> int:
    from qrun._devices import cuda_driver

    return len(cuda_driver.capabilities())


def _connect(spec: Spec, address: str | None) -> None:
    import ray

    # Ray's handler would take the place of ours, and exit with Ray half started.
    loopback.replace_private(ray._private.utils, "set_sigterm_handler", lambda _: None)
    if address is None:
        cpus = int(spec.rank_resources["CPU"]) * spec.ranks * spec.replicas.most
        return loopback.start_local(cpus, _gpus() if spec.on_gpu else 0)
    try:
        if address != "auto":  # Ray would try a wrong one for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise RunError(f"Cannot join Ray at {address}: {error}") from None
    if any(actor["namespace"] == "serve" for actor in ray.util.list_named_actors(all_namespaces=True)):
        raise RunError(
            f"Ray Serve already runs at {address}, with its own host and port. "
            "Add qrun.fleet:build to its config, or end it with `serve shutdown`."
        )
    for kind, each in spec.rank_resources.items():
        if (has := ray.cluster_resources().get(kind, 0)) < (needed := each * spec.ranks * spec.replicas.fewest):
            log.warning(f"The replicas need {needed:g} {kind}s, and the cluster has {has:g}. Waiting for it to grow.")


def _runtime_env(artifact: Artifact) -> dict[str, Any] | None:
    """Under `python ARTIFACT` qrun is only in our memory, so workers import the same wheel from the folder."""
    if qrun.__spec__ and qrun.__spec__.has_location:
        return None
    paths = [str((artifact.path / WHEEL).absolute()), os.environ.get("PYTHONPATH")]
    return {"env_vars": {"PYTHONPATH": os.pathsep.join(filter(None, paths))}}


def _deploy(application: Any) -> None:
    from ray import serve

    from qrun._fleet.replica import FAULT_END, FAULT_START

    # serve.run would wait for every retry, and then not say why they failed.
    serve.run_many([serve.RunTarget(application, name=APPLICATION)], wait_for_applications_running=False)
    while (status := serve.status().applications.get(APPLICATION)) and status.status != "RUNNING":
        said = "\n".join([status.message, *(each.message for each in status.deployments.values())]).strip()
        ours = re.search(f"RunError: {FAULT_START}(.*?){FAULT_END}", said, re.DOTALL)
        if ours or status.status == "DEPLOY_FAILED":
            raise RunError(f"A replica could not start. {ours[1] if ours else said}")
        time.sleep(0.2)
