"""One request's progress through the scheduler."""

import hashlib

from qrun._cache import Lease
from qrun._guides import Guide
from qrun._notes import PackedLogprobs
from qrun._prefixes import Trail
from qrun._request import Request
from qrun._sampler import Sampler
from qrun._speculation.trial import Trial
from qrun._vision.layout import Layout


class Sequence:
    def __init__(
        self,
        key: int,
        request: Request,
        sampler: Sampler | None,
        guide: Guide | None,
        layout: Layout | None,
        arrived: float,
    ) -> None:
        self.key = key
        self.request = request
        self.sampler = sampler
        self.guide = guide
        self.layout = layout
        self.tokens = list(request.prompt)  # the prompt, then the reply as far as it is known
        self.length = len(self.tokens)  # also counts tokens that are being sampled
        self.final_length = self.length + max(request.max_tokens, 1)  # with none asked for, one is dropped
        self.cached = 0  # how many tokens have been scheduled into `lease`
        self.prefill_end = 0  # its length when it was last admitted
        self.lease = Lease()
        self.trail = Trail(self.tokens, self.lease, request.cache_salt, layout)
        self.output = 0  # its place among the outputs of the last step that sampled for it
        self.stop_ids = request.stop_ids
        self.temperature, self.top_p, self.top_k, seed = request.sampling[:4]
        self.seed = int.from_bytes(hashlib.blake2s(str(seed).encode(), digest_size=4).digest())
        self.scores = None if request.prompt_logprobs is None else PackedLogprobs(request.prompt_logprobs)
        self.scored = 0  # how many of those have been scheduled
        self.arrived = arrived
        self.started = 0.0  # when it was first admitted
        self.hit = 0  # how many tokens the prefix cache had then
        self.fresh = False  # whether its next token proves something to the prefix cache, or is its first
        self.trial: Trial | None = None  # its guesses for the next step, or for the one in flight
        self.wary = False  # whether a step with guesses gave it logits that were not finite
        self.ended = False

    def seed_at(self, position: int) -> int:
        return draw_seed(self.seed, position) if self.temperature else 0

    @property
    def scoring(self) -> bool:
        return self.scores is not None and self.scored < len(self.request.prompt) - 1


def draw_seed(seed: int, position: int) -> int:
    """One-to-one in the position, and independent of how the sequence is batched."""
    mixed = (seed + position) * 0x9E3779B1 & 0xFFFFFFFF
    mixed = (mixed ^ mixed >> 15 ^ seed) * 0x85EBCA6B & 0xFFFFFFFF
    return mixed ^ mixed >> 13
