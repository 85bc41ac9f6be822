// A microphone or a camera behind its button. It is off whenever the button shows it off.
import { $, notify } from "./dom.js";

function explain(error, name) {
  switch (error.name) {
    case "NotAllowedError":
    case "SecurityError":
      return `The ${name} is blocked. Allow it in the browser's settings for this site, then try again. You can still type.`;
    case "NotFoundError":
    case "OverconstrainedError":
      return `No ${name} was found. Connect one, then try again. You can still type.`;
    default:
      return `The ${name} could not be started. Close other programs that use it, then try again. You can still type.`;
  }
}

export class Device {
  #switch = null;

  // `use(stream, signal)` starts the work on a stream, and undoes it when the signal aborts.
  constructor(name, button, constraints, use) {
    Object.assign(this, { name, button, constraints, use });
    button.addEventListener("click", () => this.on ? this.turnOff() : this.#turnOn());
  }

  get on() {
    return this.#switch !== null;
  }

  turnOff() {
    this.#switch?.abort();
    this.#switch = null;
    this.button.ariaPressed = "false";
  }

  #fail(signal, message) {
    if (signal.aborted) return;
    this.turnOff();
    notify(message);
  }

  async #turnOn() {
    if (!navigator.mediaDevices) {
      return notify(`Browsers allow the ${this.name} only on localhost or over HTTPS. Open the page that way, or type.`);
    }
    notify();
    const { signal } = this.#switch = new AbortController();
    this.button.ariaPressed = "true";
    try {
      const stream = await navigator.mediaDevices.getUserMedia(this.constraints);
      const release = () => stream.getTracks().forEach(track => track.stop());
      if (signal.aborted) return release();  // turned off while the browser was asking
      signal.addEventListener("abort", release);
      for (const track of stream.getTracks()) {
        track.onended = () => this.#fail(signal, `The ${this.name} was disconnected. Check it, then turn it on again.`);
      }
      await this.use(stream, signal);
    } catch (error) {
      this.#fail(signal, explain(error, this.name));
    }
  }
}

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

// Gives 16-bit PCM in chunks of 20 ms. `onStart` gets the sample rate, and `onAudio` each chunk in base64.
export function createMicrophone(onStart, onAudio, onStop) {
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
      onStop();
      onAudio(btoa("\0".repeat(2 * CLOSING_SECONDS * context.sampleRate)));
    });
  });
}
