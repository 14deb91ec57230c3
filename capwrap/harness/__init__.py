"""What an agent CLI is told of its tools; the parity check; and the import of allow-lists."""
