// The official SDK, from the folder that ci/mcp/install.sh printed. It is every script's first argument.
const { createRequire } = require("node:module");

const load = createRequire(`${process.argv[2]}/`);
module.exports = (path) => load(`@modelcontextprotocol/sdk/${path}.js`);
