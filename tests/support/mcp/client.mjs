// Drive the official TypeScript SDK's client, and print what each step gave.
//     node client.mjs PACKAGES '{"command": [...], "mode": "auto", "steps": [[METHOD, PARAMS], ...]}'
import { createRequire } from "node:module";

const require = createRequire(`${process.argv[2]}/`);
const { Client } = require("@modelcontextprotocol/client");
const { StdioClientTransport } = require("@modelcontextprotocol/client/stdio");

const { command, mode, steps } = JSON.parse(process.argv[3]);
const client = new Client(
  { name: "test", version: "1" },
  { capabilities: { sampling: {} }, versionNegotiation: { mode } },
);
client.setRequestHandler("sampling/createMessage", () => ({
  role: "assistant",
  model: "stand-in",
  content: { type: "text", text: "hold" },
}));
await client.connect(new StdioClientTransport({ command: command[0], args: command.slice(1) }));

const results = [];
for (const [method, params] of steps) {
  results.push(await client[method](params).catch((error) => ({ thrown: error.message })));
}
console.log(JSON.stringify({ version: client.getNegotiatedProtocolVersion(), results }));
await client.close();
