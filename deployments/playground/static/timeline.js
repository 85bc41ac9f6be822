// Draws when each stage worked on a reply.
import { element } from "./dom.js";

// A row is { stage, busy: [[start, end], ...] }, in seconds.
export function drawTimeline(rows) {
  const total = Math.max(0.001, ...rows.map(({ busy }) => busy.at(-1)[1]));
  const cells = rows.flatMap(({ stage, busy }) => {
    const bars = busy.map(([start, end]) => {
      const bar = element("span");
      bar.style.left = `min(${100 * start / total}%, 100% - 2px)`;
      bar.style.width = `${100 * (end - start) / total}%`;
      return bar;
    });
    const range = `${Math.max(0, busy[0][0]).toFixed(2)}–${busy.at(-1)[1].toFixed(2)} s`;
    return [
      element("span", { className: "stage" }, stage),
      element("span", { className: "track" }, ...bars),
      element("span", {}, range),
    ];
  });
  return element("div", { className: "timeline", role: "group", ariaLabel: "Timeline" }, ...cells);
}
