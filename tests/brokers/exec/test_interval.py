"""The wait for a stop, with a real tracee."""

import os
import signal
import subprocess

import pytest

from capwrap.brokers.exec import interval
from capwrap.kernel import ptrace
from capwrap.kernel.libc import call


@pytest.fixture
def traced():
    """A process that runs on until it gets a signal."""
    with subprocess.Popen(["sleep", "600"]) as process:
        call("ptrace", ptrace.PTRACE_SEIZE, process.pid, 0, 0)
        yield process.pid
        process.kill()


def test_chores_are_done_until_the_stop_and_no_longer(traced):
    done = []

    def stop_it():
        os.kill(traced, signal.SIGUSR1)
        os.waitid(os.P_PID, traced, os.WSTOPPED | os.WNOWAIT)

    stop = interval.await_stop([lambda: done.append("before"), stop_it, lambda: done.append("after")])
    assert (stop, done) == ((traced, 0, signal.SIGUSR1), ["before"])


def test_a_tracee_that_dies_ends_the_wait(traced):
    assert interval.await_stop([lambda: os.kill(traced, signal.SIGKILL)]) is None


def test_no_processor_is_spare_while_another_thread_waits_for_one():
    allowed = os.sched_getaffinity(0)
    with subprocess.Popen(["yes"], stdout=subprocess.DEVNULL) as busy:
        try:
            os.sched_setaffinity(0, [min(allowed)])
            assert not all(interval.has_spare_processor() for _ in range(1000))
        finally:
            os.sched_setaffinity(0, allowed)
            busy.kill()
