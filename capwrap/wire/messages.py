"""Every message that one role may send to another. Both ends check it, and anything else is a fault."""

VERSION = 1

CALLER = "caller"  # a program that uses the Python API
SERVER = "fork server"
SUPERVISOR = "supervisor"
KEEPER = "keeper"
INIT = "init"
BROKER = "broker"  # the supervisor's threads, which have a channel of their own to the keeper

# (sender, receiver): {kind: the most descriptors that may come with it}
MAY_SEND: dict[tuple[str, str], dict[str, int]] = {
    (CALLER, SERVER): {"fork": 1},
    (SERVER, CALLER): {},
    (CALLER, SUPERVISOR): {"launch": 4, "signal": 0},
    (SUPERVISOR, CALLER): {"started": 0, "refused": 0, "finished": 0},
    (SUPERVISOR, KEEPER): {"apply": 0, "start": 4, "signal": 0, "end": 0},
    (KEEPER, SUPERVISOR): {"forked": 1, "done": 0, "failed": 0, "stopped": 0, "restored": 0, "exited": 0},
    (BROKER, KEEPER): {"socket": 0, "listener": 0, "place": 0},
    (KEEPER, BROKER): {"done": 1},
    (KEEPER, INIT): {"start": 250, "signal": 0},
    (INIT, KEEPER): {"ready": 1, "done": 0, "failed": 0, "stopped": 0, "exited": 0},
}

# A plan for ten thousand paths takes about one megabyte.
MAX_BYTES = 64 << 20
