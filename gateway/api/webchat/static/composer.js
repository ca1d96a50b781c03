// Where the user writes.

import { Attachments } from "./attachments.js";
import { element, iconButton } from "./dom.js";
import { words } from "./words.js";

export class Composer {
  box = Object.assign(element("textarea"), { rows: 1, ariaLabel: words.message, dir: "auto" });
  attachments;
  node;
  #actions;
  #send = iconButton("send", words.send, () => this.#submit());
  #stop = Object.assign(iconButton("stop", words.stop, (event) => this.#takeStop(event)), { hidden: true });

  /** `actions` has `send(message)`, which gives whether it took it, `stop()` and `complain(text)`. */
  constructor(actions) {
    this.#actions = actions;
    const changed = () => {
      this.#fit();
      this.box.focus();
    };
    this.attachments = new Attachments({ changed, complain: actions.complain });
    const picker = Object.assign(element("input"), { type: "file", multiple: true, hidden: true });
    picker.onchange = () => {
      this.attachments.add(picker.files);
      picker.value = "";
    };
    const attach = iconButton("attach", words.attach, () => picker.click());
    this.node = element("div", "composer", this.attachments.node, element("div", "entry", this.box, attach, this.#send, this.#stop), picker);
    this.box.oninput = () => this.#fit();
    this.box.onkeydown = (event) => this.#takeKey(event);
    this.box.onpaste = (event) => this.#takePaste(event);
    this.#send.classList.add("idle");
  }

  set isBusy(isBusy) {
    const leaving = isBusy ? this.#send : this.#stop;
    if (leaving.matches(":focus")) this.box.focus();
    this.#send.hidden = isBusy;
    this.#stop.hidden = !isBusy;
  }

  /** A message that was not sent comes back, ahead of whatever has been written since. */
  restore({ text, files }) {
    if (this.box.value.trim() !== text) this.box.value = [text, this.box.value].filter(Boolean).join("\n");
    this.attachments.set([...files, ...this.attachments.files]);
  }

  /** Files may be dropped anywhere on `area`. */
  takeDropsOn(area) {
    const hasFiles = (event) => event.dataTransfer.types.includes("Files");
    area.dataset.drop = words.drop;
    area.ondragover = (event) => {
      if (!hasFiles(event)) return;
      event.preventDefault();
      area.classList.add("dropping");
    };
    area.ondragleave = (event) => area.contains(event.relatedTarget) || area.classList.remove("dropping");
    area.ondrop = (event) => {
      area.classList.remove("dropping");
      if (!hasFiles(event)) return;
      event.preventDefault();
      this.attachments.add(event.dataTransfer.files);
    };
  }

  #submit() {
    const message = { text: this.box.value.trim(), files: this.attachments.files };
    if (!(message.text || message.files.length) || !this.#actions.send(message)) return;
    this.box.value = "";
    this.attachments.set([]);
  }

  /** Stop takes the place of Send, so the second half of a double click lands on it. */
  #takeStop(event) {
    if (event.detail < 2) this.#actions.stop();
  }

  #takeKey(event) {
    const isComposing = event.isComposing || event.keyCode === 229; // Safari has ended the composition by now
    const hasNoShiftEnter = matchMedia("(pointer: coarse)").matches;
    if (event.key !== "Enter" || event.shiftKey || isComposing || hasNoShiftEnter) return;
    event.preventDefault();
    this.#submit();
  }

  #takePaste(event) {
    const { files, types } = event.clipboardData;
    const isFromOffice = types.includes("text/plain") && types.includes("text/html"); // it adds a picture of the text
    if (!files.length || isFromOffice) return;
    event.preventDefault();
    this.attachments.add(files);
  }

  #fit() {
    this.box.style.height = "auto";
    this.box.style.height = `${this.box.scrollHeight}px`;
    this.#send.classList.toggle("idle", !this.box.value.trim() && !this.attachments.files.length);
  }
}
