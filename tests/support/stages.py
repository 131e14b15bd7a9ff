"""The stages as their docstrings define them, in float64, with equal edges sharing storage."""

import math
import queue
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from qcompile import _stages


def whole(matrix):
    return matrix.read(0, matrix.rows).weights().astype(np.float64)


def rms_norm(x, weight, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def activate(activation, gate, up):
    if activation == "silu":
        return gate * sigmoid(gate) * up
    if activation == "gelu_tanh":
        return gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up
    gate = np.minimum(gate, activation.limit)
    return gate * sigmoid(activation.slope * gate) * (up.clip(-activation.limit, activation.limit) + 1)


def gate_runs(activation, y, width):
    runs = y.reshape(*y.shape[:-1], -1, 2, _stages.GATE_RUN)
    return activate(activation, runs[..., 0, :], runs[..., 1, :]).reshape(*y.shape[:-1], -1)[..., :width]


def turns(count, frequencies, gain):
    return gain * np.exp(1j * np.arange(count)[:, None, None] * frequencies.astype(np.float64))


def attend(stage, source, long_rope):
    heads = source.reshape(len(source), -1, stage.head_size)
    query, key, value, gate = np.split(heads, stage.heads + stage.kv_heads * np.arange(3), axis=1)
    half = len(stage.frequencies)
    factors = turns(len(source), stage.long_frequencies if long_rope else stage.frequencies, stage.gain)

    def prepared(x, scaling):
        x = x if scaling is None else rms_norm(x, scaling.weight, scaling.epsilon)
        return np.concatenate([(x[..., :half] + 1j * x[..., half : 2 * half]) * factors, x[..., 2 * half :]], axis=-1)

    query, key = prepared(query, stage.query_scaling), prepared(key, stage.key_scaling)
    result = np.empty((len(source), stage.heads, stage.head_size))
    for token, head in np.ndindex(result.shape[:2]):
        group = head * stage.kv_heads // stage.heads
        seen = slice(max(token + 1 - stage.window, 0) if stage.window else 0, token + 1)
        scores = (key[seen, group] @ query[token, head].conj()).real * stage.scale
        weights = np.exp(stage.cap * np.tanh(scores / stage.cap) if stage.cap else scores)
        sink = 0 if stage.sinks is None else np.exp(stage.sinks[head])
        result[token, head] = weights @ value[seen, group] / (weights.sum() + sink)
    return (result * sigmoid(gate) if stage.gated else result).reshape(len(source), -1)


def attend_latent(latent, source):
    """In the absorbed form."""
    count, factors = len(source), turns(len(source), latent.frequencies, latent.gain)
    query, compressed, key = np.split(source, [-latent.rank - latent.turned, -latent.turned], axis=1)
    plain, turned = np.split(query.reshape(count, latent.heads, -1), [latent.plain], axis=2)
    turned, key = ((x[..., ::2] + 1j * x[..., 1::2]) * factors for x in (turned, key[:, None]))
    cache = rms_norm(compressed, latent.norm, latent.epsilon)
    absorbed = np.einsum("hrp,thp->thr", whole(latent.key_up).reshape(latent.heads, latent.rank, -1), plain)
    scores = (absorbed @ cache.T + (turned @ key[:, 0].conj().T).real) * latent.scale
    weights = np.exp(scores) * np.tri(count)[:, None]
    mixed = weights @ cache / weights.sum(-1, keepdims=True)
    return np.einsum("hvr,thr->thv", whole(latent.value_up).reshape(latent.heads, -1, latent.rank), mixed)


def recur(rule, source):
    heads, keys = rule.value_heads, rule.key_heads * rule.key_size
    mixed, gate, beta, decay = np.split(source, [len(rule.convolution), -2 * heads, -heads], axis=1)
    convolved = [np.convolve(x, taps[::-1])[: len(x)] for x, taps in zip(mixed.T, rule.convolution, strict=True)]
    mixed = activate("silu", np.array(convolved).T, 1)
    query, key = (mixed[:, at : at + keys].reshape(len(mixed), rule.key_heads, -1) for at in (0, keys))
    query, key = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (query, key))
    value = mixed[:, 2 * keys :].reshape(len(mixed), heads, -1)
    result = np.empty_like(value)
    for head in range(heads):
        shared = head % rule.key_heads if rule.tiled else head * rule.key_heads // heads
        state = np.zeros((rule.key_size, rule.value_size))
        for t, k in enumerate(key[:, shared]):
            state *= np.exp(-rule.rates[head] * np.logaddexp(0, decay[t, head] + rule.decay_bias[head]))
            state += np.outer(k, sigmoid(beta[t, head]) * (value[t, head] - k @ state))
            result[t, head] = query[t, shared] @ state / rule.key_size**0.5
    return activate("silu", gate, rms_norm(result, rule.norm, rule.epsilon).reshape(gate.shape))


def route(routing, logits):
    scores = np.exp(logits) / np.exp(logits).sum() if routing.score == "softmax" else sigmoid(logits)
    merits = scores + (0 if routing.bias is None else routing.bias)
    groups = np.arange(len(logits)).reshape(routing.groups, -1)
    kept = sorted(groups, key=lambda group: -np.sort(merits[group])[-routing.group_best :].sum())[: routing.kept_groups]
    chosen = sorted(np.concatenate(kept), key=lambda expert: -merits[expert])[: routing.chosen]
    return chosen, scores[chosen] * routing.scale / (scores[chosen].sum() if routing.normalize else 1)


def mix(stage, source, logits):
    weights = {bank: whole(bank.weight) for bank in stage.first + stage.down}

    def project(banks, expert, x):
        parts = []
        for bank in sorted((bank for bank in banks if expert in bank.experts), key=lambda bank: bank.column):
            place = bank.experts.index(expert)
            rows = slice(place * bank.stride, place * bank.stride + bank.rows)
            y = weights[bank][rows] @ (x if bank.orders is None else x[bank.orders[place]]) * bank.gains.products
            assert bank.column == sum(map(len, parts))
            parts.append(y if bank.bias is None else y + bank.bias[rows])
        return np.concatenate(parts)

    result = np.zeros((len(source), stage.output.width))
    for token, x in enumerate(source):
        for expert, weight in zip(*route(stage.routing, logits[token, : stage.count]), strict=True):
            y = project(stage.first, expert, x)
            if stage.first[0].epilogue == "gate":
                inner = gate_runs(stage.activation, y, stage.inner.width)
            else:
                inner = activate(stage.activation, *np.split(y, 2))
            result[token] += weight * project(stage.down, expert, inner * stage.first[0].gains.gated)
    return result


class Patches(NamedTuple):
    pixels: np.ndarray
    places: np.ndarray
    tokens: int


def see(stage, source, image):
    """The result of one of a tower's own stages, or for a PlaceStage what it adds."""
    match stage:
        case _stages.PixelsStage():
            return image.pixels
        case _stages.PlaceStage():
            side = len(stage.table)
            at = image.places[:, :2] * (side - 1) / np.maximum(image.places[:, 2:] - 1, 1)
            rows, columns = np.maximum(1 - np.abs(at.T[..., None] - np.arange(side)), 0)
            return np.einsum("pr,pc,rcw->pw", rows, columns, stage.table)
        case _stages.LayerNormStage():
            centred = source - source.mean(-1, keepdims=True)
            return rms_norm(centred, stage.scaling.weight, stage.scaling.epsilon) + stage.bias
        case _stages.PatchAttendStage():
            query, key, value = source.reshape(len(source), 3, stage.heads, -1).transpose(1, 2, 0, 3)
            if stage.frequencies is not None:
                factors = np.exp(1j * image.places[:, :2, None] * stage.frequencies).reshape(len(source), -1)
                half = stage.head_size // 2
                query, key = ((x[..., :half] + 1j * x[..., half:]) * factors for x in (query, key))
            weights = np.exp((query @ key.conj().swapaxes(1, 2)).real * stage.scale)
            return (weights @ value / weights.sum(-1, keepdims=True)).swapaxes(0, 1)
        case _stages.ActivateStage(kind="gelu"):
            return source / 2 * (1 + np.vectorize(math.erf)(source / 2**0.5)) * stage.gain
        case _stages.ActivateStage():
            return activate(stage.kind, source, stage.gain)
        case _stages.PoolStage():
            return source.reshape(-1, stage.count, source.shape[1]).mean(1)


def interpret(stages, tokens, long_rope=False, watch=lambda stage, buffers: None, exchange=None):
    """`exchange` carries out a CollectiveStage on an array, in place. A tower takes Patches for `tokens`."""
    buffers = {}
    rows = {"patches": len(tokens.pixels), "image_tokens": tokens.tokens} if isinstance(tokens, Patches) else {}
    for stage in stages:
        shape = rows.get(stage.output.rows, len(tokens)), stage.output.width
        output = buffers.setdefault(stage.output, np.full(shape, np.nan))
        source = buffers[stage.source] if getattr(stage, "source", None) else None
        match stage:
            case _stages.CollectiveStage():
                exchange(stage, output)
            case _stages.CopyStage():
                width = (stage.source or stage.output).width
                output[:, stage.column : stage.column + width] = 0 if source is None else source
            case _stages.EmbedStage(first=int(first)):
                output[:] = (np.array(tokens)[:, None] == first + np.arange(stage.table.rows)) @ whole(stage.table)
                output *= stage.scale
            case _stages.EmbedStage():
                output[:] = whole(stage.table)[tokens] * stage.scale
            case _stages.NormStage():
                output[:] = rms_norm(source, stage.scaling.weight, stage.scaling.epsilon)
            case _stages.NormAddStage():
                output += rms_norm(source, stage.scaling.weight, stage.scaling.epsilon)
            case _stages.CapStage():
                output[:] = stage.cap * np.tanh(output / stage.cap)
            case _stages.PermuteStage():
                output[:] = np.where(stage.order < 0, 0, source[:, stage.order])
            case _stages.AttendStage():
                output[:] = attend(stage, source, long_rope)
            case _stages.LatentStage():
                output[:] = attend_latent(stage.latent, source).reshape(output.shape)
            case _stages.DeltaStage():
                output[:] = recur(stage.rule, source)
            case _stages.GateStage():
                output[:] = activate(stage.activation, *np.split(source, 2, axis=1)) * stage.gain
            case _stages.ExpertsStage():
                logits = buffers[stage.logits]
                output += mix(stage, source, logits)
                if stage.shared:
                    output += buffers[stage.shared] * (sigmoid(logits[:, -1:]) if stage.shared_gated else 1)
            case _stages.ProjectStage():
                y = source @ whole(stage.weight).T * stage.gains.products + (0 if stage.bias is None else stage.bias)
                if stage.epilogue == "gate":
                    output[:] = gate_runs(stage.activation, y, output.shape[1]) * stage.gains.gated
                elif stage.epilogue == "add":
                    output += y
                else:
                    output[:, stage.column : stage.column + y.shape[1]] = y
            case _stages.PlaceStage():
                output += see(stage, source, tokens)
            case _ if rows:
                output[:] = see(stage, source, tokens).reshape(shape)
        watch(stage, buffers)
    results = [stage.output for stage in stages if stage.output != _stages.SAMPLED]
    return buffers[results[-1]]


def interpret_ranks(ranks, tokens):
    """Each rank's last result. Each has a thread, and one that waits for a message that never comes raises."""
    mail = {pair: queue.Queue() for pair in np.ndindex(len(ranks), len(ranks))}

    def run(rank):
        def exchange(stage, array):
            for peer in stage.ranks if stage.kind != "receive" else ():
                mail[rank, peer].put(array.copy())
            if stage.kind != "send":
                received = [mail[peer, rank].get(timeout=20) for peer in stage.ranks]
                assert all(each.shape == array.shape for each in received)
                array[:] = sum(received)

        return interpret(ranks[rank], tokens, exchange=exchange)

    with ThreadPoolExecutor(len(ranks)) as pool:
        results = list(pool.map(run, range(len(ranks))))
    assert all(box.empty() for box in mail.values())
    return results
