// A call to a model that listens while it speaks, over the Live socket. It lasts while the microphone is on.
import { notify } from "./dom.js";
import { clearLog, Turn } from "./log.js";
import { pcmOf, Player } from "./player.js";
import { openSocket } from "./server.js";
import { settings } from "./settings.js";

const PAUSE_MS = 2000;  // between words, that begin a new paragraph

export class DuplexCall {
  #player = null;
  #socket = null;
  #started = false;
  #turn = null;
  #turns = 0;
  #lastWordMs = 0;
  #onEnd;

  constructor(onEnd) {
    this.#onEnd = onEnd;
  }

  startRecording(rate) {
    const { voice, instructions } = settings();
    const session = { instructions, audio: { format: { type: "audio/pcm", rate }, output: { voice } } };
    this.#player = new Player(() => {}, rate);
    this.#player.wake();
    const socket = this.#socket = openSocket("/v1/live/sessions");
    socket.onopen = () => socket.send(JSON.stringify({ type: "session.start", session }));
    socket.onmessage = ({ data }) => this.#take(JSON.parse(data));
    socket.onclose = () => this.#end("The call was cut off. Press Talk to begin another.");
  }

  appendAudio(audio) {
    if (this.#started) this.#socket.send(JSON.stringify({ type: "session.input_audio.append", audio }));
  }

  hangUp() {
    if (this.#socket) Object.assign(this.#socket, { onopen: null, onmessage: null, onclose: null }).close();
    this.#socket = this.#turn = null;
    this.#started = false;
    this.#player?.close();
    this.#player = null;
  }

  restart() {
    this.#onEnd();
    clearLog();
  }

  #end(message) {
    this.#onEnd();
    notify(message);
  }

  #take(event) {
    if (event.type === "session.started") this.#started = true;
    else if (event.type === "session.output_audio.delta") this.#player.play(this, pcmOf(event.delta));
    else if (event.type === "session.output_transcript.delta") this.#show(event);
    else if (event.type === "error") this.#end(`The server says: ${event.error.message}`);
  }

  #show({ delta, start_ms }) {
    if (!this.#turn || start_ms - this.#lastWordMs > PAUSE_MS) this.#turn = new Turn(`live_${++this.#turns}`, "assistant");
    this.#lastWordMs = start_ms;
    this.#turn.write((this.#turn.text + delta).trimStart());
  }
}
