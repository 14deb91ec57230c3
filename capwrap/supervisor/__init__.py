"""The process that owns one task. It wires the other packages together, and decides nothing itself."""
