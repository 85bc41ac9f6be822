// Keeps the end of the log in view, unless the reader has scrolled up.
import { $ } from "./dom.js";

const log = $("log");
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
