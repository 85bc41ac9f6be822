export const $ = id => document.getElementById(id);

// Strings become text nodes, so nothing that a user or a model wrote is ever read as markup.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function notify(text = "") {
  $("notice").textContent = text;
}
