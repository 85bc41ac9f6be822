// Tries again after a lost connection, and says so.
import { $ } from "./dom.js";

const WAITS = [0.5, 1, 2, 4, 8, 15, 15, 15, 15, 15, 15, 15];  // seconds
let failures = 0, timer;

// Returns false once the attempts are spent. The button still works then.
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
