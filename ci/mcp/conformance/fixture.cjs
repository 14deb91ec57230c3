// A server with the tools, resources and prompts that the suite's scenarios call by name.
// It serves HTTP on the socket in LISTEN_FD, or else stdio.
const { setTimeout: pause } = require("node:timers/promises");
const sdk = require("./sdk.cjs");

const { Server } = sdk("server/index");
const types = sdk("types");

const text = (text) => ({ type: "text", text });
const image = { type: "image", mimeType: "image/png", data: "iVBORw0KGgo=" };
const embedded = (uri) => ({ type: "resource", resource: { uri, mimeType: "text/plain", text: "inside" } });
const titled = ["a", "b"].map((name) => ({ const: name, title: name.toUpperCase() }));
const choice = { type: "string", enum: ["a", "b"] };

const elicit = (properties) => async (params, extra) => {
  const asking = { message: params.arguments?.message ?? "?", requestedSchema: { type: "object", properties } };
  const answer = await extra.sendRequest({ method: "elicitation/create", params: asking }, types.ElicitResultSchema);
  return [text(JSON.stringify(answer))];
};

const notify = (method, make) => async (params, extra) => {
  for (const step of [0, 50, 100]) {
    await extra.sendNotification({ method, params: make(step, params) });
    await pause(50);
  }
  return [text("done")];
};

const tools = {
  test_simple_text: () => [text("plain")],
  test_image_content: () => [image],
  test_audio_content: () => [{ type: "audio", mimeType: "audio/wav", data: "UklGRg==" }],
  test_embedded_resource: () => [embedded("test://embedded-resource")],
  test_multiple_content_types: () => [text("mixed"), image, embedded("test://mixed-content-resource")],
  test_error_handling: () => [text("failed on purpose")],
  test_tool_with_logging: notify("notifications/message", (step) => ({ level: "info", data: `at ${step}` })),
  test_tool_with_progress: notify("notifications/progress", (progress, { _meta }) => ({
    progressToken: _meta?.progressToken,
    progress,
    total: 100,
  })),
  test_sampling: async ({ arguments: given }, extra) => {
    const params = { messages: [{ role: "user", content: text(given.prompt) }], maxTokens: 100 };
    const request = { method: "sampling/createMessage", params };
    return [(await extra.sendRequest(request, types.CreateMessageResultSchema)).content];
  },
  test_elicitation: elicit({ username: { type: "string" }, email: { type: "string" } }),
  test_elicitation_sep1034_defaults: elicit({
    name: { type: "string", default: "John Doe" },
    age: { type: "integer", default: 30 },
    score: { type: "number", default: 95.5 },
    status: { type: "string", enum: ["active", "inactive", "pending"], default: "active" },
    verified: { type: "boolean", default: true },
  }),
  test_elicitation_sep1330_enums: elicit({
    untitledSingle: choice,
    titledSingle: { type: "string", oneOf: titled },
    legacyEnum: { ...choice, enumNames: ["A", "B"] },
    untitledMulti: { type: "array", items: choice },
    titledMulti: { type: "array", items: { anyOf: titled } },
  }),
};

const prompts = {
  test_simple_prompt: () => text("plain"),
  test_prompt_with_arguments: ({ arg1, arg2 }) => text(`${arg1} ${arg2}`),
  test_prompt_with_embedded_resource: ({ resourceUri }) => embedded(resourceUri),
  test_prompt_with_image: () => image,
};

const described = (names, more) => names.map((name) => ({ name, description: name, ...more?.(name) }));

const handlers = {
  ListTools: () => ({ tools: described(Object.keys(tools), () => ({ inputSchema: { type: "object" } })) }),
  CallTool: async (params, extra) => ({
    content: await tools[params.name](params, extra),
    isError: params.name === "test_error_handling",
  }),
  ListPrompts: () => ({ prompts: described(Object.keys(prompts)) }),
  GetPrompt: (params) => ({ messages: [{ role: "user", content: prompts[params.name](params.arguments) }] }),
  ListResources: () => ({ resources: described(["static-text", "static-binary"], (name) => ({ uri: `test://${name}` })) }),
  ReadResource: ({ uri }) => ({
    contents: [uri.endsWith("binary") ? { uri, mimeType: image.mimeType, blob: image.data } : { uri, mimeType: "text/plain", text: uri }],
  }),
  Subscribe: () => ({}),
  Unsubscribe: () => ({}),
  Complete: () => ({ completion: { values: [] } }),
};

function attach(transport) {
  const capabilities = { tools: {}, prompts: {}, resources: { subscribe: true }, logging: {}, completions: {} };
  const server = new Server({ name: "fixture", version: "1" }, { capabilities });
  for (const [name, handle] of Object.entries(handlers)) {
    server.setRequestHandler(types[`${name}RequestSchema`], (request, extra) => handle(request.params, extra));
  }
  return server.connect(transport);
}

if (process.env.LISTEN_FD) require("./serve.cjs")(attach);
else attach(new (sdk("server/stdio").StdioServerTransport)());
