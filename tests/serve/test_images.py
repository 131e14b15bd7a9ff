"""Images from end to end: the server, the terminal and the Python interface, on a tiny model with a tower."""

import base64
import http.server
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

import qcompile
import qrun
from qrun import _info
from qrun._artifact import Artifact
from support import serving, towers
from support.fleets import Fleet
from support.images import data_url, image_part, noise, saved
from support.marks import slow
from support.serving import MARGIN, QRUN, Server

PHOTO, OTHER = noise(43, 61), noise(43, 61, seed=1)  # 5 x 8 tokens
QUESTION = "What is in this picture, and why is the river so cold?"
GREEDY = {"max_tokens": 6, "temperature": 0}
CHAT = "/v1/chat/completions"


class Host(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(saved(PHOTO))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """Two mocks, of which the server may ask the first."""
    made = [http.server.HTTPServer(("127.0.0.1", 0), Host) for _ in range(2)]
    for host in made:
        host.asked, host.address = [], f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
    yield made
    for host in made:
        host.shutdown()
        host.server_close()


@pytest.fixture(scope="module")
def viewer(seeing, hosts):
    with Server(seeing[1], "--threads", 1, "--allowed-media-domains", hosts[0].address) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def loaded(seeing):
    with qrun.load(seeing[1], threads=1) as engine:
        yield engine


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]


def written(case, *images):
    return case.prompt("<|im_start|>user\n", *images, f"{QUESTION}<|im_end|>\n<|im_start|>assistant\n")


def check_replies_and_the_prefix_cache(server, case):
    """Each reply's first token has the log probability that transformers gives it for that image."""
    cached, wanted = [], []
    for image in (PHOTO, PHOTO, OTHER):
        asked = {"messages": asking(image_part(image)), "logprobs": True, "top_logprobs": 5, "cache_salt": "own"}
        status, reply = server.ask(CHAT, asked | GREEDY)
        assert status == 200, reply
        ids = written(case, image)
        logits = case.oracle(ids, [image])[-1]
        wanted.append(np.sort(logits - np.logaddexp.reduce(logits))[::-1][:5])
        top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        np.testing.assert_allclose([each["logprob"] for each in top], wanted[-1], atol=MARGIN / 4)
        assert reply["usage"]["prompt_tokens"] == len(ids)
        cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert np.abs(wanted[0] - wanted[2]).max() > MARGIN / 2
    start = ids.index(towers.IMAGE)
    assert cached[0] == 0 and cached[1] >= start + ids.count(towers.IMAGE) and cached[2] <= start


def test_replies_follow_the_image_and_so_does_the_prefix_cache(viewer, seeing):
    check_replies_and_the_prefix_cache(viewer, seeing[0])


@slow
def test_the_same_for_gemma(tmp_path):
    case = towers.gemma3(tmp_path / "gemma")
    qcompile.compile(case.path, target="cpu", output=tmp_path / "artifact")
    with Server(tmp_path / "artifact", "--threads", 1) as server:
        check_replies_and_the_prefix_cache(server, case)


def test_every_api_and_python_give_one_reply(viewer, seeing, loaded, tmp_path):
    PHOTO.save(path := tmp_path / "photo.png")
    want, fresh = loaded.generate(asking({"type": "image", "image": path}), **GREEDY), {"cache_salt": "chat"}
    _, chat = viewer.ask(CHAT, {"messages": asking(image_part(PHOTO))} | GREEDY | fresh)
    assert chat["choices"][0]["message"]["content"] == want != ""
    _, both = viewer.ask(CHAT, {"messages": asking(image_part(PHOTO)), "n": 2} | GREEDY | {"max_tokens": 1})
    assert [want[:1]] * 2 == [choice["message"]["content"][:1] for choice in both["choices"]]

    items = asking({"type": "input_image", "image_url": data_url(PHOTO)})
    _, response = viewer.ask(
        "/v1/responses", {"input": items, "max_output_tokens": 6, "temperature": 0, "cache_salt": "r"}
    )
    assert response["output"][0]["content"][0]["text"] == want
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(saved(PHOTO)).decode()}
    blocks = asking({"type": "image", "source": source})
    _, message = viewer.ask("/v1/messages", {"messages": blocks, "cache_salt": "m"} | GREEDY)
    assert message["content"][0]["text"] == want
    assert viewer.ask("/tokenize", {"messages": asking(image_part(PHOTO))})[1]["tokens"] == written(seeing[0], PHOTO)
    assert viewer.ask("/v1/models")[1]["data"][0]["max_image_tokens"] == 64


def test_a_url_is_fetched_from_a_named_host_alone(viewer, hosts):
    def ask(url):
        return viewer.ask(CHAT, {"messages": asking({"type": "image_url", "image_url": {"url": url}})} | GREEDY)

    allowed, other = hosts
    status, reply = ask(f"http://{allowed.address}/photo.png")
    assert (status, allowed.asked) == (200, ["/photo.png"])
    assert reply["usage"]["prompt_tokens"] == ask(data_url(PHOTO))[1]["usage"]["prompt_tokens"]
    status, reply = ask(f"http://{other.address}/photo.png")
    assert (status, other.asked) == (400, []) and "--allowed-media-domains" in reply["error"]["message"]


def test_bad_images_get_a_400_before_any_stream(viewer, server, tmp_path):
    PHOTO.save(path := tmp_path / "photo.png")
    for target, parts, words in (
        (viewer, [image_part(saved(PHOTO, "JPEG")[:-300])], "messages[0].content[0] is a damaged or truncated image"),
        (viewer, [image_part(noise(64, 64))] * 40, "the images alone take 2560"),
        (viewer, [image_part(bytes(33 << 20))], "too large"),
        (viewer, [{"type": "image_url", "image_url": {"url": path.as_uri()}}], "must be a data URL"),
        (viewer, [{"type": "image", "path": str(path)}], "must be a data URL"),
        (server, [image_part(PHOTO)], "--text-only"),
    ):
        status, reply = target.ask(CHAT, {"messages": asking(*parts), "stream": True})
        assert status == 400 and words in reply["error"]["message"]
    assert viewer.ask(CHAT, b"", {"Content-Length": str(65 << 20)})[0] == 413


def test_only_an_image_loads_pillow_and_none_loads_numpy(viewer, server):
    viewer.ask(CHAT, {"messages": asking(image_part(PHOTO))} | GREEDY)
    with_images, without = (Path(f"/proc/{each.process.pid}/maps").read_text() for each in (viewer, server))
    assert "/PIL/" in with_images and "/PIL/" not in without and "/numpy/" not in with_images


def test_logits_take_any_form_of_image(seeing, loaded, engine, tmp_path):
    case, small = seeing[0], noise(16, 24)
    PHOTO.save(path := tmp_path / "photo.png")
    ids = case.prompt("a", PHOTO, "b", small)
    got, plain, same = loaded.logits_batch([ids, [1, 2], ids], images=[[path, saved(small)], None, [PHOTO, small]])
    want = case.oracle(ids, [PHOTO, small])
    assert np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want) and plain.shape[0] == 2
    np.testing.assert_allclose(same, got, atol=MARGIN)
    for call, words in (
        (lambda: loaded.logits(ids, images=[small, PHOTO]), r"take \[6, 40\] tokens.*have \[40, 6\]"),
        (lambda: loaded.logits(ids, images=PHOTO), "must be a list"),
        (lambda: loaded.logits_batch([ids, ids], images=[[PHOTO, small]]), "each of the 2 sequences"),
        (lambda: engine.logits([1], images=[PHOTO]), "text-only"),
    ):
        with pytest.raises(qrun.RunError, match=words):
            call()


def test_the_terminal_takes_images(seeing, loaded, tmp_path):
    def run(*flags, typed=""):
        command = [*QRUN, seeing[1], "--max-tokens", "6", "--temperature", "0", "--threads", "1", *flags]
        return subprocess.run(command, input=typed.encode(), capture_output=True, check=True).stdout.decode()

    PHOTO.save(first := tmp_path / "first.png")
    OTHER.save(second := tmp_path / "second one.png")
    want = loaded.generate(asking(image_part(PHOTO), image_part(OTHER)), **GREEDY) + "\n"
    assert run("--prompt", QUESTION, "--image", first, "--image", second) == want
    assert run("--chat", "--image", first, typed=f"/image '{second}'\n{QUESTION}\n") == want
    missing = serving.qrun(seeing[1], "--prompt", "a", "--image", tmp_path / "none.png")
    assert missing.returncode == 1 and missing.stderr.startswith("qrun: Cannot read the image")


def test_info_tells_of_the_tower_and_the_fp8_cache(seeing):
    facts = _info.gather(Artifact(seeing[1]))
    rows = " ".join(_info.describe(facts).split())
    assert "Images yes, of up to 64 tokens" in rows and "Multi-token head none" in rows and " in FP8)" in rows
    del facts["tower"], facts["draft"], facts["targets"]["cpu"]["fp8_cache_bytes_per_token"]  # as in older artifacts
    rows = " ".join(_info.describe(facts).split())
    assert "Images no" in rows and "FP8" not in rows


@slow
def test_a_fleet_takes_large_images_and_passes_its_options_on(seeing, hosts):
    flags = "--ray", "--threads", 1, "--max-image-tokens", 12, "--allowed-media-domains", hosts[0].address
    with Fleet(seeing[1], *flags, "--speculate", "ngram", "--kv-cache-dtype", "fp8") as fleet:
        large = image_part(saved(PHOTO) + bytes(15 << 20))  # its body is over a text-only model's limit
        named = {"type": "image_url", "image_url": {"url": f"http://{hosts[0].address}/photo.png"}}
        replies = [fleet.ask(CHAT, {"messages": asking(part)} | GREEDY) for part in (large, named)]
    assert [status for status, _ in replies] == [200, 200]
    first, second = (reply["usage"] for _, reply in replies)
    assert first["prompt_tokens"] == second["prompt_tokens"] == len(written(seeing[0], PHOTO)) - 40 + 8
    assert second["prompt_tokens_details"]["cached_tokens"] > 16


@slow
def test_the_shared_checkpoint_whose_template_knows_no_images(shared, tmp_path):
    case = shared / "checkpoints/architectures/ct-mixed-qwen35-moe"
    qcompile.compile(case / "model", target="cpu", output=tmp_path / "artifact")
    with Server(tmp_path / "artifact", "--threads", 1) as server:
        asked = {"messages": asking(image_part((case / "image.png").read_bytes()))}
        tokens, (status, reply) = server.ask("/tokenize", asked)[1]["tokens"], server.ask(CHAT, asked | GREEDY)
    assert (status, reply["usage"]["prompt_tokens"]) == (200, len(tokens))
    image = np.load(case / "expected.npz")["image_tokens"][2:10].tolist()
    assert tokens[tokens.index(image[0]) :][:8] == image
