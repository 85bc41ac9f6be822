"""The page in headless Chromium, with a fake microphone and camera. SCREENSHOTS=FOLDER keeps pictures of it."""

import contextlib
import io
import os
import re
import shutil
import socket
import socketserver
import threading
from dataclasses import replace
from pathlib import Path
from select import select
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from starlette.routing import Mount, Router

import omni
from deployments.openai.realtime.websocket import RealtimeSocket
from deployments.web import create_app
from tests import toys
from tests.deployments import servers
from tests.omni.media.files import image_file
from tests.stages.moshi import reference
from tests.stages.moshi.conftest import UNTIMED
from tests.support import eventually

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)

PREFIX = "/some/where"
KEY = "sesame"
# Records the microphone's and the camera's tracks, and when each piece of speech is to start and end, in samples.
# A device waits for `permission`, and a picture for `decoding`: see `delayed`.
SPY = """window.pieces = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (at) {
  pieces.push([Math.round(at * 24000), Math.round(at * 24000) + this.buffer.length]);
  start.call(this, at);
};
window.tracks = [];
const ask = MediaDevices.prototype.getUserMedia;
MediaDevices.prototype.getUserMedia = async function (wanted) {
  await window.permission;
  const stream = await ask.call(this, wanted);
  tracks.push(...stream.getTracks());
  return stream;
};
const decode = createImageBitmap;
window.createImageBitmap = async file => {
  const [image] = await Promise.all([decode(file), window.decoding]);
  return image;
};"""
# Gives whether the page kept the browser from handling the files itself.
TRANSFER = """([kind, files, text]) => {
  const data = new DataTransfer(), options = { bubbles: true, cancelable: true };
  for (const bytes of files) data.items.add(new File([Uint8Array.from(bytes)], "a.png", { type: "image/png" }));
  if (text) data.setData("text/plain", text);
  const events = kind === "paste"
    ? [new ClipboardEvent(kind, { clipboardData: data, ...options })]
    : ["dragover", kind].map(each => new DragEvent(each, { dataTransfer: data, ...options }));
  return events.every(event => !document.querySelector("#log").dispatchEvent(event));
}"""
GATE = threading.Event()


@omni.stage(
    name="thinker",
    inputs={"messages": "list", **{name: omni.Port("list", optional=True) for name in ("clips", "images")}},
    outputs={"text": "text", "words": "list"},
)
class Reciter(omni.Stage):
    """Recites all messages but the assistant's, and counts those. Its context is 200 characters.

    It adds the shade of each picture. After `slowly` it writes on until GATE is set, after `wait` or a spoken turn it
    begins only then, after `hush` it says nothing, and after `recall` it gives its own last reply.
    """

    def prepare(self, task, inputs):
        turns = [(turn["role"], turn["content"][-1].get("text", "")) for turn in inputs["messages"]]
        asked, own = ([text for role, text in turns if (role == "assistant") == side] for side in (False, True))
        if len("".join(asked)) > 200:
            raise omni.InvalidRequest("the context is 200 characters", "messages", "context_length_exceeded")
        text = f"I said <{own[-1]}>" if asked[-1] == "recall" else f"{'|'.join(asked)} after {len(own)}."
        if shades := [Image.open(io.BytesIO(image)).getpixel((0, 0))[0] for image in inputs.get("images", ())]:
            text += f" Shades {shades}."
        return {"text": text, "last": asked[-1]}

    def step(self, batch):
        (task,) = batch
        if task.inbox:
            task.state = task.inbox.popleft()
        if task.state["last"] in ("wait", "") and not GATE.wait(0.05):
            return
        if task.state["last"] != "hush" and (text := task.state.pop("text", None)):
            task.emit(text=text, words=[len(text)])
        elif task.state["last"] == "slowly" and not GATE.wait(0.05):
            task.emit(text="\nmore")
        else:
            task.finish()


@omni.stage(inputs={"words": "list"}, outputs={"audio": "audio"}, per_chunk=True)
def talker(words):
    return {"samples": np.arange(4800, dtype=np.float32) / 32768, "sample_rate": 24_000, "text_end": words[0]}


class Proxy(socketserver.ThreadingTCPServer):
    """Stands between the browser and a server. Its mode is `open`, `502`, or `silent`, which passes nothing on."""

    daemon_threads = True

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), None)
        self.target = ("127.0.0.1", urlsplit(url).port)
        self.mode = "open"
        self.links = set()
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, browser, _):
        self.links.add(browser)
        with contextlib.suppress(OSError), socket.create_connection(self.target) as server:
            while (ready := select([browser, server], [], [], 60)[0]) and (data := ready[0].recv(1 << 16)):
                if self.mode == "502" and ready[0] is browser and b"/v1/" in data:
                    browser.sendall(b"HTTP/1.1 502 Bad Gateway\r\nConnection: close\r\n\r\n<h1>Bad Gateway</h1>")
                    break
                if self.mode != "silent":
                    (server if ready[0] is browser else browser).sendall(data)
        self.links.discard(browser)

    def cut(self, mode):
        self.mode = mode
        for link in list(self.links):
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def served(graph, **overrides):
    """Under a route prefix."""
    with omni.Pipeline(graph, runtime="local", overrides=overrides) as pipeline, contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(servers, "create_app", lambda each: Router([Mount(PREFIX, create_app(each))]))
            url = stack.enter_context(servers.served(pipeline))
        yield url + PREFIX


@pytest.fixture(scope="module")
def url():
    with served(omni.Graph([Reciter, replace(talker, voices=("default", "john"))])) as url:
        yield url


@pytest.fixture
def proxy(url):
    with Proxy(url) as proxy:
        yield proxy
        proxy.shutdown()


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """What the microphone hears, each time that it is turned on."""
    return tmp_path_factory.mktemp("microphone") / "said.wav"


@pytest.fixture(scope="module")
def browser(recording):
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "install Chromium, or name it in CHROMIUM"
    fakes = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={recording}%noloop"]
    closed = ["--disable-quic", "--host-resolver-rules=MAP named.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*fakes, *closed])


@pytest.fixture
def visit(browser, recording):
    GATE.clear()
    omni.Audio(np.zeros(1000, np.float32), 24_000).save(recording)
    pages = []
    errors = []
    asked = []

    def visit(url, clock=False, **options):
        usual = {"viewport": {"width": 820, "height": 620}, "permissions": ["microphone", "camera"]}
        pages.append(page := browser.new_page(**usual | options))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: request.url.startswith((url, "blob:", "data:")) or asked.append(request.url))
        page.add_init_script(f"if (window.MediaDevices) {{ {SPY} }}")
        if clock:
            page.clock.install()
        page.goto(url)
        return page

    yield visit
    for page in pages:
        page.context.close()
    assert errors == []
    assert asked == []


@pytest.fixture
def page(visit, url):
    return visit(url)


def keep(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def button(page, name):
    return page.get_by_role("button", name=name)


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def last_reply(page):
    return page.locator(".assistant").last


def converse(page, text, reply):
    send(page, text)
    expect(last_reply(page)).to_contain_text(reply)
    expect(button(page, "Stop")).to_be_disabled()


def grey(shade):
    return image_file(np.full((60, 80, 3), shade, np.uint8))


def choose(page, data, name="a.png"):
    page.locator("#file").set_input_files({"name": name, "mimeType": "image/png", "buffer": data})


def transfer(page, kind, *files, text=""):
    return page.evaluate(TRANSFER, [kind, [list(file) for file in files], text])


@contextlib.contextmanager
def delayed(page, what):
    page.evaluate(f"() => {{ window.{what} = new Promise(go => window.go = go) }}")
    yield
    page.evaluate("go()")


def live_tracks(page):
    return page.evaluate("tracks.filter(track => track.readyState === 'live').length")


def test_talking_typing_and_interrupting(visit, recording, lite_url, question):
    omni.Audio(np.pad(question.samples, (22_050, 44_100)), question.sample_rate).save(recording)
    page = visit(lite_url)
    button(page, "Settings").click()
    page.get_by_label("Voice").select_option("john")
    button(page, "Settings").click()
    expect(button(page, "Picture")).to_be_hidden()
    assert transfer(page, "drop", grey(0))
    expect(page.get_by_role("alert")).to_contain_text("takes no pictures")
    with delayed(page, "permission"):
        button(page, "Talk").click()
        send(page, "word " * 20_000)
        expect(page.get_by_role("alert")).to_contain_text("message is too long")
    expect(page.locator(".user")).to_contain_text("capital of France")
    expect(page.get_by_role("alert")).to_be_empty()
    expect(last_reply(page)).to_contain_text(re.compile("Paris.*First audio after"))
    expect(button(page, "Stop")).to_be_disabled()

    page.evaluate("pieces = []")
    send(page, "Why is the sky blue?")
    page.wait_for_function("() => pieces.at(-1)?.[1] - pieces[0]?.[0] > 6 * 24000")
    page.wait_for_timeout(3000)
    written = last_reply(page).locator(".words").text_content()
    button(page, "Stop").click()
    expect(last_reply(page)).to_contain_text("not spoken")
    assert last_reply(page).locator(".words").text_content().startswith(written)
    assert 10 < len(last_reply(page).locator(".spoken").text_content()) < len(written)
    expect(page.get_by_role("alert")).to_be_empty()
    keep(page, "playground")


def test_turning_the_microphone_off_ends_a_turn_in_mid_sentence(visit, recording, lite_url, lite):
    said = lite.generate(inputs={"text": "I would like to order, um,"}, voice="john", seed=4).audio
    omni.Audio(np.pad(said.samples, (11_025, 22_050)), said.sample_rate).save(recording)
    page = visit(lite_url)
    button(page, "Talk").click()
    expect(page.locator(".user")).to_have_text("…")
    page.wait_for_timeout(1000 * said.duration + 300)
    expect(page.locator(".assistant")).to_have_count(0)
    button(page, "Talk").click()
    expect(page.locator(".user")).to_contain_text("to order")
    button(page, "Stop").click()


def test_the_key_gapless_speech_and_markup_as_text(visit):
    with served(toys.with_vision, **{"server.api_key": KEY}) as url:
        page = visit(url)
        for key, answer in [("wrong", "does not accept"), ("é =", "cannot send"), (KEY, re.compile("^$"))]:
            page.get_by_label("API key").fill(key)
            expect(page.locator("#notice")).to_be_empty()
            button(page, "Connect").click()
            expect(page.locator("#notice")).to_contain_text(answer)
        converse(page, markup := "<img src=x onerror=alert()><b>24000 333 1 7000</b>", "samples")
        expect(page.locator(".user")).to_have_text(markup)
        starts, ends = zip(*page.evaluate("pieces"), strict=True)
        assert starts[1:] == ends[:-1]
        assert ends[-1] - starts[0] == 31_334

        button(page, "Settings").click()
        page.get_by_label("System prompt").fill("Kept.")
        stored = page.evaluate("JSON.stringify([localStorage, sessionStorage, document.cookie])")
        assert "Kept." in stored
        assert KEY not in stored


def test_a_picture_can_be_chosen_pasted_dropped_and_removed(visit, url):
    page = visit(url, permissions=["clipboard-read", "clipboard-write"])
    alert = page.get_by_role("alert")
    attached = page.get_by_alt_text("Attached")
    expect(page.get_by_label("Message")).to_be_focused()
    choose(page, b"no picture", "<b>.heic")
    expect(alert).to_contain_text("cannot read “<b>.heic”")
    transfer(page, "paste", grey(10), text="cells of a spreadsheet")
    expect(alert).to_contain_text("cannot read")
    transfer(page, "drop", grey(10), grey(20))
    expect(alert).to_contain_text("one picture")
    assert transfer(page, "drop", grey(50))
    expect(attached).to_be_visible()
    expect(alert).to_be_empty()
    converse(page, "one", "Shades [50].")

    copy = """bytes => navigator.clipboard.write([
      new ClipboardItem({ "image/png": new Blob([Uint8Array.from(bytes)], { type: "image/png" }) })])"""
    page.evaluate(copy, list(grey(100)))
    page.keyboard.press("ControlOrMeta+V")
    expect(attached).to_be_visible()
    converse(page, "two", "Shades [50, 100].")

    for control, reply in [("Remove", "three after 2. Shades [50, 100]."), ("New conversation", "three after 0.")]:
        choose(page, grey(150))
        expect(attached).to_be_visible()
        keep(page, "pictures")
        button(page, control).click()
        expect(attached).to_be_hidden()
        converse(page, "three", reply)
    expect(last_reply(page)).not_to_contain_text("Shades")


def test_a_question_never_leaves_without_its_picture(visit, url):
    page = visit(url, clock=True)
    alert = page.get_by_role("alert")
    box = page.get_by_label("Message")
    expect(box).to_be_visible()
    with delayed(page, "decoding"):
        choose(page, grey(10))
        choose(page, grey(200))
        send(page, "one")
        page.keyboard.press("Enter")
        expect(page.get_by_text("Loading the picture")).to_be_visible()
        keep(page, "loading")
    expect(last_reply(page)).to_contain_text("one after 0. Shades [200].")
    expect(button(page, "Stop")).to_be_disabled()

    for give_up in (button(page, "Remove").click, lambda: page.clock.fast_forward(30_000)):
        with delayed(page, "decoding"):
            choose(page, grey(10))
            send(page, "two")
            expect(box).not_to_be_editable()
            give_up()
            expect(box).to_be_editable()
        expect(box).to_have_value("two")
    expect(alert).to_contain_text("cannot read")

    with delayed(page, "permission"):
        button(page, "Camera").click()
        button(page, "Send").click()
        expect(alert).to_contain_text("camera shows nothing yet")
    expect(alert).to_be_empty()
    converse(page, "two", "one|two after 1. Shades [200, ")
    expect(page.locator(".user")).to_have_text(["one", "two"])


def test_a_spoken_question_waits_for_its_picture_and_shows_that_it_waits(visit, url, recording, question):
    omni.Audio(np.pad(question.samples, (2205, 0)), question.sample_rate).save(recording)
    page = visit(url)
    waiting = page.get_by_text("Waiting for the reply")
    send(page, "wait")
    with delayed(page, "decoding"):
        choose(page, grey(200))
        button(page, "Talk").click()
        expect(page.locator(".user").first).to_contain_text("Interrupted before the reply began")
        expect(waiting).to_be_visible()
        GATE.set()
        page.wait_for_timeout(300)
        expect(page.locator(".assistant")).to_have_count(0)
    expect(last_reply(page)).to_contain_text("Shades [200].")

    GATE.clear()
    button(page, "Talk").dblclick()  # off and on, so the question comes again, now with no picture
    expect(waiting).to_be_visible()
    GATE.set()
    expect(last_reply(page)).to_contain_text("after 1. Shades [200].")


def test_a_waiting_question_shows_and_never_ends_without_a_word(page):
    waiting = page.get_by_text("Waiting for the reply")
    replay = button(page, "Replay").first
    converse(page, "one", "one after 0.")
    send(page, "wait")
    expect(waiting).to_be_visible()
    expect(replay).to_be_disabled()
    keep(page, "waiting")
    GATE.set()
    expect(last_reply(page)).to_contain_text("one|wait after 1.")
    expect(waiting).to_be_hidden()
    expect(replay).to_be_enabled()

    GATE.clear()
    send(page, "wait")
    button(page, "Stop").press("Enter")
    expect(page.locator(".user").last).to_contain_text("Stopped before the reply began")
    expect(waiting).to_be_hidden()
    expect(page.get_by_label("Message")).to_be_focused()
    send(page, "hush")
    expect(page.locator(".user").last).to_contain_text("The reply was empty")
    expect(waiting).to_be_hidden()


def test_the_microphone_is_off_whenever_it_shows_off_and_its_faults_are_explained(page):
    talk = button(page, "Talk")
    with delayed(page, "permission"):
        talk.dblclick()
    page.wait_for_function("() => tracks.length")
    for on in (False, True):
        expect(talk).to_have_attribute("aria-pressed", str(on).lower())
        page.wait_for_function(f"() => tracks.length >= {1 + on}")
        assert live_tracks(page) == on
        talk.click()
    assert live_tracks(page) == 0

    fail = "name => { navigator.mediaDevices.getUserMedia = async () => { throw new DOMException('raw', name) } }"
    for fault, advice in [("NotAllowed", "Allow it"), ("NotFound", "Connect one"), ("NotReadable", "Close other")]:
        page.evaluate(fail, f"{fault}Error")
        talk.click()
        expect(page.get_by_role("alert")).to_contain_text(advice)
        expect(talk).to_have_attribute("aria-pressed", "false")


def test_a_text_that_is_too_long_is_refused_and_never_cut(page):
    converse(page, "one", "one after 0.")
    for length in (300, 1_000_001):
        send(page, "x" * length)
        expect(page.get_by_role("alert")).to_contain_text("too long")
        assert page.get_by_label("Message").input_value() == "x" * length
        expect(page.locator(".user")).to_have_text(["one"])
    converse(page, "two", "one|two after 1.")
    converse(page, "y" * 197, "two|yyy")
    expect(page.locator(".turn", has_text="does not remember")).to_contain_text(["one", "one after 0."])

    prompt = page.get_by_label("System prompt")
    alert = page.get_by_role("alert")
    button(page, "Settings").click()
    prompt.fill("z" * 30_000)
    prompt.fill("z" * 1_000_001)
    expect(alert).to_contain_text("left as it was. The new one is too long")
    assert len(prompt.input_value()) == 30_000
    send(page, "three")
    expect(alert).to_contain_text("The system prompt in Settings is too long")
    expect(page.get_by_label("Message")).to_have_value("three")
    keep(page, "long")
    prompt.fill("z")
    expect(alert).to_be_empty()


def test_a_follow_up_keeps_the_text_and_marks_what_was_not_spoken(page):
    send(page, "slowly")
    first = page.locator(".assistant").first
    expect(first).to_contain_text("more " * 20)
    send(page, "recall")
    expect(last_reply(page)).to_contain_text("I said <")
    expect(first).to_contain_text("more " * 19)
    expect(first.locator(".unspoken")).to_contain_text("more " * 19)
    expect(last_reply(page)).to_contain_text(f"I said <{first.locator('.spoken').text_content()}>")
    expect(first.locator(".stage")).to_have_text(["text", "audio"])


def test_sending_nothing_is_explained_and_sending_twice_sends_once(page):
    twice = """texts => { for (const text of texts) {
      if (text) document.querySelector("#text").value = text;
      document.querySelector("#ask").requestSubmit();
    } }"""
    send(page, "  ")
    expect(page.get_by_role("alert")).to_have_text("Type a message first.")
    for texts, reply in [(["one", None], "one after 0."), (["two", None], "one|two after 1."), ("34", "two|3|4 after")]:
        page.evaluate(twice, list(texts))
        expect(last_reply(page)).to_contain_text(reply)
        expect(button(page, "Stop")).to_be_disabled()
        expect(page.get_by_role("alert")).to_be_empty()
    expect(page.locator(".user")).to_have_text(["one", "two", "3", "4"])


def test_a_lost_connection_comes_back_with_the_conversation(visit, proxy):
    page = visit(proxy.url + PREFIX)
    converse(page, "one", "one after 0.")
    send(page, "slowly")
    expect(last_reply(page)).to_contain_text("more")
    proxy.cut("502")
    expect(page.get_by_role("status")).to_contain_text("Connection lost")
    expect(last_reply(page)).to_contain_text("Cut off")
    send(page, "two")
    expect(page.get_by_label("Message")).to_have_value("two")
    expect(page.get_by_role("alert")).to_be_empty()
    keep(page, "lost")
    proxy.mode = "open"
    expect(page.get_by_role("status")).to_be_empty()
    converse(page, "two", "one|slowly|two after 2.")


def test_a_bad_gateway_is_retried_but_not_for_ever_and_a_silent_network_is_noticed(visit, proxy):
    proxy.mode = "502"
    page = visit(proxy.url + PREFIX, clock=True)
    status = page.get_by_role("status")
    expect(status).to_have_text("Connection lost. Reconnecting…")
    pass_time(page, lambda: "Check the network" in status.text_content())
    proxy.mode = "open"
    button(page, "Try now").click()
    converse(page, "one", "one after 0.")
    expect(status).to_be_empty()

    proxy.mode = "silent"
    send(page, "two")
    pass_time(page, lambda: page.get_by_label("Message").input_value() == "two")
    expect(status).to_contain_text("Connection lost")
    proxy.cut("open")
    expect(status).to_be_empty()
    converse(page, "two", "one|two after 1.")


def pass_time(page, until):
    for _ in range(200):
        if until():
            return
        page.clock.fast_forward(15_000)
        page.wait_for_timeout(20)
    raise AssertionError("it never happened")


def test_an_idle_socket_is_opened_again_when_it_is_needed(page, monkeypatch):
    monkeypatch.setattr(RealtimeSocket, "idle_seconds", 1)
    with page.expect_websocket() as opened:
        converse(page, "one", "one after 0.")
    if not opened.value.is_closed():
        opened.value.wait_for_event("close")
    expect(page.get_by_role("status")).to_be_empty()
    converse(page, "two", "one|two after 1.")


def test_a_host_name_that_the_server_does_not_trust_is_explained(visit, url):
    page = visit(url.replace("127.0.0.1", "named.test"))
    expect(page.get_by_text("server.origins")).to_be_visible()


def test_the_log_follows_a_reply_unless_it_is_scrolled_up_and_its_end_moves_the_focus(page):
    log = page.locator("#log")
    at_end = "log => log.scrollHeight - log.scrollTop - log.clientHeight < 30"

    def grow():
        height = log.evaluate("log => log.scrollHeight")
        page.wait_for_function(f"() => document.querySelector('#log').scrollHeight > {height + 100}")

    send(page, "slowly")
    grow()
    assert log.evaluate(at_end)
    log.evaluate("log => { log.scrollTop = 10 }")
    grow()
    assert log.evaluate("log => log.scrollTop") == 10
    log.evaluate("log => { log.scrollTop = log.scrollHeight; log.dispatchEvent(new Event('scroll')) }")
    grow()
    assert log.evaluate(at_end)

    button(page, "Stop").focus()
    GATE.set()
    expect(page.get_by_label("Message")).to_be_focused()


def test_settings_outlast_a_reload_and_a_new_conversation(page):
    button(page, "Settings").click()
    page.get_by_label("Voice").select_option("john")
    page.get_by_label("System prompt").fill("Be brief")
    page.reload()
    converse(page, "one", "Be brief|one after 0.")
    button(page, "Settings").click()
    expect(page.get_by_label("Voice")).to_have_value("john")
    page.get_by_label("System prompt").fill("Be kind")
    send(page, "slowly")
    expect(last_reply(page)).to_contain_text("Be kind|one|slowly after 1.")
    button(page, "New conversation").click()
    expect(page.locator(".turn")).to_have_count(0)
    converse(page, "two", "Be kind|two after 0.")


def test_a_reply_has_a_timeline_and_the_newest_can_be_replayed_and_saved(page, url):
    converse(page, "one", "one after 0.")
    expect(last_reply(page).locator(".stage")).to_have_text(["thinker", "talker"])
    with page.expect_download() as audio:
        button(page, "Save audio").click()
    with page.expect_download() as text:
        button(page, "Save text").click()
    np.testing.assert_allclose(servers.wav_samples(audio.value.path().read_bytes()), np.arange(4800), atol=1)
    assert text.value.path().read_text() == "one after 0."
    page.evaluate("pieces = []")
    button(page, "Replay").click()
    assert sum(end - start for start, end in page.evaluate("pieces")) == 4800
    converse(page, "recall", "I said <one after 0.>")  # cutting a replay short changes nothing

    for count in range(3, 22):
        send(page, "a")
        expect(button(page, "Save text")).to_have_count(count)
    expect(button(page, "Replay")).to_have_count(20)
    expect(page.locator(".assistant").first.get_by_role("button")).to_have_text(["Save text"])
    expect(page.locator(".assistant").first).to_contain_text("no longer kept")

    # A hundred real exchanges would take too long.
    fill = "async url => { const { Turn } = await import(url); for (let n = 0; n < 200; n++) new Turn(n, 'user') }"
    page.evaluate(fill, f"{url}/?file=log.js")
    expect(page.locator(".turn")).to_have_count(200)
    assert "Earlier turns" in page.locator("#log").evaluate("log => getComputedStyle(log, '::before').content")


def test_the_controls_fit_a_phone_and_a_finger(visit, url):
    page = visit(url, viewport={"width": 360, "height": 680}, is_mobile=True, has_touch=True)
    converse(page, "one", "one after 0.")
    button(page, "Settings").tap()
    button(page, "Camera").tap()
    expect(page.locator("video")).to_be_visible()
    choose(page, grey(100))
    expect(page.get_by_alt_text("Attached")).to_be_visible()
    keep(page, "phone")
    boxes = [control.bounding_box() for control in page.locator(":is(button, select, textarea):visible").all()]
    assert len(boxes) == 14
    for box in boxes:
        assert min(box["width"], box["height"]) >= 44
        assert 0 <= box["x"] <= 360 - box["width"]


def test_only_the_pages_own_files_are_served_and_run(page, url):
    for name in ("__init__.py", "../index.html", ""):
        assert page.request.get(f"{url}/?file={name}").status == 404
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


def test_a_duplex_call_lasts_while_the_microphone_is_on(visit, tmp_path):
    with served(reference.build(tmp_path), **UNTIMED) as url:
        page = visit(url)
        expect(page.locator("#text")).to_be_hidden()
        button(page, "Talk").click()
        expect(page.locator(".turn.assistant .spoken").first).to_have_text(re.compile(".{10}", re.DOTALL))
        page.wait_for_function("() => pieces.length > 8")
        button(page, "Talk").click()
        eventually(lambda: not httpx.get(f"{url}/stats", trust_env=False).json()["requests"])
        expect(page.locator("#notice")).to_be_empty()
