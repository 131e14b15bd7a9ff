"""SmolLM2-135M-Instruct through the openai SDK."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qcompile
import qrun
from qrun._artifact import Artifact
from qrun._text.codec import Codec
from support.serving import MARGIN, Server

pytest.importorskip("openai")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ("the moon", "bread", "how rivers shape a valley over time", "chess", "Tokyo", "bees", "the violin", "tides")


@pytest.fixture(scope="module")
def real_artifact(tmp_path_factory):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(MODEL, "model.safetensors")
    except Exception as error:
        pytest.skip(f"needs {MODEL} from Hugging Face: {type(error).__name__}")
    path = tmp_path_factory.mktemp("real") / "artifact"
    qcompile.compile(MODEL, target="cpu", output=path)
    return path


@pytest.fixture(scope="module")
def client(real_artifact):
    with Server(real_artifact) as server:
        yield server.client()


@pytest.fixture(scope="module")
def chats(shared):
    return json.loads((shared / "real" / "reference.json").read_text())["chats"]


def stream(client, messages, max_tokens):
    """The text of each token."""
    asked = {"model": MODEL, "messages": messages, "max_tokens": max_tokens, "temperature": 0}
    deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**asked, stream=True)]
    return [delta.content for delta in deltas if delta.content is not None]


def test_replies_are_those_of_transformers_up_to_a_near_tie(client, real_artifact, chats):
    codec, compared = Codec(Artifact(real_artifact)), 0
    for chat in chats:
        assert codec.encode_chat(chat["messages"]) == chat["prompt_ids"]
        margins = chat["top2_margins"]
        sure = next((index for index, margin in enumerate(margins) if margin < MARGIN), len(margins))
        assert "".join(stream(client, chat["messages"], sure)) == codec._tokenizer.decode(chat["reply_ids"][:sure])
        compared += sure
    assert compared > 50


def test_a_short_answer_stops_by_itself_and_streams_the_same(client):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    (choice,) = client.chat.completions.create(model=MODEL, messages=messages, temperature=0, max_tokens=99).choices
    assert choice.finish_reason == "stop" and "Paris" in choice.message.content and "<|" not in choice.message.content
    assert "".join(stream(client, messages, 99)) == choice.message.content


def test_eight_clients_at_once_get_what_each_gets_alone(client, real_artifact):
    questions = [[{"role": "user", "content": f"Tell me about {topic}."}] for topic in TOPICS]
    alone = [stream(client, messages, 24) for messages in questions]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda messages: stream(client, messages, 24), questions))
    assert len(set(map(tuple, alone))) == 8
    for messages, one, other in zip(questions, alone, together, strict=True):
        if one != other:
            agreed = next(index for index, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
            with qrun.load(real_artifact) as engine:
                tokens = engine._codec.encode_chat(messages) + engine.tokenize("".join(one[:agreed]))
                second, best = np.sort(engine.logits(tokens)[-1])[-2:]
            assert best - second < MARGIN, (one, other)
