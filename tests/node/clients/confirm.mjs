// Confirms a call through Vercel's SDK: node confirm.mjs URL STORE STREAM. Prints what was asked, and the answer.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, streamText } from "ai";

const [url, store, stream] = process.argv.slice(2);
const model = createOpenAI({ baseURL: `${url}/v1`, apiKey: "none" }).responses("agent");

async function ask(messages) {
  const request = { model, messages, providerOptions: { openai: { store: store === "True" } } };
  const result = stream === "True" ? streamText(request) : await generateText(request);
  return { content: await result.content, text: await result.text, said: (await result.response).messages };
}

const messages = [{ role: "user", content: "Pay both" }];
const first = await ask(messages);
const requests = first.content.filter((part) => part.type === "tool-approval-request");
const answers = requests.map(({ approvalId, toolCall }) => ({
  type: "tool-approval-response",
  approvalId,
  approved: toolCall.input.amount < 500,
  providerExecuted: true,
}));
const second = await ask([...messages, ...first.said, { role: "tool", content: answers }]);
console.log(JSON.stringify({ asked: requests.map(({ toolCall }) => toolCall.input), text: second.text }));
