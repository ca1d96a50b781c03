import OpenAI from "openai";

export async function askOpenAI({ baseURL, apiKey, mode, stream, text, tools }) {
  const { completions } = new OpenAI({ baseURL, apiKey, defaultHeaders: { "X-Tool-Mode": mode } }).chat;
  const request = { model: "test-model", messages: [{ role: "user", content: text }] };
  try {
    let completion;
    if (tools.length) {
      completion = await completions.runTools({ ...request, stream, tools: tools.map(runnable) }).finalChatCompletion();
    } else {
      completion = await (stream ? completions.stream(request).finalChatCompletion() : completions.create(request));
    }
    return { text: completion.choices[0].message.content };
  } catch (error) {
    if (!(error instanceof OpenAI.APIError)) throw error;
    return { error: error.constructor.name, status: error.status, message: error.message };
  }
}

function runnable({ name, run }) {
  return {
    type: "function",
    function: { name, description: name, parameters: { type: "object" }, parse: JSON.parse, function: run },
  };
}
