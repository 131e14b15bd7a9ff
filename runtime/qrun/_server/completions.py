"""OpenAI's /v1/completions."""

from typing import Any

from qrun._notes import NO_TOKEN
from qrun._options import BadValue, whole_number
from qrun._request import MOST_LOGPROBS, Finish, Logprobs
from qrun._server.answer import quoted, spliced
from qrun._server.calls import MOST_SEQUENCES, Call, Model, finish_reading, token_limit
from qrun._server.choices import OTHER_NAMES, Choices, read_generation, read_structure, read_usage_options
from qrun._server.fields import Fields
from qrun._server.logprobs import MOST_KEPT, Columns
from qrun._text.grammar import text_grammar
from qrun._text.reply import Reply

USUAL_TOKENS = 16  # OpenAI's default


def read(fields: Fields, model: Model) -> "CompletionAnswer":
    generation, usage = read_generation(fields, model), read_usage_options(fields)
    echo, adds_bos = fields.take("echo", bool, False), fields.take("add_special_tokens", bool, True)
    max_tokens = token_limit(fields, "max_completion_tokens", "max_tokens", least=0 if echo else 1)
    asked = fields.take("logprobs", default=False)
    logprobs = None if asked is False else whole_number("logprobs", asked, 0, MOST_LOGPROBS)
    prompt, constraint = fields.take("prompt"), read_structure(fields)
    finish_reading(fields, OTHER_NAMES | {"messages": "/v1/chat/completions"})
    prompts = _prompts(prompt, generation.n)
    grammar, scored = text_grammar(constraint), logprobs if echo else None
    codec, requests, echoes = model.codec, [], []
    for each in prompts:
        ids = each
        if isinstance(each, str):
            context = model.context
            ids = codec.encode_raw(each, context) if adds_bos else codec.encode_within(each, context, "prompt")
        request = generation.request(ids, "prompt", max_tokens, USUAL_TOKENS)
        requests.append(request._replace(logprobs=logprobs, prompt_logprobs=scored, grammar=grammar))
        if echo:
            echoes.append(each if isinstance(each, str) else codec.decode(request.prompt))
    call = generation.call(requests)
    if echo and sum(len(each.prompt) for each in call.requests) * (1 + (scored or 0)) > MOST_KEPT:
        raise BadValue(
            f"A request may echo {MOST_KEPT:,} tokens, each of which counts 1 + logprobs times. "
            "Send fewer prompts at a time, or lower logprobs.",
            "logprobs" if scored else "echo",
        )
    return CompletionAnswer(call, echoes, usage)


def _prompts(prompt: Any, n: int) -> list[Any]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts: list[Any] = prompt if several else [prompt]
    if not all(isinstance(each, str | list) for each in prompts):
        raise BadValue("prompt must be a string, a list of token ids, or a list of either.", "prompt")
    if len(prompts) * n > MOST_SEQUENCES:
        raise BadValue(
            f"prompt lists {len(prompts)} prompts, and n is {n}. Ask for at most {MOST_SEQUENCES} choices at a time.",
            "prompt",
        )
    return prompts


class CompletionAnswer(Choices):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    replies: list[Reply]

    def __init__(self, call: Call, echoes: list[str], usage: tuple[bool, bool]) -> None:
        """`echoes` has each prompt's text, if its choices start with it."""
        codec = call.model.codec
        super().__init__(call, [Reply(codec, request.prompt, call.stops) for request in call.requests], usage)
        self._echoes = echoes
        self._pieces = codec.pieces
        self._texts: list[list[str]] = [[] for _ in call.requests]
        self._columns = [None if request.logprobs is None else Columns(codec.pieces) for request in call.requests]

    def add(self, index: int, token: int, finish: Finish | None, logprobs: Logprobs | None) -> str:
        reply, columns = self.replies[index], self._columns[index]
        text = self._echo(index) if self._echoes and not reply.tokens else ""
        if token == NO_TOKEN:
            reply.finish = finish
        else:
            if columns:
                columns.add(token, logprobs, (self._pieces.within if reply.started else self._pieces.opening)(token))
            text += reply.add(token, finish)
        if self.call.stream:
            return self.chunk(index, f'"text":{quoted(text)}', columns.take() if columns else "null", reply.finish)
        self._texts[index].append(text)
        return ""

    def whole(self) -> str:
        return self.with_choices(
            [
                spliced(
                    {"index": index, "text": "".join(self._texts[index]), "finish_reason": self.replies[index].finish},
                    logprobs=columns.take() if columns else "null",
                )
                for index, columns in enumerate(self._columns)
            ]
        )

    def _echo(self, index: int) -> str:
        text, request = self._echoes[index // self.call.n], self.call.requests[index]
        if open_bytes := self.replies[index].open_bytes if request.max_tokens else 0:
            text = self._whole_characters(request.prompt, open_bytes)  # the reply gives the last one
        if columns := self._columns[index]:
            encoded, place = text.encode(), 0
            scores = (None, *(self.prefills[index].logprobs or ()))
            for token, logprobs in zip(request.prompt, scores, strict=True):
                shown = self._pieces.spelled(token)
                if not encoded.startswith(shown, place):  # the BOS, or the space before a first word, was added
                    shown = self._pieces.opening(token)
                columns.add(token, logprobs, shown)
                place += len(shown)
            columns.offset = len(text) + bool(open_bytes)
        return text

    def _whole_characters(self, prompt: list[int], open_bytes: int) -> str:
        decode = self.call.model.codec.decode
        # SentencePiece gives up on a whole run of byte tokens if its end is broken.
        if all(len(self._pieces.within(token)) == 1 for token in prompt[-open_bytes:]):
            return decode(prompt[:-open_bytes])
        return decode(prompt).removesuffix("\ufffd")
