// The official TypeScript clients, as users of the gateway. See tests/clients/test_mcp_clients.py.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";
import { Client as OldClient } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport as OldTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const info = { name: "test", version: "1" };

// Uses one of everything that server-everything has.
async function tour({ url, command, args, mode }) {
  const client = new Client(info, { capabilities: { elicitation: {} }, versionNegotiation: { mode } });
  const seen = { progress: [] };
  client.setRequestHandler("elicitation/create", async ({ params }) => {
    seen.question = params.message;
    return { action: "accept", content: { name: "Ann" } };
  });
  await client.connect(url ? new StreamableHTTPClientTransport(new URL(url)) : new StdioClientTransport({ command, args }));
  const call = (name, given, options) => client.callTool({ name: `all__${name}`, arguments: given }, options);
  seen.version = client.getNegotiatedProtocolVersion();
  seen.title = (await client.listTools()).tools.find(({ name }) => name === "all__echo").title;
  seen.echo = (await call("echo", { message: "hi" })).content[0].text;
  seen.structured = Object.keys((await call("get-structured-content", { location: "Chicago" })).structuredContent);
  const onprogress = ({ progress }) => seen.progress.push(progress);
  await call("trigger-long-running-operation", { duration: 0.3, steps: 3 }, { onprogress });
  seen.answer = JSON.stringify((await call("trigger-elicitation-request", {})).content);
  const [{ uri }] = (await client.listResources()).resources;
  seen.resource = (await client.readResource({ uri })).contents[0].text;
  const prompt = await client.getPrompt({ name: "all__args-prompt", arguments: { city: "Oslo" } });
  seen.prompt = prompt.messages[0].content.text;
  const ref = { type: "ref/prompt", name: "all__completable-prompt" };
  seen.completion = (await client.complete({ ref, argument: { name: "department", value: "E" } })).completion.values;
  await client.close();
  return seen;
}

// Gives up on a refund once it is known to wait, as at a timeout, and asks again.
async function retry({ url }) {
  const client = new OldClient(info);
  await client.connect(new OldTransport(new URL(url)));
  const refund = (attempt, options) => client.callTool({ name: "refund", arguments: { attempt } }, undefined, options);
  const patience = new AbortController();
  await refund(1, { signal: patience.signal, onprogress: () => patience.abort() }).catch(() => {});
  const result = await refund(2);
  await client.close();
  return result.content[0].text;
}

console.log(JSON.stringify(await { tour, retry }[process.argv[2]](JSON.parse(process.argv[3]))));
