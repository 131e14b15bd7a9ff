"""The tokenizer's routes, with vLLM's fields and llama.cpp's."""

from typing import Any

from qrun._options import BadValue
from qrun._request import ContextExceeded, token_ids
from qrun._server.calls import COUNTED_CONTEXT, Model, counted_chat, too_long_to_count
from qrun._server.chat import read_conversation
from qrun._server.fields import Fields
from qrun._server.logprobs import token_text


def tokenize(fields: Fields, model: Model) -> dict[str, Any]:
    codec, spells = model.codec, fields.take("return_token_strs", bool)
    fields.refuse({"chat_template": (), "with_pieces": (False,), "parse_special": (True,)})
    if "messages" in fields:
        fields.refuse({"add_special_tokens": (False,)})
        ids = counted_chat(model, read_conversation(fields, model)).prompt
    else:
        llama_cpp = "content" in fields
        name = "content" if llama_cpp else "prompt"
        text, context = fields.need(name, str), max(model.context, COUNTED_CONTEXT)
        switch, other = ("add_special", "add_special_tokens") if llama_cpp else ("add_special_tokens", "add_special")
        adds_bos = fields.take(switch, bool, not llama_cpp)
        fields.refuse({other: (adds_bos,)})
        try:
            ids = codec.encode_raw(text, context) if adds_bos else codec.encode_within(text, context, name)
        except ContextExceeded as error:
            raise too_long_to_count(model, error) from None
    spelled = [token_text(codec.pieces.spelled(token)) for token in ids] if spells else None
    return {"count": len(ids), "max_model_len": model.context, "tokens": ids, "token_strs": spelled}


def detokenize(fields: Fields, model: Model) -> dict[str, Any]:
    ids, most = fields.need("tokens", list), 2 * max(model.context, COUNTED_CONTEXT)
    if len(ids) > most:
        raise BadValue(f"tokens may list at most {most} ids. Send them in parts.", "tokens")
    text = model.codec.decode(token_ids(ids, model.vocabulary, "tokens"))
    return {"prompt": text, "content": text}


def tokenizer_info(model: Model) -> dict[str, Any]:
    settings = model.codec.settings
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": model.codec.decode(settings.stop_ids[:1]) or None,
        **settings.special_tokens,
        "add_bos_token": bool(settings.prefix_ids),
        "model_max_length": model.context,
        "chat_template": settings.chat_templates.get("default"),
    }
