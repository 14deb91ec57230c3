"""A live session whose command is one shell, which the test types into, and its operator's command line."""

import json
import shlex
import subprocess
import textwrap

from tests.support.box import succeeded
from tests.support.confinement import records_in

_DONE = "the command exited"


class Live:
    def __init__(self, box, profile, *options):
        self.box = box
        box.write("gate.toml", 'extends = ["shell"]\n' + textwrap.dedent(profile))
        self._ledger, self._result = box.outside / "ledger", box.outside / "result"
        own = ["-p", "gate.toml", "--name", "job", "--ledger", self._ledger, "--result", self._result]
        self.process = box.popen("run", *own, *options, "--", "sh", stdin=subprocess.PIPE)
        self.ok("true")

    def start(self, script):
        self.process.stdin.write(f'{{ {script}\n}} 2>&1 </dev/null; echo "\n{_DONE} $?"\n')
        self.process.stdin.flush()

    def collect(self):
        """The status and output of what was started."""
        lines = []
        while not (line := self.process.stdout.readline()).startswith(_DONE):
            assert line, f"the session ended: {lines} {self.process.stderr.read()}"
            lines.append(line)
        return int(line.split()[-1]), "".join(lines).strip()

    def ok(self, script):
        self.start(script)
        status, output = self.collect()
        assert status == 0, output
        return output

    def fails(self, script):
        self.start(script)
        status, output = self.collect()
        assert status != 0, output
        return output

    def why(self, action, resource):
        """Leave a denial in the ledger, and return it as evidence."""
        return self.fails(shlex.join(["capwrap", "why", action, resource])).split()[-1]

    def request(self, *words):
        self.start(shlex.join(["capwrap", "request", "--json", "--no-wait", *words]))
        status, output = self.collect()
        assert status in (0, 1), output
        reply = json.loads(output)
        assert reply["granted"] == (status == 0)
        return reply

    def refused(self, *words):
        reply = self.request(*words)
        assert (reply["outcome"], reply["granted"]) == ("deny", False), reply
        return reply["reason"]

    def waiting(self, *words, because):
        reply = self.request(*words)
        assert (reply["outcome"], reply["granted"]) == ("require-human", False), reply
        assert because in reply["reason"]
        return reply["id"]

    def operator(self, *words):
        return succeeded(self.box.capwrap(*words))

    def requests(self):
        return json.loads(self.operator("requests", "--json"))

    def records(self, kind):
        return records_in(self._ledger, kind)

    def finish(self, script="true"):
        """End with this script. Returns the result file's content, and what capwrap said."""
        _, said = self.process.communicate(f"{script}\n", timeout=60)
        return json.loads(self._result.read_text()), said
