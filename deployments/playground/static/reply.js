// One response, from its creation to its end.
import { element } from "./dom.js";
import { Turn } from "./log.js";
import { pcmOf, record, recordingOf, saveAudio, saveText } from "./player.js";

export class Reply {
  turn = null;
  #askedAt;
  #arrivals = new Map();  // of text and of audio, the first and the last

  // A muted reply was interrupted, but more of it may be on its way.
  constructor(askedAt, muted) {
    this.#askedAt = askedAt;
    this.muted = muted;
  }

  begin(id) {
    this.turn = new Turn(id, "assistant");
  }

  addText(delta) {
    this.#arrived("text");
    this.turn.write(this.turn.text + delta);
  }

  addAudio(base64) {
    if (!this.#arrivals.has("audio")) {
      this.turn.note("first", `First audio after ${this.#seconds.toFixed(2)} s`);
      this.turn.truncatable = true;
    }
    this.#arrived("audio");
    const pcm = pcmOf(base64);
    record(this.turn, pcm);
    return pcm;
  }

  // The server has a timeline only of a reply that ran to its end. For another, the page shows what it saw.
  end(timeline, replay) {
    const { turn } = this;
    if (!turn) return;
    const kinds = ["text", "audio"].filter(kind => this.#arrivals.has(kind));  // in this order, whichever came first
    const seen = kinds.map(kind => ({ stage: kind, busy: [this.#arrivals.get(kind)] }));
    turn.addTimeline(drawTimeline(timeline ?? seen));
    if (recordingOf(turn)) {
      turn.addButton("Replay", () => replay(turn), true);
      turn.addButton("Save audio", () => saveAudio(turn), true);
    }
    if (turn.text) turn.addButton("Save text", () => saveText(turn));
  }

  get #seconds() {
    return (performance.now() - this.#askedAt) / 1000;
  }

  #arrived(kind) {
    const now = this.#seconds;
    this.#arrivals.set(kind, [this.#arrivals.get(kind)?.[0] ?? now, now]);
  }
}

// Draws when each stage worked on a reply. A row is { stage, busy: [[start, end], ...] }, in seconds.
function drawTimeline(rows) {
  const total = Math.max(0.001, ...rows.map(({ busy }) => busy.at(-1)[1]));
  const cells = rows.flatMap(({ stage, busy }) => {
    const bars = busy.map(([start, end]) => {
      const bar = element("span");
      bar.style.left = `min(${100 * start / total}%, 100% - 2px)`;
      bar.style.width = `${100 * (end - start) / total}%`;
      return bar;
    });
    const range = `${Math.max(0, busy[0][0]).toFixed(2)}–${busy.at(-1)[1].toFixed(2)} s`;
    return [
      element("span", { className: "stage" }, stage),
      element("span", { className: "track" }, ...bars),
      element("span", {}, range),
    ];
  });
  return element("div", { className: "timeline", role: "group", ariaLabel: "Timeline" }, ...cells);
}
