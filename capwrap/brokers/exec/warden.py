"""The verdict on a process at its exec stop, and again whenever the set changes.

One exec can be several calls: of the file that was loaded, of the program that it is a copy of, and of the
script that it is to interpret. Each must be granted, unless the process is a helper or a free descendant of
a granted call. No forbid may strike any of them, whoever started it.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from capwrap.authority import exec_rules, git_calls
from capwrap.authority.errors import CapwrapError
from capwrap.authority.mediator import Verdict, forbidden
from capwrap.authority.policy import Policy
from capwrap.authority.resources import DESCENDANT_OF, HELPER_OF, is_path, nearest
from capwrap.brokers.exec import images, processes
from capwrap.brokers.exec.images import Call, Known
from capwrap.brokers.exec.processes import Process
from capwrap.brokers.exec.runs import Head, Request, Run, Runs

UNKNOWN = "an unreadable program"
_LOADING = ("LD_PRELOAD", "LD_AUDIT", "LD_LIBRARY_PATH")


class Authority(Protocol):
    """Every act is `execute`."""

    @property
    def lock(self) -> AbstractContextManager[Any]: ...
    @property
    def policy(self) -> Policy: ...
    def judge(self, resource: str, arguments: Any, counted: bool = True) -> Verdict: ...
    def record(self, resource: str, arguments: Any, verdict: Verdict) -> Verdict: ...


class Ended(NamedTuple):
    pid: int  # as the supervisor sees it
    resource: str
    words: tuple[str, ...]


class _Start(NamedTuple):
    """The facts of one exec."""

    process: Process
    program: str
    own: Call
    originals: list[Call]
    scripts: list[Call]
    interprets: str  # the script that it was given as its `#!` line says, if any
    flaw: str  # why no rule could allow it

    @property
    def calls(self) -> list[Call]:
        return [*self.scripts, *self.originals, self.own]


class Warden:
    def __init__(self, authority: Authority, places: Mapping[str, str]) -> None:
        """`places` gives the private resource at each path inside."""
        self._authority, self._places = authority, places
        self._loading = {f"{name}=" for name in _LOADING}
        self._runs = Runs()
        self._indexed: tuple[Policy, Known, set[str | None]] | None = None

    def expect(self, env: Mapping[str, str]) -> None:
        """Take the first process's variables for the operator's own."""
        self._loading |= {f"{name}={env[name]}" for name in _LOADING if name in env}

    def admit(self, pid: int) -> str:
        """Why the process, held at its exec stop, may not run; empty if it may. Counts and records."""
        try:
            try:
                start = self._observe(pid)
                with self._authority.lock:
                    return self._decide(start)
            except (FileNotFoundError, ProcessLookupError):
                return "the process has gone"
            except OSError as error:
                verdict = Verdict(False, f"it cannot be checked against the exec rules ({error.strerror})")
                return self._authority.record(UNKNOWN, None, verdict).reason
        except CapwrapError as error:  # the ledger
            return str(error)

    def rejudge(self) -> list[Ended]:
        """End each process whose exec the current set would not allow, and return once they have gone."""
        ended: list[Ended] = []
        with self._authority.lock:
            lost = {id(run.requests) for run in self._runs if not self._still_granted(run)}
            # One that forked just before it was killed leaves a child for the next round.
            while (
                doomed := [each for each in self._runs.live() if id(each[1].requests) in lost] if lost else []
            ):
                processes.end(process for process, _ in doomed)
                ended += [Ended(process.pid, *run.call) for process, run in doomed]
        return ended

    def _still_granted(self, run: Run) -> bool:
        return all(self._authority.judge(*request, counted=False).granted for request in run.requests)

    def _observe(self, pid: int) -> _Start:
        policy, known, _ = self._index()
        program, argv = processes.program(pid), processes.strings(pid, "cmdline")
        image = images.inspect(f"/proc/{pid}/exe")
        resource = program
        if (place := nearest(program, self._places)) and not any(policy.covering("read", program)):
            resource = self._places[place]
        flaw = "a dynamic loader cannot be started by itself under exec rules" if image.is_loader else ""
        if program.startswith("/memfd:"):
            flaw = "a program in memory cannot be started under exec rules"
        scripts = list(known.scripts(pid, program, argv))
        return _Start(
            processes.look(pid),
            program,
            Call(resource, exec_rules.words_of(program, argv)),
            known.originals(image, resource, argv),
            [call for call, _ in scripts],
            next((call.resource for call, is_exact in scripts if is_exact), ""),
            flaw,
        )

    def _index(self) -> tuple[Policy, Known, set[str | None]]:
        """The current policy, the files that its rules name, and the programs that have helpers."""
        policy = self._authority.policy
        if not (indexed := self._indexed) or indexed[0] is not policy:
            held = [each for each in policy.capabilities if each.action == "execute"]
            ruled = {rule.resource for rule in policy.forbids if rule.action == "execute"}
            ruled |= {each.resource for each in held if exec_rules.is_rule(each.constraints)}
            helped = {exec_rules.has_helpers(each.constraints.arguments) for each in held}
            indexed = self._indexed = policy, Known(filter(is_path, ruled)), helped
        return indexed

    def _decide(self, start: _Start) -> str:
        authority = self._authority
        if start.flaw:
            return authority.record(*start.own, Verdict(False, start.flaw)).reason
        for call in start.calls[:-1]:  # its own call meets the forbids whenever it is judged
            if rule := authority.policy.forbidding("execute", *call):
                return authority.record(*call, forbidden(rule)).reason
        head = self._runs.head_over(start.process)
        if head and (request := self._as_kin(start, head)) and (verdict := authority.judge(*request)).granted:
            authority.record(*request, verdict)
            self._remember(start, (request, head.call), head)
            return ""
        return self._decide_alone(start, head)

    def _as_kin(self, start: _Start, head: Head) -> Request | None:
        program, words = head.call
        if not head.frees and program.endswith("/git"):
            if not git_calls.is_part_of(words, _git_words(start)) or self._is_injected(start):
                return None
        elif (
            not head.frees and start.scripts
        ):  # a rule of its own applies, though its interpreter is a helper
            return None
        kinship = DESCENDANT_OF if head.frees else HELPER_OF
        return start.own.resource, exec_rules.kin(kinship, program, start.own.words)

    def _decide_alone(self, start: _Start, inherited: Head | None) -> str:
        authority, own = self._authority, start.own
        requests: list[Request] = list(start.calls)
        if start.interprets:
            as_helper = own.resource, exec_rules.kin(HELPER_OF, start.interprets, own.words)
            requests[-1] = as_helper if authority.judge(*as_helper).granted else own
        verdicts = [authority.judge(*request) for request in requests]
        for request, verdict in zip(requests, verdicts, strict=True):
            if not verdict.granted:
                return authority.record(*request, verdict).reason
        bounds = [verdict.capability.constraints.arguments for verdict in verdicts if verdict.capability]
        if any(bounds) and (variable := self._is_injected(start)):
            reason = f"{variable} would load other code into a program that has rules"
            return authority.record(*start.calls[0], Verdict(False, reason)).reason
        # `env` is on its way to the script's interpreter, whose own exec is the one to count.
        skipped = len(start.scripts) if own.resource.endswith("/env") else 0
        for request, verdict in list(zip(requests, verdicts, strict=True))[skipped:]:
            authority.record(*request, verdict)
        self._remember(start, requests, inherited if skipped else self._head(start, bounds[0]) or inherited)
        return ""

    def _head(self, start: _Start, granted: Any) -> Head | None:
        call, frees = start.calls[0], exec_rules.frees_descendants(granted)
        # Children from before the exec are not this program's, and later could not be told from its own.
        if (frees or call.resource in self._index()[2]) and not processes.has_children(start.process.pid):
            return Head(call, frees)
        return None

    def _remember(self, start: _Start, requests: Sequence[Request], head: Head | None) -> None:
        self._runs.add(start.process, Run(start.program, start.calls[0], tuple(requests), head))

    def _is_injected(self, start: _Start) -> str:
        """The variable, set inside the session, that tells the loader to bring in more code."""
        for entry in processes.strings(start.process.pid, "environ"):
            if entry.startswith("LD_") and entry not in self._loading and entry.partition("=")[0] in _LOADING:
                return entry.partition("=")[0]
        return ""


def _git_words(start: _Start) -> Sequence[str] | None:
    """The exec as a call of git; None if it is some other program."""
    for resource, words in start.calls:
        name = resource.rpartition("/")[2]
        if name == "git":
            return words
        if name.startswith("git-") or "/git-core/" in resource:
            return name.removeprefix("git-"), *words
    return None
