// Plays one reply at a time.
export const RATE = 24_000;
const LEAD = 0.06;  // seconds

export class Player {
  turn = null;
  #context = null;
  #sources = new Set();
  #next = 0;
  #queued = 0;
  #onQuiet;

  constructor(onQuiet) {
    this.#onQuiet = onQuiet;
  }

  get playing() {
    return this.#sources.size > 0;
  }

  // Browsers allow sound only from a click or a key press.
  wake() {
    (this.#context ??= new AudioContext({ sampleRate: RATE })).resume();
  }

  // Each piece is scheduled for the very sample where the one before ends, so there is no gap and no click.
  play(turn, pcm) {
    if (turn !== this.turn) this.#queued = 0;
    this.turn = turn;
    const buffer = new AudioBuffer({ length: pcm.length, sampleRate: RATE });
    buffer.copyToChannel(Float32Array.from(pcm, sample => sample / 32768), 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    source.onended = () => {
      if (this.#sources.delete(source) && !this.playing) this.#onQuiet();
    };
    const now = this.#context.currentTime * RATE;
    if (this.#next <= now) this.#next = Math.ceil(now + LEAD * RATE);
    source.start(this.#next / RATE);
    this.#next += pcm.length;
    this.#queued += pcm.length;
    this.#sources.add(source);
  }

  // Returns the milliseconds of the turn that were heard.
  stop() {
    const ahead = this.playing ? Math.max(0, this.#next - this.#context.currentTime * RATE) : 0;
    const heard = Math.max(0, this.#queued - ahead);
    for (const source of this.#sources) source.stop();
    this.#sources.clear();
    this.turn = null;
    this.#next = this.#queued = 0;
    return Math.floor(1000 * heard / RATE);
  }
}
