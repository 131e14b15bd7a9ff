"""Bring an artifact up on a device: choose the limits, load it, test it, and settle the context length."""

import logging
from dataclasses import replace
from functools import partial

from qrun import _devices, _self_test
from qrun._artifact import FP8, Artifact
from qrun._errors import RunError
from qrun._info import size
from qrun._options import Options
from qrun._plan import DRAFT, Plan
from qrun._routes import Replay
from qrun._runner import Runner
from qrun._speculation.budget import MOST_TOKENS
from qrun._speculation.rehearsal import logits_past_wrong_guesses
from qrun._step import Device, Floats, Limits
from qrun._variants import Variant
from qrun._vision.settings import VisionSettings


def start(artifact: Artifact, options: Options) -> tuple[Runner, _self_test.Result]:
    """Return a runner that passed the self-test, and the test's result."""
    if options.max_model_len and options.max_model_len > artifact.context:
        raise RunError(
            f"--max-model-len {options.max_model_len} is more than the context of {artifact.name}. "
            f"Use {artifact.context} or less."
        )
    variant = Variant(fp8=options.kv_cache_dtype != "auto", draft=options.speculate == "mtp")
    if variant.draft and DRAFT not in artifact.plan(artifact.targets[0], artifact.split.sampler, variant).programs:
        raise RunError(
            f"--speculate mtp needs a multi-token head, and {artifact.name} has none. Qwen3-Next, Qwen3.5, Qwen3.6 and "
            "DeepSeek V3 have one, unless their quantizer dropped it. Use --speculate ngram, which needs none."
        )
    vision = artifact.vision_settings()
    device, plan, limits = _open(artifact, options, variant, vision)
    try:
        if limits.guesses and plan.state_bytes and "forks" not in plan.inputs():
            raise RunError(f"{artifact.path} cannot roll its state back. To use --speculate, compile the model again.")
        runner = Runner(device, plan, limits, vision, options.speculate)
        on_gpu = plan.target != "cpu"
        context = _fit_context(options.max_model_len, artifact.context, runner, on_gpu)
        if runner.limits.sequences < limits.sequences:
            logging.getLogger("qrun").warning(
                f"--max-num-seqs is lowered from {limits.sequences} to {runner.limits.sequences}, to leave room for "
                f"the cache: each sequence has {size(sum(plan.state_bytes))} of recurrent state."
            )
        result = _test(artifact, runner, plan, plan.target + FP8 * variant.fp8, vision)
        runner.context = context
        if vision:
            runner.limits = replace(runner.limits, image_tokens=_image_tokens(options, vision, context, on_gpu))
    except BaseException:
        device.close()
        raise
    return runner, result


def _test(
    artifact: Artifact, runner: Runner, plan: Plan, name: str, vision: VisionSettings | None
) -> _self_test.Result:
    device, limits = runner.device, runner.limits

    def rolled_back(tokens: list[int], steps: list[int] | None) -> Floats:
        return logits_past_wrong_guesses(device, runner.cache, limits, tokens) if steps else runner.logits(tokens)

    result = _self_test.run(artifact, name, runner.logits, Replay(device, plan))
    if limits.guesses:
        _self_test.run(artifact, name, rolled_back, Replay(device, plan))
    if vision:
        from qrun._vision import self_test

        self_test.run(artifact, plan.target, device.embed)
        if plan.target != "cpu":
            logits = partial(runner.logits, edit=partial(self_test.beside_an_image, width=vision.width))
            _self_test.run(artifact, name, logits, Replay(device, plan))
    return result


def _open(
    artifact: Artifact, options: Options, variant: Variant, vision: VisionSettings | None
) -> tuple[Device, Plan, Limits]:
    def limits_for(target: str) -> Limits:
        limits = choose_limits(options, artifact.context, target != "cpu", vision)
        if limits.tokens > (options.max_num_batched_tokens or limits.tokens):
            logging.getLogger("qrun").warning(
                f"--max-num-batched-tokens is raised to {limits.tokens}, because a step must hold an image whole."
            )
        return limits

    if artifact.split.ranks > 1:
        from qrun._ranks.leader import Ranks

        ranks = Ranks(artifact, options.device, limits_for, variant)
        return ranks, ranks.plan, ranks.limits
    target, name = _devices.choose(artifact, options.device)
    image, limits = artifact.image(target, 0, variant), limits_for(target)
    return _devices.open_device(image, name, limits), image.plan, limits


def choose_limits(options: Options, model_context: int, on_gpu: bool, vision: VisionSettings | None = None) -> Limits:
    tokens = options.max_num_batched_tokens or max(2048 if on_gpu else 512, options.max_num_seqs or 0)
    sequences = min(options.max_num_seqs or (256 if on_gpu else 64), tokens)
    context = options.max_model_len or model_context
    image_tokens = patches = whole = 0
    if vision:
        from qrun._vision.self_test import TOKENS

        image_tokens = max(_image_tokens(options, vision, context, on_gpu), TOKENS)
        patches = image_tokens * vision.merge**2
        whole = image_tokens * vision.mutual  # tokens that must come in one step
    return Limits(
        tokens=max(tokens, whole + sequences - 1),
        outputs=max(min(max(sequences, 256), tokens), whole),
        sequences=sequences,
        context=max(context, _self_test.TOKENS),  # the self-test is never cut
        memory_fraction=options.gpu_memory_utilization or Limits.memory_fraction,
        threads=options.threads,
        cache_bytes=options.kv_cache_memory_bytes,
        prefix_caching=options.prefix_caching,
        patches=patches,
        image_tokens=image_tokens,
        guesses=0 if options.speculate == "off" else MOST_TOKENS - 1,
    )


def _image_tokens(options: Options, vision: VisionSettings, context: int, on_gpu: bool) -> int:
    """The most for one image. The tower's buffers grow with it, and its time with the square."""
    token_pixels = (vision.patch * vision.merge) ** 2
    if not vision.side:
        usual = min(4096 if on_gpu else 1024, context // 2)
        return max(min(options.max_image_tokens or usual, context, vision.most_pixels // token_pixels), 1)
    if (tokens := vision.side**2 // token_pixels) > (options.max_image_tokens or tokens):
        raise RunError(f"--max-image-tokens is too low: every image takes {tokens} of this model's tokens.")
    return tokens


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
