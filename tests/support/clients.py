"""A client of a runner on the fake device, with every field of a Request, and the oracle for what it is told."""

from collections import defaultdict
from types import SimpleNamespace

from qrun._guides import Guide
from qrun._notes import NO_TOKEN
from qrun._request import Request, Sampling
from qrun._step import NOT_FINITE
from qrun._text.matcher import GrammarFailed
from support.fake_device import POISON, FakeMatcher, logprobs_after, next_token


def oracle(request, long_rope):
    """A lone greedy request's (token, finish, Logprobs) events, and its prompt's Logprobs."""
    history, events, scores = list(request.prompt), [], None
    if POISON in history:
        return [(NOT_FINITE, "not_finite", None)], None
    if (listed := request.prompt_logprobs) is not None:
        rope = 0 < long_rope < len(history)
        scores = [logprobs_after(history[:at], rope, history[at], listed) for at in range(1, len(history))]
    if not request.max_tokens:
        return [(NO_TOKEN, "length", None)], scores
    matcher = request.grammar and FakeMatcher(request.grammar, request.stop_ids)
    while not events or not events[-1][1]:
        rope, may_end = 0 < long_rope < len(history), len(events) >= request.min_tokens
        free = [token for token in range(POISON) if may_end or token not in request.stop_ids]
        token = next_token(history, rope, allowed=matcher.allowed(may_end) if matcher else free)
        try:
            stops = token in request.stop_ids or (matcher and matcher.advance(token))
        except GrammarFailed:
            return [*events, (None, "too hard", None)], scores
        finish = "stop" if stops else "length" if len(events) + 1 == request.max_tokens else None
        logprobs = None if request.logprobs is None else logprobs_after(history, rope, token, request.logprobs)
        events.append((token, finish, logprobs))
        history.append(token)
    return events, scores


class Client:
    def __init__(self, runner):
        self.runner, self.requests, self.events, self.prefills = runner, [], defaultdict(list), {}

    def add(self, request):
        guide = request.grammar and Guide(FakeMatcher(request.grammar, request.stop_ids), request.min_tokens)
        self.runner.scheduler.add(len(self.requests), request, guide if request.max_tokens else None)
        self.requests.append(request)

    def advance(self):
        events, notes = self.runner.advance(), self.runner.scheduler.take_notes()
        prefills, logprobs, failures = notes or ({}, {}, {})
        assert not prefills.keys() & (self.prefills.keys() | {key for key, told in self.events.items() if told})
        self.prefills |= prefills
        for key, token, finish in events:
            assert key in self.prefills or finish == "not_finite"
            self.events[key].append((token, finish, logprobs[key].pop(0) if logprobs.get(key) else None))
        for key, cause in failures.items():
            self.events[key].append((None, cause, None))

    def reply(self, key):
        return [token for token, *_ in self.events[key] if token is not None and token >= 0]

    def run(self, *requests):
        """Returns each one's cached tokens, the last one's whole text, and how many tokens the device was fed."""
        first, steps = len(self.requests), len(self.runner.device.steps)
        for request in requests:
            self.add(request)
        while self.runner.scheduler.busy:
            self.advance()
        keys = range(first, len(self.requests))
        assert all(self.events[key] == oracle(self.requests[key], self.runner.cache.long_rope)[0] for key in keys)
        assert self.runner.cache.idle
        return SimpleNamespace(
            cached=[self.prefills[key].cached_tokens for key in keys],
            text=requests[-1].prompt + self.reply(keys[-1]),
            fed=sum(len(step.tokens) for step in self.runner.device.steps[steps:]),
        )


def related_request(chooser, client):
    """Mostly a copy, a fork or a continuation of an earlier one."""
    context, prompt = client.runner.context, []
    if client.requests and chooser.random() < 0.8:
        key = chooser.randrange(len(client.requests))
        earlier = [token for token in client.requests[key].prompt if token != POISON]
        whole = earlier + client.reply(key)
        prompt = chooser.choice([earlier, whole, whole[: chooser.randint(0, len(whole))]])
    prompt = prompt + chooser.choices(range(POISON), k=chooser.choice([0, 1, 3, 11] if prompt else [1, 3, 14, 20]))
    prompt = prompt[: context - 1]
    if chooser.random() < 0.1:
        prompt[chooser.choice([-1, chooser.randrange(len(prompt))])] = POISON
    room = context - len(prompt)
    return Request(
        prompt,
        chooser.choice([0, 1, room, room, room, chooser.randint(1, room), min(room, 6)]),
        Sampling(presence_penalty=chooser.choice([0, 0, 1])),
        frozenset(chooser.sample(range(POISON), chooser.choice([0, 0, 1, 4]))),
        logprobs=chooser.choice([None, None, 0, 2]),
        prompt_logprobs=chooser.choice([None] * 6 + [0, 3]),
        grammar=chooser.choice([None] * 8 + ["end 9", "fail 4"]),
        min_tokens=chooser.choice([0, 0, 5]),
    )


def check_random_load(client, chooser, seed):
    """Related requests come, pause and leave. Each must get its lone reply, and everything must be freed."""
    runner, scheduler, cancelled, paused = client.runner, client.runner.scheduler, {}, []
    pace = chooser.choice([0.05, 0.3, 0.7])
    for _ in range(5000):
        while len(client.requests) < 12 and chooser.random() < pace:
            client.add(related_request(chooser, client))
        if client.requests and (luck := chooser.random()) < 0.08:
            key = chooser.randrange(len(client.requests))
            if luck < 0.03:
                scheduler.cancel(key)
                cancelled.setdefault(key, len(client.events[key]))
            else:
                scheduler.pause(key)
                paused.append(key)
        if paused and chooser.random() < 0.3:
            scheduler.resume(paused.pop(0))
        client.advance()
        if len(client.requests) == 12 and not scheduler.busy and not paused:
            break
    assert not scheduler.busy and not scheduler.waiting and runner.cache.idle, seed
    assert not any(pool.drafts for pool in runner.cache.pools.values()), seed
    for key, request in enumerate(client.requests):
        events, scores = oracle(request, runner.cache.long_rope)
        assert client.events[key] == events[: cancelled.get(key)], (seed, key)
        if scores is not None and client.events[key]:
            assert list(client.prefills[key].logprobs) == scores, (seed, key)
