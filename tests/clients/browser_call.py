"""OpenAI's JS agents SDK holds a spoken call in Chromium, and interrupts it. It prints what the page saw.

Run it in a new network namespace, where the browser finds no other interface than loopback.
"""

import fcntl
import json
import socket
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

import omni
from tests.deployments.servers import client_of, listening, served

BUNDLE = Path(sys.prefix, "agents-js/node_modules/@openai/agents-realtime/dist/bundle")
CALL = """async ([url, apiKey]) => {
  const { RealtimeAgent, RealtimeSession, OpenAIRealtimeWebRTC } = await import("/sdk/openai-realtime-agents.mjs");
  const transport = new OpenAIRealtimeWebRTC({ baseUrl: url });
  const session = new RealtimeSession(new RealtimeAgent({ name: "Guide" }), { transport, tracingDisabled: true });
  const errors = [];
  session.on("error", error => errors.push(JSON.stringify(error)));
  const next = type => new Promise((resolve, reject) => {
    transport.on(type, resolve);
    setTimeout(() => reject(new Error(`no ${type}; ${errors}`)), 60000);
  });
  const sleep = ms => new Promise(resolve => setTimeout(resolve, ms));
  const energy = async () => {
    const stats = [...(await transport.connectionState.peerConnection.getStats()).values()];
    return stats.find(each => each.type === "inbound-rtp").totalAudioEnergy;
  };
  await session.connect({ apiKey });
  await next("output_audio_buffer.stopped");
  const afterAnswer = await energy();

  session.sendMessage("Tell me a long story about a lighthouse.");
  await next("output_audio_buffer.started");
  await sleep(1500);
  const cleared = next("output_audio_buffer.cleared");
  session.interrupt();
  await cleared;
  await sleep(700);
  const afterInterruption = await energy();
  await sleep(1000);
  const texts = session.history.map(item => [item.role, item.content[0].transcript ?? item.content[0].text]);
  const result = { errors, texts, callId: transport.callId, energy: [afterAnswer, afterInterruption, await energy()] };
  session.close();
  return result;
}"""


def main():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    with socket.socket() as handle:
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running
    site = Starlette(routes=[Route("/", lambda _: HTMLResponse("")), Mount("/sdk", StaticFiles(directory=BUNDLE))])
    with listening(site) as origin, tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        server = {"webrtc": True, "api_key": "sesame", "origins": [origin]}
        settings = {"server": server, "thinker.sampling.temperature": 0}
        with omni.Pipeline("lite", runtime="local", overrides=settings) as lite, served(lite) as url:
            question = lite.generate(inputs={"text": "What is the capital of France?"}, voice="john", seed=1).audio
            omni.Audio(np.pad(question.samples, 3 * question.sample_rate), question.sample_rate).save(f"{folder}/q.wav")
            flags = [
                "--use-fake-ui-for-media-stream",
                "--use-fake-device-for-media-stream",
                f"--use-file-for-fake-audio-capture={folder}/q.wav%noloop",
                "--autoplay-policy=no-user-gesture-required",
                "--allow-loopback-in-peer-connection",
                "--disable-features=WebRtcHideLocalIpsWithMdns",
            ]
            page = playwright.chromium.launch(executable_path=sys.argv[1], args=flags).new_page()
            page.goto(origin)
            secret = client_of(url, "sesame").realtime.client_secrets.create().value
            print(json.dumps(page.evaluate(CALL, [f"{url}/v1/realtime/calls", secret])))


if __name__ == "__main__":
    main()
