"""A tiny model with a template for tools and reasoning, behind a server that can be told what it says."""

import json
import os
import sys
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.chat_templates import TEMPLATES
from support.scripted_qrun import FOLDER
from support.serving import Server

SCRIPTED_QRUN = (sys.executable, "-P", str(Path(__file__).with_name("scripted_qrun.py")))
CONTEXT = 1024
END = 1
# Reasoning, content with a character of several bytes, and two calls.
FULL_REPLY = (
    '<think>\nHm.\n</think>\n\nSé\n<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
)
CITY = {"type": "object", "properties": {"city": {"enum": ["Köln", "Oslo"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
FUNCTIONS = [
    {"name": "weather", "description": "Looks outside.", "parameters": CITY},
    {"name": "now", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}},
]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
RESPONSE_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
MESSAGE_TOOLS = [{key.replace("parameters", "input_schema"): f[key] for key in f} for f in FUNCTIONS]


def _spelled(text):
    """One character for each byte."""
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)[0][0]


def _halves():
    whole = _spelled(FULL_REPLY)
    return [(whole[:cut], whole[cut:]) for cut in range(1, len(whole))]


def _tokenizer():
    """It encodes a byte at a time, but has a token for each start and each end of FULL_REPLY."""
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *sum(_halves(), ())]
    made = Tokenizer(models.BPE({piece: i for i, piece in enumerate(dict.fromkeys(pieces))}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(["<s>", "</s>"])
    return made


TOKENIZER = _tokenizer()
SPLITS = [[*map(TOKENIZER.token_to_id, halves), END] for halves in _halves()]


def compile_scripted(folder):
    import qcompile
    from support import checkpoints

    sizes = {"vocab_size": TOKENIZER.get_vocab_size(), "max_position_embeddings": CONTEXT, "num_hidden_layers": 1}
    model = checkpoints.safetensors(folder / "scripted", bos_token_id=0, eos_token_id=END, **sizes).path
    TOKENIZER.save(str(model / "tokenizer.json"))
    template = "{% if reasoning_effort %}<effort>{{ reasoning_effort }}{% endif %}" + TEMPLATES["hermes"]
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    qcompile.compile(model, target="cpu", output=folder / "artifact")
    return folder / "artifact"


class ScriptedServer(Server):
    def __init__(self, folder):
        self._scripts = folder
        self.say([])
        flags = ("--threads", 1, "--max-num-seqs", 1, "--no-enable-prefix-caching")
        environment = os.environ | {FOLDER: str(folder)}
        super().__init__(compile_scripted(folder), *flags, command=SCRIPTED_QRUN, environment=environment)

    def say(self, reply):
        """Every request from now on gets these ids, or this text a byte at a time and then the end token."""
        ids = [*TOKENIZER.encode(reply).ids, END] if isinstance(reply, str) else reply
        (self._scripts / "script").write_text(json.dumps(ids))

    @property
    def prompt(self):
        """What the model last read."""
        return TOKENIZER.decode(json.loads((self._scripts / "prompt").read_text()), skip_special_tokens=False)
