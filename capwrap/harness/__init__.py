"""What an agent CLI is told of its tools; the parity check; and the import of allow-lists."""

# The adapter for each command. It is here so that a launch of any other imports nothing more.
PROGRAMS = {"claude": "claude", "codex": "codex", "gemini": "gemini", "cursor-agent": "cursor"}
