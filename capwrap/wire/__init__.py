"""The control messages between capwrap's processes, and the table of who may send which."""
