// The files that wait to be sent with the next message.

import { element, icon, iconButton } from "./dom.js";
import { sizeOf, words } from "./words.js";

const PICTURES = ["image/png", "image/jpeg", "image/gif", "image/webp"];

export class Attachments {
  node = element("div", "attachments");
  files = [];
  mostBytes = Infinity;
  #listener;

  /** `listener` has `changed()` and `complain(text)`. */
  constructor(listener) {
    this.#listener = listener;
  }

  add(chosen) {
    for (const file of chosen) {
      const size = this.files.reduce((sum, each) => sum + each.size, file.size);
      if (size > this.mostBytes) this.#listener.complain(words.tooLarge(file.name, sizeOf(this.mostBytes)));
      else this.set([...this.files, file]);
    }
  }

  set(files) {
    this.files = files;
    this.node.replaceChildren(...files.map((file) => this.#chip(file)));
    this.#listener.changed();
  }

  #chip(file) {
    const remove = iconButton("cross", words.remove(file.name), () => this.set(this.files.filter((each) => each !== file)));
    return element("span", "chip", icon("file"), element("span", "name", file.name), remove);
  }
}

/** The model sees a picture. The gateway saves any other file in the session's workspace, for tools to read. */
export function asInput(file) {
  const isPicture = file.is_picture || PICTURES.includes(file.type);
  const part = (url) => (isPicture ? { type: "input_image", image_url: url } : { type: "input_file", filename: file.name, file_data: url });
  if (file.data) return part(file.data); // the gateway has given it back, for a retry
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(part(reader.result));
    reader.onerror = () => reject(Object.assign(new Error(words.unreadable(file.name)), { isWorded: true }));
    reader.readAsDataURL(file);
  });
}
