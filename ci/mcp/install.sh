#!/bin/sh
# Install the MCP packages pinned in a package.json, once, and print the folder that holds node_modules.
#
#     ci/mcp/install.sh [MANIFEST]
set -eu

manifest=${1:-$(dirname "$0")/package.json}
cache=${CAPWRAP_TEST_MCP:-/var/tmp/capwrap-mcp-$(id -u)}
exec "$(dirname "$0")/../npm-install" "$manifest" "$cache" CAPWRAP_TEST_MCP
