// The attached picture and the camera.
import { Device } from "./device.js";
import { $, element, notify } from "./dom.js";

const LONGEST_SIDE = 1024;
const view = $("view");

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

export function attach(url) {
  if (url) $("picture").src = url;
  $("detach").hidden = !url;
}

// The attached picture, or else what the camera sees now.
export function takePicture() {
  const attached = !$("detach").hidden;
  attach(null);
  if (attached) return $("picture").src;
  return camera.on && view.videoWidth ? snapshot(view, view.videoWidth, view.videoHeight) : null;
}

$("attach").onclick = () => $("file").click();
$("detach").onclick = () => attach(null);
$("file").onchange = async () => {
  const [file] = $("file").files;
  $("file").value = "";
  try {
    const image = await createImageBitmap(file);
    attach(snapshot(image, image.width, image.height));
  } catch {
    notify("This browser cannot read that picture. Try a JPEG or a PNG.");
  }
};
