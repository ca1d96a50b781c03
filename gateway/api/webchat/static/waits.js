// The card of a call that waits: for a confirmation, an approval, a sign-in, or the answer to a server's question.

import { button, element, link } from "./dom.js";
import { addressOf } from "./files.js";
import { words } from "./words.js";

const AGREE = { confirmation: "confirm", approval: "approve", input: "submit" };

export const signInLink = ({ server, url }) => link("button primary", addressOf(url), words.signIn(server));

/** `decide` takes the body of the answer, and gives whether it was taken. */
export function waitNode(wait, decide) {
  const form = element("form", "wait", element("p", "kind", words[wait.kind]), element("h3", "", wait.title));
  form.ariaLabel = `${words[wait.kind]}: ${wait.title}`;
  const inputs = wait.may_agree ? inputsOf(wait.requested_schema) : [];
  const reason = wait.kind === "approval" && wait.may_refuse && Object.assign(element("input"), { ariaLabel: words.reason, placeholder: words.reasonHint });
  const choices = element("div", "choices");

  async function answer(approve) {
    const decision = { approve };
    if (reason?.value) decision.reason = reason.value;
    if (approve && wait.requested_schema) decision.content = Object.fromEntries(inputs.map((each) => [each.name, each.read()]));
    for (const each of choices.querySelectorAll("button")) each.disabled = true;
    if (await decide(decision)) return;
    for (const each of choices.querySelectorAll("button")) each.disabled = false;
  }

  if (wait.may_refuse) choices.append(button("button", () => answer(false), wait.kind === "approval" ? words.refuse : words.decline));
  if (wait.kind === "sign_in") choices.append(signInLink(wait));
  else if (wait.may_agree) choices.append(button("button primary", () => form.reportValidity() && answer(true), words[AGREE[wait.kind]]));
  form.onsubmit = (event) => {
    event.preventDefault();
    if (reason) answer(false); // Enter in the reason's box
    else if (wait.kind === "input") answer(true);
  };
  const nodes = [...detailsOf(wait), ...inputs.map((each) => each.node), whoElse(wait), reason, choices.firstChild && choices];
  form.append(...nodes.filter(Boolean));
  return form;
}

function* detailsOf({ kind, untrusted, fields = [], message, server, url }) {
  if (untrusted) yield element("p", "notice", words.untrusted(untrusted));
  if (fields.length) yield element("dl", "", ...fields.map(([label, text]) => element("div", text.includes("\n") && "lines", element("dt", "", label), element("dd", "", text))));
  if (kind !== "input") return;
  yield element("p", "", element("span", "quiet", `${words.asks(server)} `), message);
  if (URL.canParse(url)) yield link("button", url, words.open(new URL(url).host));
}

function whoElse({ kind, may_agree, may_refuse }) {
  if (may_agree || kind === "sign_in") return null;
  if (kind !== "approval") return element("p", "quiet", words.awaitsUser);
  return element("p", "quiet", may_refuse ? words.awaitsAnotherApprover : words.awaitsApprover);
}

/** MCP's forms are flat: texts, numbers, ticks, and one or several of a list. */
function inputsOf(schema) {
  return Object.entries(schema?.properties ?? {}).map(([name, property]) => {
    const [control, read] = controlOf(property);
    control.required = property.type !== "boolean" && Boolean(schema.required?.includes(name));
    const about = property.description && element("span", "quiet", property.description);
    return { name, read, node: element("label", "", property.title ?? name, about, control) };
  });
}

function controlOf(property) {
  const listed = property.items ?? property;
  const options = listed.oneOf ?? listed.anyOf ?? listed.enum?.map((each, index) => ({ const: each, title: listed.enumNames?.[index] }));
  if (options) {
    const select = Object.assign(element("select"), { multiple: property.type === "array" });
    if (!select.multiple) select.add(new Option());
    for (const each of options) select.add(new Option(each.title ?? each.const, each.const, false, [property.default].flat().includes(each.const)));
    return [select, () => (select.multiple ? [...select.selectedOptions].map((each) => each.value) : select.value || undefined)];
  }
  const input = element("input");
  if (property.type === "boolean") return [Object.assign(input, { type: "checkbox", checked: property.default }), () => input.checked];
  input.value = property.default ?? "";
  if (property.type === "string") {
    input.type = { email: "email", uri: "url", date: "date" }[property.format] ?? "text";
    return [input, () => input.value || undefined];
  }
  Object.assign(input, { type: "number", step: property.type === "integer" ? 1 : "any", min: property.minimum ?? "", max: property.maximum ?? "" });
  return [input, () => (input.value ? input.valueAsNumber : undefined)];
}
