#!/bin/sh
# Install the agent CLIs pinned in package.json, once, and print the folder that holds their commands.
set -eu

manifest=$(dirname "$0")/package.json
cache=${CAPWRAP_TEST_AGENTS:-/var/tmp/capwrap-agents-$(id -u)}
target=$("$(dirname "$0")/../npm-install" "$manifest" "$cache" CAPWRAP_TEST_AGENTS)
echo "$target/node_modules/.bin"
