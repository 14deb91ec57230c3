// Serve Streamable HTTP on the socket in LISTEN_FD. `attach` is given each new session's transport.
const { randomUUID } = require("node:crypto");
const sdk = require("./sdk.cjs");

module.exports = (attach) => {
  const { StreamableHTTPServerTransport } = sdk("server/streamableHttp");
  const sessions = new Map();
  const app = sdk("server/express").createMcpExpressApp();
  app.all("/mcp", async (request, response) => {
    let transport = sessions.get(request.headers["mcp-session-id"]);
    if (!transport) {
      transport = new StreamableHTTPServerTransport({
        sessionIdGenerator: randomUUID,
        onsessioninitialized: (id) => sessions.set(id, transport),
      });
      await attach(transport);
    }
    await transport.handleRequest(request, response, request.body);
  });
  app.listen({ fd: Number(process.env.LISTEN_FD) });
};
