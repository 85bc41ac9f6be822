// Turns the microphone into pieces of 16-bit PCM, 20 ms each.
import { Device } from "./device.js";
import { $ } from "./dom.js";

const CLOSING_SECONDS = 5;  // of silence, which end a turn that is still open, even in mid-sentence
const WORKLET = URL.createObjectURL(new Blob([`
  registerProcessor("tap", class extends AudioWorkletProcessor {
    held = [];
    process([[samples]]) {
      if (samples) this.held.push(...samples);
      if (this.held.length >= sampleRate / 50) {
        this.port.postMessage(Int16Array.from(this.held.splice(0), x => Math.max(-32768, Math.min(32767, x * 32768))));
      }
      return true;
    }
  })`], { type: "text/javascript" }));

// `onStart` gets the sample rate, and `onAudio` each piece in base64.
export function createMicrophone(onStart, onAudio) {
  const constraints = { audio: { echoCancellation: true, channelCount: 1 } };
  return new Device("microphone", $("talk"), constraints, async (stream, signal) => {
    const context = new AudioContext();
    signal.addEventListener("abort", () => context.close());
    await context.audioWorklet.addModule(WORKLET);
    if (signal.aborted) return;
    onStart(context.sampleRate);
    const tap = new AudioWorkletNode(context, "tap", { numberOfOutputs: 0 });
    tap.port.onmessage = ({ data }) => onAudio(btoa(String.fromCharCode(...new Uint8Array(data.buffer))));
    context.createMediaStreamSource(stream).connect(tap);
    signal.addEventListener("abort", () => {
      tap.port.onmessage = null;
      onAudio(btoa("\0".repeat(2 * CLOSING_SECONDS * context.sampleRate)));
    });
  });
}
