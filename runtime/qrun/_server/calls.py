"""What every API's request comes to, and the fields that they share. All is checked before a reply starts."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from qrun._options import BadValue, whole_number
from qrun._request import ContextExceeded, Request, choose_sampling, logit_bias, room_for_reply, token_ids
from qrun._server.errors import ApiError
from qrun._server.fields import Fields, Unsupported
from qrun._text.chat import Chat, read_chat
from qrun._text.codec import Codec
from qrun._vision.images import Counted, ImageReader

MOST_SEQUENCES = 1024  # of one request
MOST_CHOICES = 128
LONGEST_SALT = 1024
COUNTED_CONTEXT = 1 << 17  # a text that is only counted may be too long for the model, but not for memory
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # it was trained on three

# Those of OpenAI, vLLM, llama.cpp and their kin. A route first takes the ones that it does implement.
UNSUPPORTED: Unsupported = {
    **dict.fromkeys(("n", "best_of", "length_penalty", "typical_p", "tfs", "tfs_z", "num_beams"), (1,)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "n_probs"), (0,)),
    **dict.fromkeys(("top_a", "smoothing_factor", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("echo", "logprobs", "use_beam_search", "continue_final_message"), (False,)),
    **dict.fromkeys(("include_stop_str_in_output", "return_token_ids", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "add_generation_prompt", "include_reasoning"), (True,)),
    **dict.fromkeys(("tools", "functions", "documents", "bad_words", "logits_processors", "lora"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("suffix", "grammar"), ("",)),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    **dict.fromkeys(("json_schema", "structural_tag", "guided_whitespace_pattern", "allowed_token_ids"), ()),
    **dict.fromkeys(("prompt_logprobs", "truncate_prompt_tokens", "prompt_embeds", "chat_template", "samplers"), ()),
    **dict.fromkeys(("audio", "web_search_options", "moderation", "reasoning_effort", "reasoning", "thinking"), ()),
    **dict.fromkeys(("thinking_token_budget", "thinking_budget_tokens", "repeat_last_n"), (-1,)),
    "add_special_tokens": (False,),  # a chat's template alone decides on them
    "reasoning_format": ("auto", "deepseek"),
    "top_logprobs": (0,),
    "top_n_sigma": (-1, 0),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "verbosity": ("medium",),
}
_WITHOUT_EFFECT = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt", "request_id"),
    "guided_decoding_backend",
)


@dataclass(frozen=True)
class Model:
    name: str
    name_required: bool  # whether a request for another model is refused
    codec: Codec
    context: int
    vocabulary: int
    images: ImageReader | None = None  # if it takes any

    def check_name(self, asked: str | None) -> None:
        if self.name_required and asked and asked != self.name:
            message = f"This server has no model {asked[:200]!r}, only {self.name!r}."
            raise ApiError(404, message, "model", "model_not_found")


@dataclass(frozen=True)
class Call:
    model: Model
    requests: list[Request]  # each prompt's `n` are side by side
    n: int
    stops: tuple[str, ...]
    stream: bool
    images: list[Counted]  # of its one prompt, until they are decoded into the requests


class Generation:
    """The options that all routes take under the same names, read before the work of tokenizing."""

    def __init__(self, fields: Fields, model: Model, stops: tuple[str, ...], n: int = 1) -> None:
        self.n = n
        self._model, self._stops = model, stops
        self._stream = fields.take("stream", bool, False)
        settings = model.codec.settings
        stop_ids = token_ids(fields.take("stop_token_ids", default=()), model.vocabulary, "stop_token_ids")
        self._stop_ids = frozenset(stop_ids + ([] if fields.take("ignore_eos", bool) else settings.stop_ids))
        self._min_tokens = whole_number("min_tokens", fields.take("min_tokens", default=0), 0, model.context)
        if self._min_tokens and len(self._stop_ids) >= model.vocabulary:
            raise BadValue("stop_token_ids lists every token, so min_tokens cannot be reached.", "stop_token_ids")
        self._salt = fields.take("cache_salt", str, "")
        if len(self._salt) > LONGEST_SALT:
            raise BadValue(f"cache_salt may have at most {LONGEST_SALT} characters.", "cache_salt")
        self._seeded = fields.peek("seed") not in (None, -1)
        repetition = fields.take("repeat_penalty")  # llama.cpp's name
        if repetition is not None and "repetition_penalty" not in fields:
            fields.known_as["repetition_penalty"] = "repeat_penalty"
        self._sampling = choose_sampling(
            settings.generation,
            *map(fields.take, ("temperature", "top_p", "top_k", "seed")),
            repetition_penalty=fields.take("repetition_penalty", default=repetition),
            **{name: fields.take(name) for name in ("min_p", "frequency_penalty", "presence_penalty")},
        )._replace(bias=logit_bias(fields.take("logit_bias"), model.vocabulary))

    def request(self, prompt: object, name: str, max_tokens: int | None, at_most: int | None = None) -> Request:
        """There must be room for `max_tokens`. Without it, the reply may have `at_most`, or what the context leaves."""
        model = self._model
        ids = token_ids(prompt, model.vocabulary, name)
        room = room_for_reply(len(ids), model.context, name, 1 if max_tokens is None else max_tokens)
        if max_tokens is None:
            max_tokens = room if at_most is None else min(room, at_most)
        if self._min_tokens > max_tokens:
            raise BadValue(f"min_tokens is more than the {max_tokens} tokens that the reply may have.", "min_tokens")
        return Request(
            ids, max_tokens, self._sampling, self._stop_ids, min_tokens=self._min_tokens, cache_salt=self._salt
        )

    def call(self, requests: Iterable[Request], images: Iterable[Counted] = ()) -> Call:
        choices = [self._choice(request, number) for request in requests for number in range(self.n)]
        return Call(self._model, choices, self.n, self._stops, self._stream, list(images))

    def _choice(self, request: Request, number: int) -> Request:
        sampling = request.sampling
        if not sampling.temperature or (self._seeded and not number):
            return request
        seed = sampling.seed + number if self._seeded else int.from_bytes(os.urandom(8))
        return request._replace(sampling=sampling._replace(seed=seed))


def finish_reading(fields: Fields, other_names: Mapping[str, str]) -> None:
    """Call when a route has taken its fields, and before it tokenizes."""
    fields.redirect({"random_seed": "seed", "enable_thinking": "chat_template_kwargs.enable_thinking", **other_names})
    fields.refuse(UNSUPPORTED)
    fields.drop(*_WITHOUT_EFFECT)


def token_limit(fields: Fields, *names: str, least: int = 1) -> int | None:
    """The first of these that is given."""
    limits = [whole_number(name, fields.take(name), least, 2**31 - 1) for name in names if name in fields]
    return limits[0] if limits else None


def other_limits(own: str) -> dict[str, str]:
    """For `finish_reading`."""
    names = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict")
    return dict.fromkeys(names, own)


def template_variables(fields: Fields, model: Model, effort: str | None, thinks: bool | None = None) -> dict[str, Any]:
    """Templates differ in their switch for reasoning, and each ignores the others'."""
    variables: dict[str, Any] = {}
    if effort:
        harmony = model.codec.settings.reasoning_format == "harmony"
        variables["reasoning_effort"] = _HARMONY_EFFORTS.get(effort, effort) if harmony else effort
    if thinks is None and effort:
        thinks = effort != "none"
    if thinks is not None:
        variables |= {"enable_thinking": thinks, "thinking": thinks}
    return variables | dict(fields.take("chat_template_kwargs", dict, {}))


def counted_chat(model: Model, chat: Mapping[str, Any]) -> Chat:
    """For the routes that only tokenize. `chat` has read_chat's arguments."""
    try:
        return read_chat(model.codec, **chat, context=max(model.context, COUNTED_CONTEXT), images=model.images)
    except ContextExceeded as error:
        raise too_long_to_count(model, error) from None


def too_long_to_count(model: Model, error: ContextExceeded) -> ContextExceeded:
    return ContextExceeded(
        f"This model's maximum context length is {model.context} tokens, and this text has over "
        f"{2 * max(model.context, COUNTED_CONTEXT)}, which is too many to count. Send it in parts.",
        error.name,
    )
