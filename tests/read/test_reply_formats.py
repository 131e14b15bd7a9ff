"""What the compiler notes about replies: their formats, and the defaults for sampling them."""

import pytest

from qcompile._checkpoint import load
from qcompile._errors import CompileError
from qcompile._json import Settings
from qcompile._text import gguf, sampling_defaults
from support import checkpoints
from support.chat_templates import TEMPLATES
from support.editing import edit_json


@pytest.fixture
def folder(tmp_path):
    checkpoints.safetensors(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("template", "tools", "reasoning", "note"),
    [
        (TEMPLATES["qwen_xml"], "qwen_xml", "think", "tool calls as Qwen's XML and reasoning in <think> tags"),
        (TEMPLATES["mistral_args"], "mistral_args", "mistral", "[ARGS] form and reasoning in [THINK] tags"),
        (TEMPLATES["deepseek_v3"].replace("tools", "nothing"), "deepseek_v3", None, "never lists tools"),
        ('{{ tools }}<tool_call>"name": <arg_key>', None, None, "not supported"),
        ("{{ messages }}", None, None, None),
    ],
    ids=range(5),
)
def test_formats_follow_the_template_and_are_noted(folder, template, tools, reasoning, note):
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATES["harmony"])
    checkpoint = load(folder, chat_template=template)
    assert (checkpoint.text.tool_format, checkpoint.text.reasoning_format) == (tools, reasoning)
    assert note in checkpoint.notes[-1] if note else not checkpoint.notes


def test_the_template_for_tools_decides_their_format(folder):
    named = [{"name": "default", "template": "{{ messages }}"}, {"name": "tool_use", "template": TEMPLATES["llama3"]}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert load(folder).text.tool_format == "llama3"


def test_penalties_and_min_p_are_carried(folder):
    values = {"min_p": 0.05, "repetition_penalty": 1.05, "presence_penalty": 1.5, "frequency_penalty": -0.5}
    edit_json(folder / "generation_config.json", **values)
    checkpoint = load(folder)
    assert checkpoint.text.generation == values and not checkpoint.notes
    edit_json(folder / "generation_config.json", repetition_penalty=0)
    with pytest.raises(CompileError, match="repetition_penalty"):
        load(folder)


@pytest.mark.parametrize(("window", "penalty"), [(64, {"repetition_penalty": 1.1}), (0, {})])
def test_ggufs_sampling_keys_are_carried(window, penalty):
    keys = {"min_p": 0.05000000074505806, "penalty_repeat": 1.100000023841858, "penalty_last_n": window}
    metadata = Settings({f"general.sampling.{key}": value for key, value in keys.items()}, "model.gguf")
    assert sampling_defaults(gguf.companions(metadata).generation.values, "") == {"min_p": 0.05, **penalty}
