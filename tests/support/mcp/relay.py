"""Join standard input and output to a Unix socket."""

import socket
import sys
import threading

stream = socket.socket(socket.AF_UNIX)
stream.connect(sys.argv[1])


def upward():
    with open(0, "rb", buffering=0) as source:
        while data := source.read(65536):
            stream.sendall(data)
    stream.shutdown(socket.SHUT_WR)


threading.Thread(target=upward, daemon=True).start()
while received := stream.recv(65536):
    sys.stdout.buffer.write(received)
    sys.stdout.buffer.flush()
