// Reads a form's inputs as the body of a request, and words what is wrong with them.
//
//   data-field     on an input: its name in the body    data-in    the object of the body that it goes in
//   data-type      one of `readers`, or else JSON       data-body  on a form or a button: JSON to begin with
//   data-required  it is sent even when it is empty, and then not as null
//   data-changes   on a form: send only the fields that have been edited, so as not to undo somebody else's change

const NUMBER = /^([+-]?)(\d*|[1-9]\d{0,2}(?:,\d{3})+)(?:\.(\d*))?(e[+-]?\d+)?$/i;
const JSON_EXAMPLES = { array: 'a list in JSON, such as ["a", "b"]', object: 'an object in JSON, such as {"a": 1}' };

export function bodyOf(source, submitter) {
  if (!source.dataset.body && !source.matches("form")) return undefined;
  const body = JSON.parse(source.dataset.body ?? "{}");
  for (const input of source.querySelectorAll("[data-field]")) {
    const skipped = input.matches("button") ? input !== submitter : input.type === "radio" && !input.checked;
    const isWanted = "changes" in source.dataset ? isEdited(input) : input.value !== "" || "required" in input.dataset;
    if (skipped || !isWanted) continue;
    const holder = input.dataset.in ? (body[input.dataset.in] ??= {}) : body;
    holder[input.dataset.field] = valueOf(input);
  }
  return JSON.stringify(body);
}

/** The API's message, with the form's labels in place of the names of its fields. */
export function inWordsOf(form, message) {
  const inputs = [...form.querySelectorAll("[data-field]:not([data-in])")].filter((input) => input.labels?.length);
  const labels = new Map(inputs.map((input) => [input.dataset.field, labelOf(input)]));
  return message.replace(/^\w+|(?<= )[a-z]+_\w+/g, (name) => (labels.has(name) ? `"${labels.get(name)}"` : name));
}

function labelOf(input) {
  const [label] = input.labels;
  const holder = input.type === "checkbox" ? (label.querySelector("span") ?? label) : label;
  const words = [...holder.childNodes].find((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
  return words?.data.trim() ?? input.dataset.field;
}

function isEdited(input) {
  if (input.type === "checkbox") return input.checked !== input.defaultChecked;
  if (input.matches("select")) return !input.selectedOptions[0].defaultSelected;
  return input.value !== input.defaultValue;
}

function valueOf(input) {
  const { type = "string", field } = input.dataset;
  if (input.type === "checkbox") return input.checked;
  if (type === "string") return input.value;
  const text = input.value.trim();
  // A list that narrows the checkbox of the same field.
  if (type === "grant" && text === "") return input.form.querySelector(`[type=checkbox][data-field=${field}]`).checked;
  if (text === "" && "changes" in input.form.dataset && !("required" in input.dataset)) return null;
  const [read, expected] = readers[type] ?? [json, JSON_EXAMPLES[type] ?? "valid JSON"];
  const value = read(text);
  if (value !== undefined) return value;
  input.focus();
  throw new Error(`${labelOf(input)} must be ${expected}.`);
}

/** An id of twenty digits must not be rounded on its way to the tool. */
function json(text) {
  const exact = (_, value, context) => (typeof value === "number" && context ? JSON.rawJSON(context.source) : value);
  try {
    return JSON.parse(text, exact);
  } catch {
    return undefined;
  }
}

/** A number as JSON writes it. A comma only parts thousands: `1,5` could mean either of two things. */
function digitsOf(text) {
  const [, sign, whole, fraction, power = ""] = text.match(NUMBER) ?? [];
  if (!whole && !fraction) return undefined;
  return `${sign === "-" ? "-" : ""}${BigInt(whole.replaceAll(",", ""))}${fraction ? `.${fraction}` : ""}${power}`;
}

function numberIf(text, isFit = () => true) {
  const digits = digitsOf(text);
  return digits && isFit(Number(digits)) ? json(digits) : undefined;
}

function bytes(text) {
  const [, amount = "", prefix = "", binary] = text.match(/^([\d.,]+) *(?:([kmgt])(i)?)?b?$/i) ?? [];
  const digits = digitsOf(amount);
  const power = prefix ? "kmgt".indexOf(prefix.toLowerCase()) + 1 : 0;
  return digits && Math.round(digits * (binary ? 1024 : 1000) ** power);
}

const names = (text) => (text === "(none)" ? [] : text.split(/[\s,]+/).filter(Boolean));
const dollars = (text) => numberIf(text.replace(/^\$ *| *(\$|usd)$/i, ""), (sum) => sum > 0 && sum <= 1e6);
const count = (text) => numberIf(text, (number) => Number.isSafeInteger(number) && number > 0);

/** By type: what reads it, or else gives undefined, and what was expected. */
const readers = {
  text: [(text) => text],
  list: [names],
  grant: [names],
  time: [(text) => `${text}:00`.replace(/(T\d\d:\d\d:\d\d).*/, "$1Z")],
  bytes: [bytes, "a number of bytes, or a size such as 64 MB or 1 GiB"],
  number: [numberIf, "a number, such as 2.5"],
  integer: [(text) => numberIf(text, Number.isInteger), "a whole number"],
  count: [count, "a whole number above 0, such as 1,000. For no limit, leave it empty"],
  dollars: [dollars, "a sum above 0 and up to 1,000,000, such as 5 or 0.50. For no limit, leave it empty"],
};
