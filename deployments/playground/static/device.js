// A microphone or a camera behind its button. It is off whenever the button shows it off.
import { notify } from "./dom.js";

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
