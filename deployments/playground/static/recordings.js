// The newest replies' speech, to replay and save.
import { element } from "./dom.js";
import { RATE } from "./player.js";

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
