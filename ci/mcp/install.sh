#!/bin/sh
# Install the MCP packages pinned in a package.json, once, and print the folder that holds node_modules.
# Every user can read the result. Concurrent calls wait for the first.
#
#     ci/mcp/install.sh [MANIFEST]
set -eu
umask 022

manifest=${1:-$(dirname "$0")/package.json}
cache=${CAPWRAP_TEST_MCP:-/var/tmp/capwrap-mcp-$(id -u)}
target=$cache/$(sha256sum <"$manifest" | cut -c1-16)

mkdir -p "$cache"
if [ -L "$cache" ] || [ ! -O "$cache" ]; then
    echo "install.sh: $cache is a link or belongs to another user; set CAPWRAP_TEST_MCP to another folder" >&2
    exit 1
fi

exec 9>"$cache/lock"
flock 9
if [ ! -e "$target/installed" ]; then
    rm -rf "$target"
    mkdir "$target"
    cp "$manifest" "$target/package.json"
    (cd "$target" && npm install --no-package-lock --no-audit --no-fund --loglevel=error >&2 9>&-)
    touch "$target/installed"
fi
echo "$target"
