"""The network and credential broker: the only way out of a sandbox that has nothing but loopback.

    listeners ─▶ entrances ─┬─▶ tunnel ─────────────────────────────▶ dial ─▶ upstream
                            └─▶ conversation ─▶ judge ─▶ exchange ──▶ dial ─▶ upstream

`broker.NetworkBroker` is the whole of it to a supervisor, `contract` is what it asks of one, and `inside` is
what the sandbox must be given. Each connection has its own thread and blocking sockets. `ssl`, `h11` and
`cryptography` are imported by the first connection that needs them, and this file imports nothing.
"""
