// Plays one reply at a time, and keeps recordings of the newest.
import { element } from "./dom.js";

export const RATE = 24_000;
const LEAD = 0.06;  // seconds

export const pcmOf = base64 => new Int16Array(Uint8Array.from(atob(base64), letter => letter.charCodeAt(0)).buffer);

export class Player {
  turn = null;
  #context = null;
  #sources = new Set();
  #next = 0;
  #queued = 0;
  #onQuiet;
  #rate;

  constructor(onQuiet, rate = RATE) {
    this.#rate = rate;
    this.#onQuiet = onQuiet;
  }

  get playing() {
    return this.#sources.size > 0;
  }

  // Browsers allow sound only from a click or a key press.
  wake() {
    (this.#context ??= new AudioContext({ sampleRate: this.#rate })).resume();
  }

  close() {
    this.#context?.close();
  }

  // Each piece is scheduled for the very sample where the one before ends, so there is no gap and no click.
  play(turn, pcm) {
    if (turn !== this.turn) this.#queued = 0;
    this.turn = turn;
    const buffer = new AudioBuffer({ length: pcm.length, sampleRate: this.#rate });
    buffer.copyToChannel(Float32Array.from(pcm, sample => sample / 32768), 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    source.onended = () => {
      if (this.#sources.delete(source) && !this.playing) this.#onQuiet();
    };
    const now = this.#context.currentTime * this.#rate;
    if (this.#next <= now) this.#next = Math.ceil(now + LEAD * this.#rate);
    source.start(this.#next / this.#rate);
    this.#next += pcm.length;
    this.#queued += pcm.length;
    this.#sources.add(source);
  }

  // Returns the milliseconds of the turn that were heard.
  stop() {
    const ahead = this.playing ? Math.max(0, this.#next - this.#context.currentTime * this.#rate) : 0;
    const heard = Math.max(0, this.#queued - ahead);
    for (const source of this.#sources) source.stop();
    this.#sources.clear();
    this.turn = null;
    this.#next = this.#queued = 0;
    return Math.floor(1000 * heard / this.#rate);
  }
}

// The newest replies' speech, to replay and save.
const MAX_REPLIES = 20, MAX_SAMPLES = 20 * 60 * RATE;
const REVOKE_MS = 60_000;
const kept = new Map();  // by turn, the oldest first
let samples = 0;

export const recordingOf = turn => kept.get(turn);

export function record(turn, pcm) {
  if (turn.erased) return;  // its start is gone
  if (!kept.has(turn)) kept.set(turn, []);
  kept.get(turn).push(pcm);
  samples += pcm.length;
  while (kept.size > MAX_REPLIES || samples > MAX_SAMPLES) erase(kept.keys().next().value);
}

export function erase(turn) {
  for (const pcm of kept.get(turn) ?? []) samples -= pcm.length;
  if (kept.delete(turn)) turn.loseSpeech();
}

function wav(pieces) {
  const bytes = pieces.reduce((sum, pcm) => sum + pcm.byteLength, 0);
  const u16 = (...values) => Uint16Array.from(values), u32 = (...values) => Uint32Array.from(values);
  const format = [u32(16), u16(1, 1), u32(RATE, 2 * RATE), u16(2, 16)];  // PCM, mono, 16 bits
  return new Blob(["RIFF", u32(36 + bytes), "WAVEfmt ", ...format, "data", u32(bytes), ...pieces], { type: "audio/wav" });
}

function download(name, blob) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), REVOKE_MS);
}

export const saveAudio = turn => download("reply.wav", wav(kept.get(turn)));
export const saveText = turn => download("reply.txt", new Blob([turn.text], { type: "text/plain" }));
