// The conversation as it is shown.
import { $, element } from "./dom.js";
import { erase } from "./player.js";

const MAX_TURNS = 200;
const log = $("log");
export const turns = new Map();  // by item id, in order
const waiting = element("p", { id: "waiting" }, "Waiting for the reply…");

export const lastQuestion = () => [...turns.values()].findLast(turn => turn.role === "user");

export function showWaiting(shown) {
  if (!shown) waiting.remove();
  else if (!waiting.isConnected) log.append(waiting);
}

export function allowReplay(allowed) {
  for (const button of log.querySelectorAll("[name=Replay]")) button.disabled = !allowed;
}

export function clearLog() {
  for (const turn of turns.values()) turn.remove();
  log.classList.remove("shortened");
}

export class Turn {
  text = "";
  forgotten = false;  // by the server
  erased = false;  // its recording
  truncatable = false;  // the server has its speech, and has not been told how much was heard
  #spoken = Infinity;  // characters
  #words = element("span", { className: "spoken" });
  #rest = element("span", { className: "unspoken", title: "Not spoken" });
  #notes = new Map();
  #note = element("small");
  #actions = element("div", { className: "actions" });
  #speechButtons = [];
  #node;

  constructor(id, role, text = "", picture = null) {
    Object.assign(this, { id, role, picture });
    const words = element("p", { className: "words" }, this.#words, this.#rest);
    this.#node = element("div", { className: `turn ${role}` }, words, this.#note, this.#actions);
    if (picture) this.#node.prepend(element("img", { src: picture, alt: "Picture" }));
    this.write(text);
    log.append(this.#node);
    turns.set(id, this);
    if (turns.size > MAX_TURNS) {
      turns.values().next().value.remove();
      log.classList.add("shortened");
    }
  }

  // What the model should remember of it.
  get known() {
    return this.text.slice(0, this.#spoken);
  }

  write(text) {
    this.text = text;
    this.#words.textContent = this.known || (text || this.picture ? "" : "…");
    this.#rest.textContent = text.slice(this.#spoken);
  }

  markSpoken(transcript) {
    this.#spoken = transcript.length;
    this.write(this.text);
    this.note("cut", this.text.slice(this.#spoken).trim() && "The part in italics was not spoken");
  }

  note(topic, text) {
    this.#notes.set(topic, text);
    this.#note.textContent = [...this.#notes.values()].filter(Boolean).join(" · ");
  }

  forget() {
    this.forgotten = true;
    this.truncatable = false;
    this.#node.classList.add("forgotten");
    this.note("forgotten", "The model does not remember this");
  }

  addTimeline(timeline) {
    this.#actions.before(timeline);
  }

  addButton(label, onclick, needsSpeech = false) {
    const button = element("button", { type: "button", name: label, onclick }, label);
    this.#actions.append(button);
    if (needsSpeech) this.#speechButtons.push(button);
  }

  loseSpeech() {
    this.erased = true;
    for (const button of this.#speechButtons) button.remove();
    this.note("erased", "Its audio is no longer kept");
  }

  remove() {
    erase(this);
    turns.delete(this.id);
    this.#node.remove();
  }
}

// Keeps the end of the log in view, unless the reader has scrolled up.
let following = true, lastTop = 0;

function look() {
  if (log.scrollHeight - log.scrollTop - log.clientHeight < 2) following = true;
  else if (log.scrollTop < lastTop) following = false;
  lastTop = log.scrollTop;
}

export function showEnd() {
  following = true;
  log.scrollTop = log.scrollHeight;
  lastTop = log.scrollTop;
}

function follow() {
  look();  // the scroll event may still be on its way
  if (following) showEnd();
}

log.addEventListener("scroll", look);
log.addEventListener("load", follow, true);  // a picture has no height before that
new MutationObserver(follow).observe(log, { childList: true, subtree: true });
new ResizeObserver(follow).observe(log);
