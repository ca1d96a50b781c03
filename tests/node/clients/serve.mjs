// Asks through an SDK for each line of JSON on stdin, and prints the outcome. See tests/clients/sdks.py.
import { createInterface } from "node:readline";
import { askOpenAI } from "./openai.mjs";
import { askCompatibleProvider, askOpenAIProvider } from "./vercel.mjs";

const sdks = {
  "openai-node": askOpenAI,
  "vercel-openai": askOpenAIProvider,
  "vercel-compatible": askCompatibleProvider,
};

for await (const line of createInterface({ input: process.stdin })) {
  const { sdk, url, key, own_tools, ...question } = JSON.parse(line);
  const tools = own_tools.map((name) => ({
    name,
    async run(args) {
      if (name === "locate") return `${args.place} is in France`;
      const response = await fetch(`${url}/api/tools/${name}`, {
        method: "POST",
        headers: { authorization: `Bearer ${key}` },
        body: JSON.stringify({ arguments: args }),
      });
      return (await response.json()).formatted;
    },
  }));
  const outcome = await sdks[sdk]({ baseURL: `${url}/openai/v1`, apiKey: key, tools, ...question }).catch((error) => ({
    crash: error.stack ?? JSON.stringify(error),
  }));
  console.log(JSON.stringify(outcome));
}
