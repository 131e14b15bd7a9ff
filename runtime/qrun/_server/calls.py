"""Read the body of a completion request. Everything is checked here, before a reply starts."""

import json
import reprlib
from dataclasses import dataclass
from typing import Any

from qrun._options import BadValue, whole_number
from qrun._request import Request, choose_sampling, room_for_reply, token_ids
from qrun._server.errors import ApiError
from qrun._server.wire import Ready
from qrun._text.codec import Codec
from qrun._text.reply import stop_strings

MOST_PROMPTS = 1024
COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions

# Fields of OpenAI's and other servers' APIs that would change a reply and that we do not implement,
# each with the values, besides null, that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of", "repetition_penalty", "repeat_penalty", "length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "min_tokens", "top_logprobs"), (0,)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "n_probs"), (0,)),
    **dict.fromkeys(("echo", "logprobs", "use_beam_search", "continue_final_message"), (False,)),
    **dict.fromkeys(("include_stop_str_in_output", "return_token_ids"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "add_generation_prompt"), (True,)),
    **dict.fromkeys(("tools", "functions", "documents", "bad_words"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("suffix", "grammar"), ("",)),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    **dict.fromkeys(("json_schema", "allowed_token_ids", "prompt_logprobs", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("audio", "web_search_options", "moderation", "chat_template", "prompt_embeds"), ()),
    **dict.fromkeys(("top_a", "smoothing_factor", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("tfs", "tfs_z", "num_beams"), (1,)),
    **dict.fromkeys(("logits_processors", "lora"), ([],)),
    **dict.fromkeys(("structural_tag", "reasoning_effort", "reasoning", "thinking"), ()),
    "top_n_sigma": (-1, 0),
    "logit_bias": ({}, []),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "verbosity": ("medium",),
}
# Other APIs' names for what we do implement, and ours. Ignoring one would answer another question than was asked.
OTHER_NAMES = {
    **dict.fromkeys(("max_new_tokens", "max_output_tokens", "n_predict", "num_predict"), "max_tokens"),
    "stop_sequences": "stop",
    "random_seed": "seed",
    "enable_thinking": "chat_template_kwargs.enable_thinking",
    "system": "a message with the role system",
}
# These never change a reply's text.
WITHOUT_EFFECT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt", "request_id"),
}


@dataclass(frozen=True)
class Call:
    chat: bool
    model: str | None
    requests: list[Request]
    stops: tuple[str, ...]
    stream: bool
    include_usage: bool
    unknown: list[str]  # fields that were not read, for the log


def read_call(body: bytes, chat: bool, codec: Codec, engine: Ready) -> Call:
    fields = _parse(body)
    _refuse_unsupported(fields, chat)
    model = _take(fields, "model", str)
    stream = _take(fields, "stream", bool)
    include_usage = _take(dict(_take(fields, "stream_options", dict) or {}), "include_usage", bool)
    stops = stop_strings(fields.pop("stop", None))
    stop_ids = token_ids(fields.pop("stop_token_ids", ()), engine.vocabulary, "stop_token_ids")
    stop_ids += [] if _take(fields, "ignore_eos", bool) else codec.settings.stop_ids
    knobs = [fields.pop(name, None) for name in ("temperature", "top_p", "top_k", "seed")]
    names = [name for name in ("max_completion_tokens", "max_tokens") if name in fields]
    limits = [whole_number(name, fields.pop(name), 1, 2**31 - 1) for name in names]
    choose_sampling(codec.settings.generation, *knobs)  # refuse bad values before the work of tokenizing

    requests = []
    for prompt in (_chat_prompts if chat else _plain_prompts)(fields, codec, engine.context):
        name = "messages" if chat else "prompt"
        room = room_for_reply(len(prompt), engine.context, name, limits[0] if limits else 1)
        max_tokens = limits[0] if limits else room if chat else min(room, COMPLETION_TOKENS)
        sampling = choose_sampling(codec.settings.generation, *knobs)
        requests.append(Request(token_ids(prompt, engine.vocabulary, name), max_tokens, sampling, frozenset(stop_ids)))
    unknown = sorted(fields.keys() - WITHOUT_EFFECT)
    return Call(chat, model, requests, stops, bool(stream), bool(include_usage), unknown)


def _parse(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise BadValue(f"The request's body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise BadValue("The request's body must be a JSON object.")
    return {name: value for name, value in fields.items() if value is not None}


def _refuse_unsupported(fields: dict[str, Any], chat: bool) -> None:
    other_route = {"prompt": "messages, or /v1/completions"} if chat else {"messages": "/v1/chat/completions"}
    for name, ours in (OTHER_NAMES | other_route).items():
        if fields.pop(name, "") not in ("", []):
            raise ApiError(400, f"This route does not take {name}. Use {ours}.", name, "unsupported_parameter")
    # Chats never get special tokens beyond their template's, and plain text always gets its BOS.
    for name, neutral in (UNSUPPORTED | {"add_special_tokens": (not chat,)}).items():
        if name not in fields:
            continue
        value = fields.pop(name)
        # To /v1/completions, logprobs: 0 asks for those of the chosen tokens.
        if value not in neutral or (name == "logprobs" and not chat and value is not False):
            remedy = f"Leave it out, or set it to {json.dumps(neutral[0])}." if neutral else "Leave it out."
            raise ApiError(400, f"This server does not support {name}. {remedy}", name, "unsupported_parameter")


def _take(fields: dict[str, Any], name: str, kind: type) -> Any:
    value = fields.pop(name, None)
    if value is not None and not isinstance(value, kind):
        wanted = {str: "a string", bool: "true or false", dict: "an object"}[kind]
        raise BadValue(f"{name} must be {wanted}, not {reprlib.repr(value)}.", name)
    return value


def _chat_prompts(fields: dict[str, Any], codec: Codec, context: int) -> list[list[Any]]:
    return [codec.encode_chat(fields.pop("messages", None), _take(fields, "chat_template_kwargs", dict), context)]


def _plain_prompts(fields: dict[str, Any], codec: Codec, context: int) -> list[list[Any]]:
    prompt = fields.pop("prompt", None)
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if several else [prompt]
    if not all(isinstance(each, str | list) for each in prompts):
        raise BadValue("prompt must be a string, a list of token ids, or a list of either.", "prompt")
    if len(prompts) > MOST_PROMPTS:
        raise BadValue(f"prompt lists {len(prompts)} prompts. Send at most {MOST_PROMPTS} at a time.", "prompt")
    return [codec.encode_raw(each, context) if isinstance(each, str) else each for each in prompts]
