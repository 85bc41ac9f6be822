"""The page in headless Chromium, with a fake microphone and camera. SCREENSHOTS=FOLDER keeps pictures of it."""

import contextlib
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import omni
from tests import toys
from tests.deployments.servers import served
from tests.omni.media.files import image_file

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)

# Records when each piece of speech is to start and end, in samples.
SPY = """window.pieces = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (at) {
  pieces.push([Math.round(at * 24000), Math.round(at * 24000) + this.buffer.length]);
  start.call(this, at);
};"""


@contextlib.contextmanager
def opened(url, *flags):
    browser = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert browser, "install Chromium, or name it in CHROMIUM"
    fakes = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    closed = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser, args=[*fakes, *closed, *flags]).new_page(
            viewport={"width": 820, "height": 500}
        )
        errors, asked = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: asked.append(request.url))
        page.add_init_script(SPY)
        page.goto(url)
        yield page
        assert errors == [] and page.locator(".error").all_text_contents() == []
        assert [each for each in asked if not each.startswith((url, "blob:", "data:"))] == []


def keep(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def test_talking_typing_and_interrupting(lite_url, question, tmp_path):
    omni.Audio(np.pad(question.samples, (22_050, 44_100)), question.sample_rate).save(tmp_path / "said.wav")
    with opened(lite_url, f"--use-file-for-fake-audio-capture={tmp_path / 'said.wav'}%noloop") as page:
        page.get_by_label("Voice").select_option("john")
        expect(page.get_by_role("button", name="Picture")).to_be_hidden()
        page.get_by_role("button", name="Talk").click()
        expect(page.locator(".user")).to_contain_text("capital of France")
        expect(page.locator(".assistant")).to_contain_text("Paris")
        expect(page.locator(".assistant small")).to_contain_text("First audio after")
        expect(page.get_by_role("button", name="Stop")).to_be_disabled()

        page.get_by_label("Message").fill("Why is the sky blue?")
        page.keyboard.press("Enter")
        expect(page.locator(".assistant small").nth(1)).to_contain_text("First audio after")
        page.wait_for_timeout(5000)
        written = page.locator(".assistant span").nth(1).text_content()
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".assistant span").nth(1)).to_contain_text("—")
        heard = page.locator(".assistant span").nth(1).text_content().removesuffix(" —")
        assert written.startswith(heard) and 10 < len(heard) < len(written)
        keep(page, "playground")


def test_the_key_pictures_gapless_speech_and_markup_as_text():
    with (
        omni.Pipeline(toys.seeing, runtime="local", overrides={"server.api_key": "sesame"}) as pipeline,
        served(pipeline) as url,
        opened(url) as page,
    ):
        page.get_by_label("API key").fill("sesame")
        page.get_by_role("button", name="Connect").click()
        file = {"name": "a.png", "mimeType": "image/png", "buffer": image_file(np.full((60, 80, 3), 200, np.uint8))}
        page.locator("#file").set_input_files(file)
        expect(page.get_by_alt_text("Attached")).to_be_visible()
        page.get_by_label("Message").fill("<img src=x onerror=alert()><b>24000 333 1 7000</b>")
        page.keyboard.press("Enter")
        expect(page.locator(".assistant")).to_contain_text("shades [200], samples")
        expect(page.locator(".user")).to_have_text("<img src=x onerror=alert()><b>24000 333 1 7000</b>")
        expect(page.get_by_role("button", name="Stop")).to_be_disabled()
        starts, ends = zip(*page.evaluate("pieces"), strict=True)
        assert starts[1:] == ends[:-1] and ends[-1] - starts[0] == 31_334

        page.get_by_role("button", name="Camera").click()
        page.wait_for_function("() => document.querySelector('video').videoWidth")
        page.get_by_label("Message").fill("And now?")
        page.keyboard.press("Enter")
        expect(page.locator(".assistant").nth(1)).to_contain_text("5 messages, shades [200, ")
        keep(page, "pictures")
