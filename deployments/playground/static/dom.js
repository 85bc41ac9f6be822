export const $ = id => document.getElementById(id);

// Strings become text nodes, so nothing that a user or a model wrote is ever read as markup.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

let topic;

export function notify(text = "", about = null) {
  $("notice").textContent = text;
  topic = about;
}

// For a cause that ends by itself, which must not hide the news of another.
export function dismiss(about) {
  if (topic === about) notify();
}
