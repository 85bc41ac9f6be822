// The realtime socket. It opens when it is needed, and again when it is lost.
import { $ } from "./dom.js";
import { ANSWER_MS, findRefusal, openSocket } from "./server.js";

const NORMAL = 1000;  // the close code of an idle socket
const WAITS = [0.5, 1, 2, 4, 8, 15, 15, 15, 15, 15, 15, 15];  // seconds before each retry
let failures = 0, timer;

export class Connection {
  ready = false;
  #listener;
  #socket = null;
  #watch;
  #silences = 0;
  #farewell = "";

  // The listener has event(event), lost(), gaveUp(refusal) and inUse().
  constructor(listener) {
    this.#listener = listener;
  }

  open() {
    if (this.#socket) return;
    const socket = this.#socket = openSocket();
    socket.onmessage = ({ data }) => this.#take(JSON.parse(data));
    socket.onclose = ({ code }) => this.#lose(code);
    this.#silences = 0;
    this.#farewell = "";
    this.#watch = setInterval(() => this.#check(), ANSWER_MS);
  }

  close() {
    clearInterval(this.#watch);
    if (this.#socket) Object.assign(this.#socket, { onmessage: null, onclose: null }).close();
    this.#socket = null;
    this.ready = false;
  }

  // An error names the `event_id` of its cause, so one without is about the connection itself.
  send(type, fields) {
    if (this.ready) this.#socket.send(JSON.stringify({ type, event_id: type, ...fields }));
  }

  #take(event) {
    this.#silences = 0;
    if (event.type === "error" && !event.error.event_id) {
      this.#farewell = event.error.message;
      return;
    }
    if (event.type === "session.created") this.ready = true;
    else stopRetrying();  // only now, since a server that is leaving greets and then closes
    this.#listener.event(event);
  }

  // A dead network closes nothing. An unused socket is left alone, so that the server can let it go.
  #check() {
    if (!this.ready) this.#lose();
    else if (!this.#listener.inUse()) this.#silences = 0;
    else if (++this.#silences === 2) this.send("session.update", { session: {} });
    else if (this.#silences > 2) this.#lose();
  }

  async #lose(code) {
    const opened = this.ready, idle = opened && code === NORMAL && !this.#listener.inUse();
    this.close();
    this.#listener.lost();
    if (idle) return;
    const refusal = opened ? null : await findRefusal();
    if (this.#socket) return;  // the user was quicker
    if (refusal) stopRetrying();
    if (refusal || !retryLater(() => this.open(), this.#farewell)) this.#listener.gaveUp(refusal);
  }
}

// Tries again after a lost connection, and says so. Returns false once the attempts are spent.
// The button still works then.
export function retryLater(action, reason = "") {
  clearTimeout(timer);
  const wait = WAITS[failures++], spent = wait === undefined;
  const next = spent ? "Check the network and the server, then try again." : "Reconnecting…";
  $("status").textContent = `Connection lost${reason && ` (${reason})`}. ${next}`;
  $("retry").hidden = false;
  $("retry").onclick = () => {
    clearTimeout(timer);
    failures = 0;
    action();
  };
  if (!spent) timer = setTimeout(action, 1000 * wait);
  return !spent;
}

export function stopRetrying() {
  clearTimeout(timer);
  failures = 0;
  $("status").textContent = "";
  $("retry").hidden = true;
}
