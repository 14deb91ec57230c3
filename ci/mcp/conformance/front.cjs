// Give a stdio server a URL, which the suite needs: one process for each session.
//     LISTEN_FD=N node front.cjs PACKAGES COMMAND...
const { StdioClientTransport } = require("./sdk.cjs")("client/stdio");
const serve = require("./serve.cjs");

serve(async (web) => {
  const [command, ...args] = process.argv.slice(3);
  const program = new StdioClientTransport({ command, args, stderr: "ignore" });
  const open = new Set();
  web.onmessage = (message) => {
    if (message.method && "id" in message) open.add(message.id);
    program.send(message);
  };
  // stdio does not say which request a server's message belongs to, so it goes with the latest.
  program.onmessage = (message) => {
    if (!message.method) open.delete(message.id);
    web.send(message, message.method ? { relatedRequestId: [...open].at(-1) } : {}).catch(() => {});
  };
  await program.start();
});
