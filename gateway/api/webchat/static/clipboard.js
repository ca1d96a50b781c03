// A button that copies, and says that it has.

import { element, icon, iconButton } from "./dom.js";
import { words } from "./words.js";

export function copyButton(label, textOf) {
  const made = iconButton("copy", label, async () => {
    if (!(await copy(textOf(), made))) return;
    show("check", words.copied);
    setTimeout(() => show("copy", label), 1500);
  });
  const show = (name, title) => {
    made.replaceChildren(icon(name));
    made.ariaLabel = made.title = title;
  };
  return made;
}

async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page on plain HTTP has no clipboard API.
    const box = Object.assign(element("textarea", "unseen"), { value: text });
    button.after(box);
    box.select();
    const isCopied = document.execCommand("copy");
    box.remove();
    button.focus();
    return isCopied;
  }
}
