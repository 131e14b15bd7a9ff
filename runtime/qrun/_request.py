"""What to generate, checked before it reaches the scheduler, and what comes back."""

import os
from collections.abc import Mapping
from typing import Literal, NamedTuple

from qrun._options import BadValue, ordered, real_number, whole_number
from qrun._vision.settings import Picture

Finish = Literal["stop", "length", "not_finite"]
# A sequence's key, its next token, and why it ended if it did. With "not_finite" there is no token.
Event = tuple[int, int, Finish | None]

NOT_FINITE_MESSAGE = (
    "The model's logits hold a NaN or an infinity, so it has no next token. "
    "Run qrun with --check; if the artifact computes in fp16, compile it again with --dtype bf16."
)
MOST_LOGPROBS = 20
ANY_SEED = -1  # what clients of vLLM and llama.cpp send for a random one
COLDEST = 1e-5  # dividing float32 logits by less could overflow, and the choice is greedy in any case


class ContextExceeded(BadValue):
    pass


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    min_p: float = 0.0  # drops tokens that are less likely than this share of the likeliest, before top_k and top_p
    # The rest change the logits before anything else, in this order, and apply to greedy choices too.
    bias: tuple[tuple[int, float], ...] = ()  # added to these tokens' logits
    repetition_penalty: float = 1.0  # divides the positive logits of tokens in the prompt or reply; multiplies others
    frequency_penalty: float = 0.0  # subtracted for each time that a token is in the reply
    presence_penalty: float = 0.0  # subtracted once if it is


class Logprobs(NamedTuple):
    """Of the model's own distribution at one position, before any penalty, mask or temperature."""

    chosen: float  # of the token that is there
    top: tuple[tuple[int, float], ...]  # the likeliest tokens, best first


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_ids: frozenset[int] = frozenset()
    logprobs: int | None = None  # if set, each token comes with Logprobs that list this many, up to MOST_LOGPROBS
    prompt_logprobs: int | None = None  # the same, for each token of the prompt after the first
    grammar: str | None = None  # for llguidance; the reply may end only where this allows
    min_tokens: int = 0  # no stop id is chosen before the reply has this many tokens
    cache_salt: str = ""  # only requests with equal salts share cached prefixes
    pictures: tuple[Picture, ...] = ()  # in the prompt's order


def choose_sampling(
    defaults: Mapping[str, float],
    temperature: object = None,
    top_p: object = None,
    top_k: object = None,
    seed: object = None,
    *,
    min_p: object = None,
    repetition_penalty: object = None,
    frequency_penalty: object = None,
    presence_penalty: object = None,
) -> Sampling:
    """What is None comes from the checkpoint's defaults, or else has no effect."""

    def given(name: str, value: object, neutral: float) -> object:
        return defaults.get(name, neutral) if value is None else value

    def number(name: str, value: object, neutral: float, low: float, high: float) -> float:
        return real_number(name, given(name, value, neutral), low, high)

    heat = number("temperature", temperature, 1, 0, 100)
    share = number("top_p", top_p, 1, 0, 1)
    least = number("min_p", min_p, 0, 0, 1)
    greedy = Sampling(
        repetition_penalty=number("repetition_penalty", repetition_penalty, 1, 0.01, 100),
        frequency_penalty=number("frequency_penalty", frequency_penalty, 0, -2, 2),
        presence_penalty=number("presence_penalty", presence_penalty, 0, -2, 2),
    )
    count = whole_number("top_k", given("top_k", top_k, 0), -1)
    start = ANY_SEED if seed is None else whole_number("seed", seed, -(2**63), 2**64 - 1)
    if start == ANY_SEED:
        start = int.from_bytes(os.urandom(8))
    if heat < COLDEST or share < 1e-30:
        return greedy
    return greedy._replace(
        temperature=heat, top_p=share, top_k=count if 0 < count < 2**31 else 0, seed=start, min_p=least
    )


def logit_bias(given: object, vocabulary: int) -> tuple[tuple[int, float], ...]:
    """From OpenAI's object, whose keys are ids as text, or from llama.cpp's list of pairs."""
    pairs = list(given.items()) if isinstance(given, dict) else [] if given is None else given
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise BadValue('logit_bias must map token ids to numbers, as in {"50256": -100}.', "logit_bias")
    bias = {}
    try:
        for key, amount in pairs:
            token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 12 else key
            bias[whole_number("A token id", token, 0, vocabulary - 1)] = real_number("A bias", amount, -100, 100)
    except BadValue as error:
        raise BadValue(f"logit_bias has a bad entry. {error}", "logit_bias") from None
    return tuple((token, amount) for token, amount in bias.items() if amount)


def token_ids(values: object, vocabulary: int, name: str) -> list[int]:
    """Kernels index the embedding by these, so nothing else may get through."""
    items = ordered(name, values, "a list of token ids")
    try:
        return [
            value if type(value) is int and 0 <= value < vocabulary else whole_number("Each", value, 0, vocabulary - 1)
            for value in items
        ]
    except BadValue as error:
        raise BadValue(f"{name} holds something that is not one of this model's token ids. {error}", name) from None


def room_for_reply(prompt_tokens: int, context: int, name: str, wanted: int = 1) -> int:
    """How many tokens can follow the prompt. Refuses a prompt that leaves fewer than `wanted`."""
    if prompt_tokens == 0:
        raise BadValue("The prompt is empty, and this model has no start token to put there. Give some text.", name)
    if prompt_tokens + wanted <= context:
        return context - prompt_tokens
    limit = f"This model's maximum context length is {context} tokens"
    if prompt_tokens >= context:
        reply = " and the reply needs at least one" if wanted else ""
        raise ContextExceeded(f"{limit}, but the prompt has {prompt_tokens}{reply}. Shorten the prompt.", name)
    raise ContextExceeded(
        f"{limit}, but {prompt_tokens + wanted} were requested: {prompt_tokens} in the prompt and {wanted} for the "
        f"reply. Shorten the prompt, or ask for at most {context - prompt_tokens}.",
        name,
    )
