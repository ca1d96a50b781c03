// The two dialogs of every page: a question, and a secret that is shown once.

const closed = (dialog) => new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));

let lastQuestion = Promise.resolve();

/** Whether the answer is yes. A question waits until the one before it has been answered. */
export function confirmed(question) {
  lastQuestion = lastQuestion.then(async () => {
    const dialog = document.getElementById("confirm");
    dialog.querySelector("p").textContent = question;
    dialog.returnValue = "";
    dialog.showModal();
    await closed(dialog);
    return dialog.returnValue === "yes";
  });
  return lastQuestion;
}

/** Resolves once its reader has closed it. */
export async function showSecret({ name, key }) {
  const dialog = document.getElementById("secret");
  const copy = dialog.querySelector(".copy");
  dialog.querySelector("bdi").textContent = name;
  dialog.querySelector("pre").textContent = key;
  dialog.oncancel = (event) => event.preventDefault(); // a stray Escape must not lose it
  copy.hidden = !navigator.clipboard;
  copy.textContent = "Copy";
  copy.onclick = () => navigator.clipboard.writeText(key).then(() => (copy.textContent = "Copied"));
  dialog.showModal();
  await closed(dialog);
  dialog.querySelector("pre").textContent = "";
}
