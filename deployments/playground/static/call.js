// The realtime protocol: keeps the server's conversation and the page's the same.
import { Connection } from "./connection.js";
import { dismiss, notify } from "./dom.js";
import { clearLog, lastQuestion, Turn, turns } from "./log.js";
import { afterLoading, hasPicture, takePicture } from "./pictures.js";
import { Player, RATE, recordingOf } from "./player.js";
import { Reply } from "./reply.js";
import { settings } from "./settings.js";

// The page's request crossed the server's news on the wire.
const HARMLESS = new Set(["response_cancel_not_active", "item_not_found", "item_retrieve_invalid_item_id"]);

function itemOf({ id, role, known, picture }) {
  const content = picture ? [{ type: "input_image", image_url: picture }] : [];
  if (known) content.push({ type: role === "user" ? "input_text" : "output_text", text: known });
  return { id, type: "message", role, content };
}

// The server deletes a message that is too long, and keeps one that the system prompt has left no room for.
function explain(code, deleted) {
  if (code !== "context_length_exceeded") return "The reply failed";
  if (deleted) return "That message is too long";
  return settings().instructions ? "The system prompt in Settings is too long" : "The reply failed";
}

export class Call {
  #page;
  #player = new Player(() => this.#quiet());
  #connection = new Connection({
    event: event => {
      this.#handlers[event.type]?.(event);
      this.#page.changed();
    },
    lost: () => this.#lost(),
    gaveUp: refusal => this.#page.gaveUp(refusal),
    inUse: () => this.#typed.length > 0 || this.#reply !== null || this.#page.listening(),
  });
  #typed = [];  // turns that no reply has begun for
  #spoken = null;  // a turn that waits for its picture to load
  #heard = "";  // the words so far of a turn that has stopped, and may be committed
  #withPicture = false;  // as last configured
  #serverReplies = true;  // to a spoken turn, by itself
  #reply = null;
  #round = 0;  // counts interruptions, so that a response asked for before one can be told from a later one
  #ids = 0;
  #askedAt = 0;
  #rate = RATE;

  // The page has changed(), giveBack(turns), gaveUp(refusal) and listening().
  constructor(page) {
    this.#page = page;
  }

  // A question, typed or spoken, has nothing of its reply yet.
  get waiting() {
    return this.#typed.length > 0 || this.#spoken !== null || (this.#reply?.muted === false && !this.#reply.turn);
  }

  get answering() {
    return this.waiting || this.#reply?.muted === false;
  }

  get busy() {
    return this.answering || this.#player.playing;
  }

  wake() {
    this.#player.wake();
  }

  connect() {
    this.#connection.open();
  }

  configure() {
    const { voice, instructions } = settings();
    const format = { type: "audio/pcm", rate: this.#rate };
    // The server's own reply could begin before the picture reached it.
    this.#withPicture = hasPicture();
    const detection = { type: "semantic_vad", create_response: !this.#withPicture };
    const input = { transcription: {}, format, turn_detection: detection };
    this.#send("session.update", { session: { instructions, audio: { input, output: { voice } } } });
  }

  startRecording(rate) {
    this.#rate = rate;
    this.configure();
    this.connect();
  }

  appendAudio(audio) {
    if (hasPicture() !== this.#withPicture) this.configure();
    this.#send("input_audio_buffer.append", { audio });
  }

  say(text, picture) {
    this.#interrupt();
    this.#spoken = null;
    const turn = new Turn(`page_${++this.#ids}`, "user", text, picture);
    this.#typed.push(turn);
    this.#askedAt = performance.now();
    this.#create(turn);
    this.connect();
    this.#page.changed();
  }

  stop() {
    this.#stopWaiting("Stopped before the reply began");
    this.#interrupt();
    this.#page.changed();
  }

  // A new socket is a new conversation, and nothing of the old one can arrive late.
  restart() {
    this.#connection.close();
    this.#player.stop();
    this.#reply = this.#spoken = null;
    this.#typed = [];
    clearLog();
    if (this.#page.listening()) this.connect();
    this.#page.changed();
  }

  #send(type, fields) {
    this.#connection.send(type, fields);
  }

  #create(turn, after) {
    this.#send("conversation.item.create", { event_id: turn.id, previous_item_id: after, item: itemOf(turn) });
  }

  #askForReply() {
    this.#send("response.create", { response: { metadata: { round: String(this.#round) } } });
  }

  // The picture goes before the spoken words, as it does before typed ones.
  #addPicture(after) {
    this.#spoken = null;
    const picture = takePicture();
    if (!picture) return this.#askForReply();
    const turn = new Turn(`page_${++this.#ids}`, "user", "", picture);
    this.#typed.push(turn);
    this.#create(turn, after);
  }

  #stopWaiting(reason) {
    if (this.waiting) lastQuestion()?.note("unanswered", reason);
    this.#typed = [];
    this.#spoken = null;
  }

  #interrupt() {
    this.#round++;
    this.#silence();
    this.#send("response.cancel");
  }

  #silence() {
    if (this.#reply) this.#reply.muted = true;
    this.#truncate(this.#player.turn, this.#player.stop());
  }

  // So that the model remembers no more than was heard.
  #truncate(turn, ms) {
    if (!turn?.truncatable) return;
    turn.truncatable = false;
    this.#send("conversation.item.truncate", { item_id: turn.id, content_index: 0, audio_end_ms: ms });
  }

  #quiet() {
    const { turn, playing } = this.#player;
    if (turn && !playing && turn !== this.#reply?.turn) turn.truncatable = false;  // all of it was heard
    this.#page.changed();
  }

  #replay(turn) {
    this.#silence();
    this.wake();
    for (const pcm of recordingOf(turn)) this.#player.play(turn, pcm);
    this.#page.changed();
  }

  #endReply(timeline) {
    this.#reply?.end(timeline, turn => this.#replay(turn));
    this.#reply = null;
    this.#quiet();
  }

  #takeBack(refused) {
    this.#typed = this.#typed.filter(turn => !refused.includes(turn));
    for (const turn of refused) {
      if (!turn.forgotten) this.#send("conversation.item.delete", { item_id: turn.id });
      turn.remove();
    }
    this.#page.giveBack(refused);
  }

  #lost() {
    this.#reply?.turn?.note("end", "Cut off when the connection was lost");
    if (this.#typed.length) this.#takeBack(this.#typed);
    else this.#stopWaiting("The connection was lost before the reply began");
    for (const turn of turns.values()) {
      turn.truncatable = false;
      if (turn.role === "user" && !turn.text && !turn.picture) turn.forget();  // the page keeps no recording of it
    }
    this.#endReply();
  }

  #failed({ code, message }) {
    const deleted = this.#typed.filter(turn => turn.forgotten);
    notify(`${explain(code, deleted.length > 0 || lastQuestion()?.forgotten)}: ${message}`, "server");
    this.#takeBack(deleted.length ? deleted : this.#typed);
    this.#typed = [];
  }

  #handlers = {
    "error": ({ error }) => {
      const turn = turns.get(error.event_id);
      if (HARMLESS.has(error.code) && !turn) return;
      notify(`The server says: ${error.message}`, "server");
      turn?.forget();
      if (this.#typed.includes(turn)) this.#takeBack([turn]);
    },
    "session.created": () => {
      this.configure();
      for (const turn of turns.values()) {
        if (!turn.forgotten && (turn.known || turn.picture)) this.#create(turn);
      }
    },
    "session.updated": ({ session }) => {
      this.#serverReplies = session.audio.input.turn_detection.create_response;
    },
    "input_audio_buffer.speech_started": ({ item_id }) => {
      this.#stopWaiting("Interrupted before the reply began");
      this.#silence();
      new Turn(item_id, "user");
    },
    "input_audio_buffer.speech_stopped": ({ item_id }) => {
      this.#askedAt = performance.now();
      this.#heard = turns.get(item_id)?.text ?? "";
      turns.get(item_id)?.remove();  // a sound with no words is never committed
    },
    "input_audio_buffer.committed": ({ item_id, previous_item_id }) => {
      dismiss("server");
      const turn = new Turn(item_id, "user", this.#heard);
      this.#heard = "";
      if (this.#serverReplies) return;
      this.#spoken = turn;
      afterLoading(succeeded => {
        if (this.#spoken !== turn) return;
        if (succeeded) this.#addPicture(previous_item_id ?? "root");
        else this.#stopWaiting("Not answered, since its picture is missing");
        this.#page.changed();
      });
    },
    "conversation.item.input_audio_transcription.delta": ({ item_id, delta }) => {
      const turn = turns.get(item_id);
      turn?.write(turn.text + delta);
    },
    "conversation.item.input_audio_transcription.completed": ({ item_id, transcript }) => {
      turns.get(item_id)?.write(transcript || "(no words)");
    },
    "conversation.item.input_audio_transcription.failed": ({ item_id }) => turns.get(item_id)?.note("end", "No transcript"),
    // Only now, or a refused message would get a reply to the one before it.
    "conversation.item.done": ({ item }) => {
      if (item.id === this.#typed.at(-1)?.id) this.#askForReply();
    },
    "conversation.item.deleted": ({ item_id }) => turns.get(item_id)?.forget(),
    "conversation.item.truncated": ({ item_id }) => this.#send("conversation.item.retrieve", { item_id }),
    "conversation.item.retrieved": ({ item }) => turns.get(item.id)?.markSpoken(item.content[0].transcript),
    "response.created": ({ response: { metadata } }) => {
      this.#silence();  // a replay, begun while the user was speaking
      this.#reply = new Reply(this.#askedAt, Boolean(metadata) && metadata.round !== String(this.#round));
    },
    "response.output_item.added": ({ item }) => {
      if (!this.#reply.muted) this.#typed = [];
      this.#reply.begin(item.id);
    },
    "response.output_text.delta": ({ delta }) => this.#reply.addText(delta),
    "response.output_audio_transcript.delta": ({ delta }) => this.#reply.addText(delta),
    "response.output_audio_transcript.done": ({ transcript }) => this.#reply.turn.markSpoken(transcript),
    "response.output_audio.delta": ({ delta }) => {
      const { turn, muted } = this.#reply, pcm = this.#reply.addAudio(delta);
      if (muted) this.#truncate(turn, 0);
      else this.#player.play(turn, pcm);
    },
    "response.done": ({ response: { status, status_details, timeline, warnings } }) => {
      const { turn, muted } = this.#reply;
      if (status === "incomplete") turn?.note("end", "Cut short by a limit");
      turn?.note("warnings", warnings?.join(" "));
      if (status === "failed" && !muted) this.#failed(status_details.error);
      else if (!muted) this.#stopWaiting("The reply was empty");
      this.#endReply(timeline);
    },
  };
}
