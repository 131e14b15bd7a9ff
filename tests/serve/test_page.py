"""The chat page in headless Chromium."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.images import data_url, noise, saved
from support.serving import PACED_QRUN, Server, wait_until

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
MARKUP = '<b>bold</b><img src="x" onerror="window.ran = 1"><script>window.ran = 1</script> &amp;'

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[LOOPBACK_ONLY, "--disable-quic"])


@pytest.fixture(scope="module")
def server(artifact):
    flags = "--api-key", "secret", "--served-model-name", "<i>tiny</i>", "--threads", 1
    with Server(artifact, *flags, command=PACED_QRUN) as running:
        yield running


@pytest.fixture
def page(browser, server):
    """Signed in. It must make no request elsewhere, and raise no error."""
    page, address, faults = browser.new_page(), f"http://127.0.0.1:{server.port}/", []
    page.on("request", lambda request: request.url.startswith(address) or faults.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.goto(address)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("secret")
    page.get_by_label("Message").focus()
    expect(page.get_by_role("heading")).to_have_text("<i>tiny</i>")
    yield page
    page.close()
    assert not faults


def with_fields(page, **fields):
    """Adds fields to the page's chat requests, and lists those requests."""
    sent = []

    def amend(route):
        sent.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(sent[-1] | fields))

    page.route("**/v1/chat/completions", amend)
    return sent


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_chat_shows_the_models_replies_and_their_speed(page, server):
    fields = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
    sent, history = with_fields(page, **fields), []
    for turn, question in enumerate(["Why is the river cold?", "And the town?"]):
        say(page, question)
        expect(page.locator("footer").nth(turn)).to_have_text(re.compile(r"^[\d.]+ tokens/s · 12 tokens · .*cut off"))
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        history.append({"role": "user", "content": question})
        assert sent[turn]["messages"] == history
        _, direct = server.ask(
            "/v1/chat/completions", {"messages": history} | fields, {"Authorization": "Bearer secret"}
        )
        history.append({"role": "assistant", "content": direct["choices"][0]["message"]["content"]})
        assert page.locator(".content").nth(turn).text_content() == history[-1]["content"] != ""


def test_markup_from_the_model_or_the_user_stays_text(page):
    with_fields(page, structured_outputs={"choice": [MARKUP]})
    say(page, MARKUP)
    expect(page.locator(".content")).to_have_text(MARKUP)
    expect(page.locator(".user")).to_have_text(MARKUP)
    assert page.locator("main b, main img, main script").count() == 0
    assert page.evaluate("window.ran") is None


def test_stop_cancels_the_request(page, server):
    with_fields(page, ignore_eos=True)
    cancelled = server.log.count("finish=cancelled")
    say(page, "Go on.")
    expect(page.locator("footer")).to_contain_text("tokens/s")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    wait_until(lambda: server.log.count("finish=cancelled") > cancelled)


def test_a_refused_message_shows_the_cause_and_is_not_lost(page):
    say(page, text := "far too long " * 400)
    expect(page.get_by_role("alert")).to_contain_text("maximum context length")
    expect(page.get_by_label("Message")).to_have_value(text)
    assert page.locator("article").count() == 0
    expect(page.get_by_role("button", name="Add image")).to_be_hidden()


GIVE_FILE = """async ([kind, name, bytes]) => {
  const files = new DataTransfer();
  files.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
  const event = kind === "paste" ? new ClipboardEvent(kind, { clipboardData: files, bubbles: true })
    : new DragEvent(kind, { dataTransfer: files, bubbles: true, cancelable: true });
  document.getElementById("text").dispatchEvent(event);
}"""


def test_images_are_chosen_pasted_dropped_and_sent(browser, seeing):
    files = {name: saved(noise(16, 24, seed)) for seed, name in enumerate(["chosen", "paste", "drop"])}
    with Server(seeing[1], "--threads", 1) as server, browser.new_page() as page:
        page.goto(f"http://127.0.0.1:{server.port}/")
        sent = with_fields(page, max_tokens=4)
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Add image").click()
        chosen = {"chosen": files["chosen"], "broken": b"junk"}
        chooser.value.set_files([{"name": name, "mimeType": "image/png", "buffer": chosen[name]} for name in chosen])
        for kind in ("paste", "drop"):
            page.evaluate(GIVE_FILE, [kind, kind, list(files[kind])])
        say(page, "What are these?")
        expect(page.get_by_role("alert")).to_contain_text("damaged")
        expect(page.locator("form img")).to_have_count(4)
        page.get_by_role("button", name="Remove broken").click()
        page.get_by_role("button", name="Send").click()
        expect(page.locator("footer")).to_contain_text("tokens")
        *images, text = sent[-1]["messages"][0]["content"]
        assert [image["image_url"]["url"] for image in images] == list(map(data_url, files.values()))
        assert text == {"type": "text", "text": "What are these?"} and not page.locator("form img").count()
        assert page.locator(".user img").evaluate_all("all => all.map((each) => each.naturalWidth)") == [24] * 3
