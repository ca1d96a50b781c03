// Making nodes. Text from users, models and tools only ever becomes text nodes: no script here parses HTML.

const SVG = "http://www.w3.org/2000/svg";
const ICONS = {
  attach: "m20 11.5-7.8 7.8a5 5 0 0 1-7.1-7.1l8.2-8.2a3.3 3.3 0 0 1 4.7 4.7l-8.2 8.2a1.7 1.7 0 0 1-2.4-2.4l7.5-7.5",
  chat: "M20 12a8 8 0 0 1-11.7 7.1L4 20l1-4.1A8 8 0 1 1 20 12Z",
  check: "m5 12.5 4.5 4.5L19 7.5",
  clock: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18Zm0 4.5V12l3 2",
  copy: "M9 9h11v11H9ZM15 5V4H4v11h1",
  cross: "M6.5 6.5l11 11m0-11-11 11",
  down: "M12 5v14m-6-6 6 6 6-6",
  file: "M14 3H6v18h13V8Zm0 0v5h5",
  retry: "M4 5v5h5M4.5 10A8 8 0 1 1 5 15.5",
  send: "M12 19V5m-6 6 6-6 6 6",
  spinner: "M12 3a9 9 0 1 1-9 9",
  stop: "M8 8h8v8H8Z",
  warning: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18Zm0 5v5m0 3.2v.1",
};

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

export function icon(name) {
  const made = document.createElementNS(SVG, "svg");
  made.setAttribute("viewBox", "0 0 24 24");
  made.setAttribute("aria-hidden", "true");
  made.classList.add("icon", `icon-${name}`);
  made.appendChild(document.createElementNS(SVG, "path")).setAttribute("d", ICONS[name]);
  return made;
}

export function button(className, onclick, ...children) {
  return Object.assign(element("button", className, ...children), { type: "button", onclick });
}

export function iconButton(name, label, onclick) {
  return Object.assign(button(`round ${name}`, onclick, icon(name)), { ariaLabel: label, title: label });
}

/** It opens in another tab. An address of any other scheme, such as `javascript:`, gives only the text. */
export function link(className, href, ...children) {
  if (!/^(https?:\/\/|mailto:|tel:)/i.test(href ?? "")) return element("span", className, ...children);
  return Object.assign(element("a", className, ...children), { href, target: "_blank", rel: "noopener noreferrer" });
}

/** A box that scrolls must take the focus, or a keyboard cannot read all of it. */
export const scrolling = (node) => Object.assign(node, { tabIndex: 0 });

export const forScreenReaders = (text) => element("span", "unseen", text);

/** Nodes that are there already are not moved, so they keep the focus and the selection. */
export function setChildren(parent, wanted) {
  const kept = new Set(wanted);
  for (const child of [...parent.childNodes]) if (!kept.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of wanted) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}
