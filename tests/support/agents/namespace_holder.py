"""Runs inside a new network namespace: brings loopback up, then makes listeners until its channel closes."""

import fcntl
import socket
import struct
import sys

SIOCSIFFLAGS = 0x8914
IFF_UP = 0x1


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    with socket.socket() as probe:
        fcntl.ioctl(probe, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    channel.send(b"ready")
    while port := channel.recv(16):
        try:
            with socket.create_server(("127.0.0.1", int(port))) as listener:
                socket.send_fds(channel, [b"ok"], [listener.fileno()])
        except OSError as error:
            channel.send(str(error).encode())


if __name__ == "__main__":
    main()
