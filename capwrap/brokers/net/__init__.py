"""The network and credential broker: the only way out of a sandbox that has nothing but loopback.

    listeners ─▶ entrances ─┬─▶ relay ──────────────────────────────▶ dial ─▶ upstream
                            └─▶ conversation ─▶ judge ─▶ exchange ──▶ dial ─▶ upstream

A supervisor makes one `outside.Outside` for a task and one `broker.NetworkBroker` for each sandbox.
`contract` is what they ask of it, and `inside` is what the sandbox must be given. A launch imports only what
it takes to listen. The rest, with `socket`, `ssl`, `h11` and `cryptography`, waits for the first connection
that needs it. Each connection has its own thread and blocking sockets.
"""
