"""First audio over WebRTC against the realtime socket, on loopback, for typed and spoken questions in turn.

A call's first audio is the arrival of `output_audio_buffer.started`, which leaves with the first packet of speech.
The server is `omni serve`, and both microphones are open all the time.
What a client's own jitter buffer adds is left out, as is a socket client's player.
"""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np

from benchmarks.turns import PER_MS, WHOLE, say, silence
from omni import Pipeline
from tests.deployments.peer import webrtc_call
from tests.deployments.servers import b64, realtime
from tests.test_recipes import serving

SESSION = {"type": "realtime", "max_output_tokens": 12, "seed": 0}
FRAME = 20 * PER_MS  # bytes


def over_socket(url: str, text: str, speech: bytes | None) -> float:
    """Seconds from the question's start."""
    answered = threading.Event()
    with realtime(url, **SESSION, cache_salt="socket") as call, ThreadPoolExecutor(1) as threads:
        began = time.monotonic()

        def microphone(sound: bytes) -> None:
            for number in range(len(sound) // FRAME):
                if answered.wait(began + 0.02 * number - time.monotonic()):
                    return
                call.send("input_audio_buffer.append", audio=b64(sound[number * FRAME :][:FRAME]))

        threads.submit(microphone, (speech or b"") + silence(5000))
        if speech is None:
            call.say(text)
            call.send("response.create")
        call.until("response.output_audio.delta")
        answered.set()
        return time.monotonic() - began


async def over_webrtc(url: str, text: str, speech: bytes | None) -> float:
    async with webrtc_call(url) as peer:
        peer.send("session.update", session=SESSION | {"cache_salt": "webrtc"})
        await peer.until("session.updated")
        await asyncio.sleep(0.5)
        began = time.monotonic()
        if speech is None:
            peer.ask(text)
        else:
            peer.microphone.say(np.frombuffer(speech, "<i2") / np.float32(32768))
        await peer.until("output_audio_buffer.started")
        return time.monotonic() - began


if __name__ == "__main__":
    with Pipeline("lite", runtime="local") as lite:
        questions = [(text, say(lite, text, number)) for number, text in enumerate(WHOLE[:9])]
    with serving("lite", "--set", "server.webrtc=true") as (client, _):
        address = str(client.base_url).removesuffix("/v1/")
        for kind in ("typed", "spoken"):
            lags = []
            for text, speech in questions:
                arguments = address, text, speech if kind == "spoken" else None
                lags.append(1000 * (asyncio.run(over_webrtc(*arguments)) - over_socket(*arguments)))
            print(f"{kind}: WebRTC is later by a median of {median(lags):.0f} ms ({min(lags):.0f} to {max(lags):.0f})")
