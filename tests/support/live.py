"""A running session whose authority a test changes through the real commands."""

import contextlib
import json
import shlex

import psutil

from tests.support.box import succeeded
from tests.support.confinement import Puppet, profile, records

# `start` forks a process that runs some statements, takes a name, and then waits to be asked if it lives.
_START = """
import ctypes, mmap, signal, socket, subprocess, threading, time
libc, children = ctypes.CDLL(None), {}

def start(name, statements):
    ours, theirs = socket.socketpair()
    if (pid := os.fork()) == 0:
        try:
            ours.close()
            libc.prctl(15, name.encode())
            exec(statements, scope := {**globals(), "ready": lambda: theirs.send(b"None")})
            theirs.send(b"None")
            while source := theirs.recv(4096):
                try:
                    theirs.send(repr(eval(source, scope)).encode())
                except OSError as error:
                    theirs.send(repr(errno.errorcode[error.errno]).encode())
        except BaseException as error:
            theirs.send(repr(error).encode())
        finally:
            os._exit(0)
    theirs.close()
    children[name] = pid, ours
    return ours.recv(4096).decode()

def ask(name, source):
    children[name][1].send(source.encode())
    return eval(children[name][1].recv(4096))

def killed():
    return {name for name, (pid, _) in children.items() if os.waitpid(pid, os.WNOHANG)[1] == 9}

def mapped(path, flags=os.O_RDONLY, protection=mmap.PROT_READ, sharing=mmap.MAP_SHARED):
    fd = os.open(path, flags)
    assert libc.mmap(None, ctypes.c_size_t(1), protection, sharing, fd, ctypes.c_long(0)) != -1
    os.close(fd)

def in_flight(path, flags=os.O_RDONLY):
    pair, fd = socket.socketpair(), os.open(path, flags)
    socket.send_fds(pair[0], [b"x"], [fd])
    os.close(fd)
    return pair

def shell(line):
    done = subprocess.run(line, shell=True, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    return done.returncode, done.stdout + done.stderr
"""


class Live(Puppet):
    """A puppet in a session named `live`."""

    @classmethod
    def of(cls, box, text="", *options, extends="shell", **keywords):
        live = cls.confined(box, "--name", "live", *profile(box, text, extends), *options, **keywords)
        live.box = box
        live.do(_START)
        return live

    def start(self, **holders):
        for name, statements in holders.items():
            assert self.value(f"start({name!r}, {statements!r})") == "None", name

    def ask(self, name, expression):
        return self.value(f"ask({name!r}, {expression!r})")

    def killed(self):
        """The names of the started processes that have been killed since this was last asked."""
        names = self.value("sorted(killed())")
        self.do(f"for name in {names}: del children[name]")
        return set(names)

    def shell(self, line):
        return self.value(f"shell({line!r})")

    def revoke(self, action, resource):
        succeeded(result := self.box.capwrap("revoke", "live", action, resource))
        return result.stdout + result.stderr

    def advance(self, state):
        return succeeded(self.box.capwrap("advance", "live", state))

    def request(self, action, resource, refused=None):
        """Be refused, and ask the gate with that as evidence. Returns its record."""
        self.shell(f"capwrap why {action} {shlex.quote(str(refused or resource))}")
        seq = records(self.box, "decision")[-1]["seq"]
        self.shell(f"capwrap request {action} {shlex.quote(str(resource))} --evidence ledger:{seq} --no-wait")
        return records(self.box, "request")[-1]

    def approve(self, action, resource):
        asked = self.request(action, resource)
        assert asked["outcome"] == "require-human", json.dumps(asked)
        return self.box.capwrap("approve", asked["id"])

    def pids(self):
        """The session's processes by name, as the operator sees them."""
        found = {}
        for each in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                found[each.name()] = each.pid
        return found

    def ended(self):
        return {
            record.get("name")
            or record["resource"].rpartition("/")[2]: record  # the exec broker's have no name
            for record in records(self.box, "ended")
        }
