"""`[limits]`. Every attempt is bounded, so a limit that failed would cost the host nothing."""

from pathlib import Path

from capwrap.kernel.namespaces import has_own_pid_max
from tests.support.confinement import OK, Puppet, profile
from tests.support.requirements import unavailable

SLEEPERS = "for _ in range({}): os.posix_spawn('/bin/sleep', ['sleep', '60'], {{}})"


def test_processes_stop_at_the_limit_even_for_root(box):
    if box.uid == 0 and not has_own_pid_max():
        unavailable("limiting root's processes needs Linux 6.14")
    pid_max = Path("/proc/sys/kernel/pid_max").read_text()
    inside = Puppet.confined(box, *profile(box, "limits.processes = 8"))
    assert inside.attempt(SLEEPERS.format(7)) == OK
    assert inside.attempt(SLEEPERS.format(1)) == "EAGAIN"
    assert Path("/proc/sys/kernel/pid_max").read_text() == pid_max
    assert Puppet.confined(box).attempt(SLEEPERS.format(8)) == OK


def test_open_files_stop_at_a_limit_that_cannot_be_raised(box):
    act = "held = [os.dup(0) for _ in range(40)]"
    options = profile(box, "limits.open_files = 32")
    assert Puppet.confined(box, *options).attempt(act) == "EMFILE"
    assert box.sh("ulimit -n 33", *options).returncode != 0
    assert Puppet.confined(box).attempt(act) == OK


def test_each_place_in_memory_stops_at_tmp_size(box):
    places = "/tmp", "/dev/shm", box.home
    acts = [f"write('{place}/big', 'x' * 2**21)" for place in places]
    inside = Puppet.confined(box, *profile(box, 'limits.tmp_size = "1M"'), "--home", "ephemeral")
    inside.do("write('/tmp/small', 'x' * 2**19)")
    assert [inside.attempt(act) for act in acts] == ["ENOSPC"] * 3
    assert Puppet.confined(box, "--home", "ephemeral").allowed(acts) == acts
