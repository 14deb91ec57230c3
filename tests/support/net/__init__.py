"""Servers on loopback for network tests. Each is a context manager, and records what reached it."""
