import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { APICallError, generateText, jsonSchema, stepCountIs, streamText, tool } from "ai";

export const askOpenAIProvider = (question) => ask((settings) => createOpenAI(settings).chat, question);

export const askCompatibleProvider = (question) => ask(createOpenAICompatible, question);

async function ask(provider, { baseURL, apiKey, mode, stream, text, tools }) {
  const inputSchema = jsonSchema({ type: "object" });
  const request = {
    model: provider({ name: "toolway", baseURL, apiKey, headers: { "X-Tool-Mode": mode } })("test-model"),
    prompt: text,
    tools: Object.fromEntries(tools.map(({ name, run }) => [name, tool({ inputSchema, execute: run })])),
    stopWhen: stepCountIs(5),
  };
  try {
    return { text: stream ? await streamed(request) : (await generateText(request)).text };
  } catch (error) {
    if (APICallError.isInstance(error)) {
      return { error: error.constructor.name, status: error.statusCode, message: error.message };
    }
    if (error instanceof Error) throw error;
    return { error: "error part", message: error.message ?? error }; // the content of a stream's error chunk
  }
}

async function streamed(request) {
  const result = streamText({ ...request, onError() {} });
  for await (const part of result.fullStream) {
    if (part.type === "error" || part.type === "tool-error") throw part.error;
  }
  return result.text;
}
