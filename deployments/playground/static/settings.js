// The voice and the system prompt, kept over a reload. The API key is never stored.
import { $, notify } from "./dom.js";
import { MAX_CHARACTERS, TOO_LONG } from "./server.js";

const NAME = `ray-omni ${location.pathname}`;  // one host may serve several pipelines
let accepted = "";  // the system prompt before the newest edit

export function loadSettings(voices) {
  let kept = {};
  try {
    kept = JSON.parse(localStorage.getItem(NAME)) ?? {};
  } catch {
    // Storage may be blocked or damaged, and the defaults will do.
  }
  const voice = voices.includes(kept.voice) ? kept.voice : "default";
  $("voice").replaceChildren(...voices.map(name => new Option(name, name, false, name === voice)));
  $("instructions").value = accepted = kept.instructions ?? "";
}

export const settings = () => ({ voice: $("voice").value || null, instructions: $("instructions").value.trim() });

export function saveSettings() {
  if ($("instructions").value.length > MAX_CHARACTERS) {
    $("instructions").value = accepted;
    notify(`The system prompt was left as it was. The new one is ${TOO_LONG}`);
  }
  accepted = $("instructions").value;
  try {
    localStorage.setItem(NAME, JSON.stringify(settings()));
  } catch {
    // They then last as long as the page.
  }
}
