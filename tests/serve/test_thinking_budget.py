"""Anthropic's thinking.budget_tokens. The scripted model starts its script again after the reasoning is cut."""

import json
from contextlib import closing

import pytest

from qrun._text.chat import read_chat
from qrun._text.grammar import read_constraint
from qrun._text.matcher import Grammars
from support.chat_templates import EOS, three_codecs
from support.scripted import CITY, END, TOKENIZER
from support.serving import wait_until

pytest.importorskip("anthropic")

HELLO = [{"role": "user", "content": "hello"}]
PROMPT = "<s><user>hello</s><assistant>"
OPENING, CLOSING = "<think>\n", "\n</think>\n\n"
UNCOUNTED = len("<think")  # a marker that is spelled out is reasoning only from its last token


def ask(server, budget, stream=False, **asked):
    thinking = {"type": "enabled", "budget_tokens": budget}
    asked = {"model": "any", "messages": HELLO, "max_tokens": 200, "thinking": thinking, **asked}
    if not stream:
        return server.anthropic().messages.create(**asked)
    with server.anthropic().messages.stream(**asked) as flow:
        return flow.get_final_message()


def texts(message):
    return [block.thinking if block.type == "thinking" else block.text for block in message.content]


def count(text):
    return len(TOKENIZER.encode(text).ids)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("spent", "kept"), [("abc", "abc"), ("abcd", "abc€")])
def test_the_answer_follows_the_reasoning_that_fits_in_whole_characters(scripted, stream, spent, kept):
    scripted.say(script := OPENING + "abc€efghijklmnop")
    message = ask(scripted, count(OPENING + spent) - UNCOUNTED, stream)
    assert scripted.prompt == PROMPT + OPENING + kept + CLOSING
    assert (texts(message), message.stop_reason) == ([kept, script], "end_turn")
    assert message.usage.input_tokens == count(PROMPT)
    assert message.usage.output_tokens == count(OPENING + kept + CLOSING + script) + 1


def test_a_reply_within_its_budget_is_left_alone(scripted):
    scripted.say(f"{OPENING}Hm.{CLOSING}An answer that is far longer than the budget.")
    assert texts(ask(scripted, 20)) == ["Hm.", "An answer that is far longer than the budget."]
    assert scripted.prompt == PROMPT


@pytest.mark.parametrize("room", [0, 1, 2])
def test_max_tokens_counts_the_closing(scripted, room):
    scripted.say(OPENING + "a" * 100)
    message = ask(scripted, 10, max_tokens=(most := UNCOUNTED + 10 + count(CLOSING) + room))
    assert (message.usage.output_tokens, message.stop_reason) == (most, "max_tokens")
    assert texts(message)[1:] == [OPENING[:room]] * bool(room)


def test_a_stop_string_in_the_closing_frees_the_second_sequence(scripted):
    scripted.say([*TOKENIZER.encode(OPENING + "a" * 900).ids, END])
    assert ask(scripted, 5, max_tokens=950, stop_sequences=["</think>"]).stop_reason == "stop_sequence"

    def idle():
        with closing(scripted.send("/metrics")) as connection:
            scrape = connection.getresponse().read().decode()
        return all(line.endswith(" 0.0") for line in scrape.splitlines() if line.startswith("vllm:num_requests"))

    wait_until(idle)


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "mistral_args", "harmony"])
@pytest.mark.parametrize("with_tools", [False, True])
def test_each_format_goes_on_to_an_answer_of_the_asked_shape(tmp_path, name, with_tools):
    opening = {"mistral_args": "[THINK]", "harmony": "<|channel|>analysis<|message|>", "qwen_xml": ""}.get(
        name, OPENING
    )
    header = "<|channel|>final<|message|>" if name == "harmony" and with_tools else ""
    shape = read_constraint({"type": "json_schema", "json_schema": {"schema": CITY}})
    tools = [{"type": "function", "function": {"name": "now"}}] * with_tools
    for codec in three_codecs(tmp_path, name):

        def ids(text, codec=codec):
            return codec.encode("</s>" + text)[1:]

        chat = read_chat(codec, HELLO, tools=tools, constraint=shape)
        forced, grammar = chat.end_of_thought(chat.expected.reasoning)
        matcher = Grammars(codec, codec._tokenizer.get_vocab_size()).matcher(grammar, [EOS])
        reply, answer = chat.reply(), ids(header + '{"city":"Oslo"}')
        for token in ids(opening + "Hm") + forced + answer:
            reply.add(token)
        reply.add(EOS, "stop")
        assert (reply.reasoning, json.loads(reply.content)) == ("Hm", {"city": "Oslo"})
        assert not matcher.mask()[0] >> EOS & 1
        for token in answer:
            matcher.advance(token)
        assert matcher.mask()[0] >> EOS & 1
