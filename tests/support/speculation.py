"""Replies from a loaded engine's scheduler, to compare with and without guesses."""

from qrun._guides import Guide
from qrun._request import Request, Sampling
from qrun._speculation.budget import Costs
from qrun._text.matcher import Grammars


def eager(engine):
    """Makes it try every guess that it has, however unlikely."""
    engine._runner.speculator.costs = Costs(1e-9, 0.0)
    return engine


def replies(engine, requests):
    """Each one's tokens, and its log-probabilities if it asks for them."""
    runner, tokens, scores = engine._runner, [[] for _ in requests], [[] for _ in requests]
    grammars = Grammars(engine._codec, runner.vocabulary)
    for key, request in enumerate(requests):
        runner.scheduler.add(key, request, request.grammar and Guide(grammars.matcher(request.grammar, ()), 0))
    while runner.scheduler.busy:
        for key, token, _ in runner.advance():
            tokens[key].append(token)
        for key, listed in notes.logprobs.items() if (notes := runner.scheduler.take_notes()) else ():
            scores[key] += listed
    assert runner.cache.idle
    return tokens, scores


def acceptance(engine):
    """Guesses that were right, and those that were wrong."""
    guesses = engine._runner.scheduler.stats().guesses
    return sum(guesses.accepted), guesses.made - sum(guesses.accepted)


def varied_requests(length):
    """A bias keeps random weights to three tokens, so that replies repeat in part."""
    few, prompt = tuple((token, 30.0) for token in (64, 65, 66)), [64, 65, 66, 64, 64, 65, 65, 66, 66, 65, 64, 66, 64]
    return [
        Request(prompt * 2, length, Sampling(bias=few), logprobs=2),
        Request(prompt, length, Sampling(1.0, seed=1, bias=few)),
        Request(prompt[:9], length, Sampling(bias=few, frequency_penalty=0.05, repetition_penalty=1.1)),
        Request(prompt[3:], length, Sampling(1.0, seed=2), grammar="start: /(ab|acb)+/"),
    ]
