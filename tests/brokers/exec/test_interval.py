"""The wait for a stop, with a real tracee."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

from capwrap.brokers.exec import interval
from capwrap.kernel import ptrace
from capwrap.kernel.libc import call


def with_tracee(wait):
    """On a thread of its own, as in the broker, so that no other child of this process is waited for."""

    def seize_and_wait():
        call("ptrace", ptrace.PTRACE_SEIZE, process.pid, 0, 0)
        return wait(process.pid)

    with subprocess.Popen(["sleep", "600"]) as process:
        try:
            with ThreadPoolExecutor(1) as thread:
                return process.pid, thread.submit(seize_and_wait).result()
        finally:
            process.kill()


def test_chores_are_done_until_the_stop_and_no_longer():
    done = []

    def wait(pid):
        def stop_it():
            os.kill(pid, signal.SIGUSR1)
            os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOWAIT)

        return interval.await_stop([lambda: done.append("before"), stop_it, lambda: done.append("after")])

    pid, stop = with_tracee(wait)
    assert (stop, done) == ((pid, 0, signal.SIGUSR1), ["before"])


def test_a_tracee_that_dies_ends_the_wait():
    assert with_tracee(lambda pid: interval.await_stop([lambda: os.kill(pid, signal.SIGKILL)]))[1] is None


def test_no_processor_is_spare_while_another_thread_waits_for_one():
    allowed = os.sched_getaffinity(0)
    with subprocess.Popen(["yes"], stdout=subprocess.DEVNULL) as busy:
        try:
            os.sched_setaffinity(0, [min(allowed)])
            assert not all(interval.has_spare_processor() for _ in range(1000))
        finally:
            os.sched_setaffinity(0, allowed)
            busy.kill()
