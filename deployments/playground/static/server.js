// Plain requests to the server, and the API key.
const BASE = location.origin + location.pathname.replace(/\/$/, "");
export const ANSWER_MS = 10_000;
export const MAX_CHARACTERS = 1_000_000;  // of one text, far inside the size at which the server drops the socket
export const TOO_LONG = `too long: the page sends at most ${MAX_CHARACTERS.toLocaleString("en")} characters.`;

// Trying again will not help.
export class Refused extends Error {}
export class NeedsKey extends Refused {}

let key = "";

export function useKey(text) {
  if (!/^[\w!#$%&'*+.^`|~-]*$/.test(text)) {
    throw new NeedsKey("A browser cannot send that key. It needs one without spaces, accents or marks such as / = : @.");
  }
  key = text;
}

async function request(method, path) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(BASE + path, { method, headers, signal: AbortSignal.timeout(ANSWER_MS) });
  const body = await response.json().catch(() => null);  // a proxy answers in HTML
  if (response.status === 401) throw new NeedsKey(key && "The server does not accept that API key.");
  if (response.status === 403 && body?.error?.message) throw new Refused(`The server says: ${body.error.message}.`);
  return response.ok && body;
}

export async function get(path) {
  const body = await request("GET", path);
  if (!body) throw new Error(`no answer to ${path}`);
  return body;
}

// A browser does not say why a socket failed. A POST carries the same origin and key, so it meets the same refusal.
export const findRefusal = () => request("POST", "/v1/models").then(() => null, error => error instanceof Refused ? error : null);

export function openSocket(path = "/v1/realtime?timeline=true") {
  const protocols = key ? ["realtime", `openai-insecure-api-key.${key}`] : ["realtime"];
  return new WebSocket(`${BASE.replace(/^http/, "ws")}${path}`, protocols);
}
