"""Bring an artifact up on a device: choose the limits, load it, test it, and settle the context length."""

import logging

from qrun import _devices, _self_test
from qrun._artifact import Artifact
from qrun._errors import RunError
from qrun._info import size
from qrun._options import Options
from qrun._plan import Plan
from qrun._routes import Replay
from qrun._runner import Runner
from qrun._step import Device, Limits


def start(artifact: Artifact, options: Options) -> tuple[Runner, _self_test.Result]:
    """Return a runner that passed the self-test, and the test's result."""
    if options.max_model_len and options.max_model_len > artifact.context:
        raise RunError(
            f"--max-model-len {options.max_model_len} is more than the context of {artifact.name}. "
            f"Use {artifact.context} or less."
        )
    device, plan, limits = _open(artifact, options)
    try:
        runner = Runner(device, plan, limits)
        context = _fit_context(options.max_model_len, artifact.context, runner, on_gpu=plan.target != "cpu")
        if runner.limits.sequences < limits.sequences:
            logging.getLogger("qrun").warning(
                f"--max-num-seqs is lowered from {limits.sequences} to {runner.limits.sequences}, to leave room for "
                f"the cache: each sequence has {size(sum(plan.state_bytes))} of recurrent state."
            )
        result = _self_test.run(artifact, plan.target, runner.logits, Replay(device, plan))
        runner.context = context
    except BaseException:
        device.close()
        raise
    return runner, result


def _open(artifact: Artifact, options: Options) -> tuple[Device, Plan, Limits]:
    def limits_for(target: str) -> Limits:
        return choose_limits(options, artifact.context, on_gpu=target != "cpu")

    if artifact.split.ranks > 1:
        from qrun._ranks.leader import Ranks

        ranks = Ranks(artifact, options.device, limits_for)
        return ranks, ranks.plan, ranks.limits
    target, name = _devices.choose(artifact, options.device)
    image, limits = artifact.image(target), limits_for(target)
    return _devices.open_device(image, name, limits), image.plan, limits


def choose_limits(options: Options, model_context: int, on_gpu: bool) -> Limits:
    tokens = options.max_num_batched_tokens or max(2048 if on_gpu else 512, options.max_num_seqs or 0)
    sequences = min(options.max_num_seqs or (256 if on_gpu else 64), tokens)
    return Limits(
        tokens=tokens,
        outputs=min(max(sequences, 256), tokens),
        sequences=sequences,
        context=max(options.max_model_len or model_context, _self_test.TOKENS),  # the self-test is never cut
        memory_fraction=options.gpu_memory_utilization or Limits.memory_fraction,
        threads=options.threads,
        cache_bytes=options.kv_cache_memory_bytes,
        prefix_caching=options.prefix_caching,
    )


def _fit_context(asked: int | None, model_context: int, runner: Runner, on_gpu: bool) -> int:
    capacity = runner.capacity
    more = "raise --gpu-memory-utilization or free some of the GPU's memory" if on_gpu else "free some memory"
    if runner.limits.cache_bytes:
        more = "raise --kv-cache-memory-bytes"
    if runner.cache.seats and runner.limits.sequences > 1:
        more = f"set --max-num-seqs below {runner.limits.sequences}, {more}"
    if capacity < _self_test.TOKENS:
        raise RunError(f"After the weights, memory is left for a cache of only {capacity} tokens. To start, {more}.")
    if asked and asked > capacity:
        raise RunError(
            f"--max-model-len {asked} does not fit: the cache holds a sequence of {capacity} tokens. "
            f"Use --max-model-len {capacity} or less, or {more}."
        )
    if not asked and model_context > capacity:
        logging.getLogger("qrun").warning(
            f"The context is lowered from the model's {model_context} tokens to the {capacity} that the cache holds."
        )
    return asked or min(model_context, capacity)
