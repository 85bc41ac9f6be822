// Joins the controls to the call.
import { Call } from "./call.js";
import { retryLater, stopRetrying } from "./connection.js";
import { createMicrophone } from "./device.js";
import { $, notify } from "./dom.js";
import { DuplexCall } from "./duplex.js";
import { allowReplay, showEnd, showWaiting } from "./log.js";
import { afterLoading, attach, cameraIsStarting, detach, takePicture } from "./pictures.js";
import { get, MAX_CHARACTERS, NeedsKey, Refused, TOO_LONG, useKey } from "./server.js";
import { loadSettings, saveSettings } from "./settings.js";

const box = $("text");
let loaded = false;
let duplex = null;  // in place of `call`, for a model that takes no turns

const call = new Call({
  changed() {
    if (!call.busy && document.activeElement === $("stop")) focusBox();  // a disabled button loses the focus
    $("stop").disabled = !call.busy;
    showWaiting(call.waiting);
    allowReplay(!call.answering);
  },
  giveBack(turns) {
    if (!turns.length) return;
    box.value = [...turns.map(turn => turn.text), box.value].filter(Boolean).join("\n");
    for (const { picture } of turns) if (picture) attach(picture);
  },
  gaveUp(refusal) {
    microphone.turnOff();
    if (refusal) showRefusal(refusal);
  },
  listening: () => microphone.on,
});
const microphone = createMicrophone(
  rate => (duplex ?? call).startRecording(rate),
  audio => (duplex ?? call).appendAudio(audio),
  () => duplex?.hangUp(),
);

// After a tap, this would only raise a phone's keyboard.
function focusBox() {
  if (matchMedia("(pointer: fine)").matches || document.activeElement.matches(":focus-visible")) box.focus();
}

function showRefusal(refusal) {
  notify(refusal.message);
  if (!(refusal instanceof NeedsKey)) return;
  $("unlock").hidden = false;
  $("ask").hidden = true;
  $("key").focus();
}

async function load() {
  try {
    useKey($("key").value.trim());
    const [{ id, input_modalities: takes, output_modalities: gives }] = (await get("/v1/models")).data;
    $("model").textContent = $("model").title = id;
    $("unlock").hidden = true;
    const routes = gives.includes("audio") ? "/v1/audio/speech or /v2" : "/v2";
    const answersAloud = gives.includes("text") && gives.includes("audio");
    const isDuplex = !takes.includes("text") && takes.includes("audio") && answersAloud;
    if (isDuplex) duplex ??= new DuplexCall(() => microphone.turnOff());
    else if (!takes.includes("text")) throw new Refused(`This model holds no conversation. Call it through ${routes}.`);
    loadSettings((await get("/v1/audio/voices")).voices);
    $("voices").hidden = !gives.includes("audio") || !$("voice").length;
    $("talk").hidden = !takes.includes("audio");
    $("attach").hidden = $("camera").hidden = !takes.includes("image");
    $("log").dataset.hint = takes.includes("audio") ? "Type a question, or press Talk and speak." : "Type a question.";
    if (duplex) $("log").dataset.hint = "Press Talk and speak. The model listens while it speaks.";
    for (const control of [box, $("send"), $("stop")]) control.hidden = isDuplex;
    if (takes.includes("image")) $("log").dataset.hint += " You can paste or drop a picture.";
  } catch (error) {
    if (!(error instanceof Refused)) return retryLater(load);
    stopRetrying();
    return showRefusal(error);
  }
  stopRetrying();
  notify();
  $("ask").hidden = $("restart").hidden = $("show-settings").hidden = false;
  box.focus();
  if (loaded && !duplex) call.connect();  // the key has changed under a conversation
  loaded = true;
}

$("unlock").onsubmit = event => {
  event.preventDefault();
  load();
};

function send() {
  notify();
  call.wake();
  box.readOnly = true;
  afterLoading(succeeded => {
    box.readOnly = false;
    if (!succeeded) return;
    const text = box.value.trim();
    box.value = "";
    call.say(text, takePicture());
    showEnd();
  });
}

$("ask").onsubmit = event => {
  event.preventDefault();
  if (box.readOnly) return;  // it goes as soon as its picture has loaded
  const text = box.value.trim();
  if (!text) {
    if (!call.waiting) notify("Type a message first.");  // else it is the second half of a double click
    box.focus();
  } else if (text.length > MAX_CHARACTERS) {
    notify(`That message is ${TOO_LONG}`);
  } else if (cameraIsStarting()) {
    notify("The camera shows nothing yet. Send again when it does, or turn it off.", "camera");
  } else {
    send();
  }
};

box.onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
};
// In the capture phase, so that a field's own handler can still report a new fault.
document.addEventListener("input", () => notify(), true);

$("talk").addEventListener("click", () => call.wake());
$("stop").onclick = () => call.stop();
$("detach").onclick = () => {
  detach();
  notify();
  focusBox();
};
$("restart").onclick = () => {
  (duplex ?? call).restart();
  detach();
  notify();
  focusBox();
};

$("show-settings").onclick = () => {
  $("settings").hidden = !$("settings").hidden;
  $("show-settings").ariaExpanded = String(!$("settings").hidden);
};
$("settings").oninput = saveSettings;
$("settings").onchange = () => call.configure();

$("unstarted").remove();
load();
