// The attached picture and the camera.
import { Device } from "./device.js";
import { $, dismiss, element, notify } from "./dom.js";

const LONGEST_SIDE = 1024;
const LOAD_MS = 30_000;
const view = $("view");
const held = [];  // actions that wait for the loading
let attached = null;  // a data URL
let loading = null;  // a promise of the next one

function snapshot(source, width, height) {
  const scale = Math.min(1, LONGEST_SIDE / Math.max(width, height));
  const canvas = element("canvas", { width: Math.ceil(width * scale), height: Math.ceil(height * scale) });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white" });
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(source, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

const camera = new Device("camera", $("camera"), { video: true }, (stream, signal) => {
  Object.assign(view, { srcObject: stream, hidden: false });
  signal.addEventListener("abort", () => Object.assign(view, { srcObject: null, hidden: true }));
});
view.onloadeddata = () => dismiss("camera");
$("camera").addEventListener("click", () => dismiss("camera"));

const cameraSees = () => camera.on && view.readyState >= view.HAVE_CURRENT_DATA;
export const hasPicture = () => Boolean(attached || loading || camera.on);
export const cameraIsStarting = () => camera.on && !cameraSees() && !attached && !loading;

function show() {
  if (attached) $("picture").src = attached;
  $("picture").hidden = !attached || Boolean(loading);
  $("loading").hidden = !loading;
  $("detach").hidden = !attached && !loading;
}

export function attach(url) {
  attached = url;
  show();
}

export function detach() {
  attached = null;
  endLoading(false);
}

// The attached picture, or else what the camera sees now.
export function takePicture() {
  const picture = attached ?? (cameraSees() ? snapshot(view, view.videoWidth, view.videoHeight) : null);
  attach(null);
  return picture;
}

// Holds back what must not overtake a picture. The action is told whether the loading, if any, succeeded.
export function afterLoading(action) {
  if (loading) held.push(action);
  else action(true);
}

function endLoading(succeeded) {
  loading = null;
  show();
  for (const action of held.splice(0)) action(succeeded);
}

async function read(file) {
  const image = await createImageBitmap(file);
  const url = snapshot(image, image.width, image.height);
  image.close();
  return url;
}

async function load(files) {
  if (!files.length || $("ask").hidden) return;
  if ($("attach").hidden) return notify("This model takes no pictures or other files.");
  if (files.length > 1) return notify("A message takes one picture. Choose one of them.");
  notify();
  const [file] = files;
  const timeout = new Promise(resolve => setTimeout(resolve, LOAD_MS, null));
  const mine = loading = Promise.race([read(file).catch(() => null), timeout]);
  show();
  const url = await mine;
  if (loading !== mine) return;  // removed or replaced meanwhile
  if (url) attached = url;
  else notify(`This browser cannot read “${file.name}” as a picture. Try a JPEG or a PNG.`);
  endLoading(Boolean(url));
}

$("attach").onclick = () => $("file").click();
$("file").onchange = () => {
  load([...$("file").files]);
  $("file").value = "";  // or the same file could not be chosen again
};

// Office programs copy a picture of the text along with the text.
document.addEventListener("paste", ({ clipboardData }) => {
  if (!clipboardData.getData("text/plain")) load(clipboardData.files);
});

// Left to the browser, a dropped file would open in place of the conversation.
document.ondragover = document.ondrop = event => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  if (event.type === "drop") load(event.dataTransfer.files);
};
