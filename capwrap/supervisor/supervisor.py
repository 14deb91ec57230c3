"""One task's mediator, ledger and sandbox, from the launch to the last record."""

import os
from typing import TYPE_CHECKING, Any

from capwrap.audit import entries
from capwrap.audit.ledger import Ledger
from capwrap.audit.store import new_session_id
from capwrap.authority.derive import derive
from capwrap.authority.errors import TTL_EXPIRED, CapwrapError
from capwrap.authority.lifecycle import Standing
from capwrap.authority.mediator import Mediator
from capwrap.kernel import events
from capwrap.sandbox.layout import EMPTY
from capwrap.sandbox.plan import plan
from capwrap.sandbox.sandbox import Sandbox
from capwrap.supervisor import command
from capwrap.supervisor.aftermath import Aftermath
from capwrap.supervisor.books import Books
from capwrap.supervisor.creations import Creations
from capwrap.supervisor.furnishing import furnish
from capwrap.supervisor.homes import StoredHome
from capwrap.supervisor.loop import Loop
from capwrap.supervisor.network import Network
from capwrap.supervisor.owner import Owner
from capwrap.supervisor.prepare import Prepared, warnings
from capwrap.supervisor.result import Outcome

if TYPE_CHECKING:
    from capwrap.supervisor.execs import Execs


class Supervisor:
    def __init__(self, sandbox: Sandbox, prepared: Prepared, owner: Owner) -> None:
        self.prepared, self.session, self.loop = prepared, new_session_id(), Loop()
        self._sandbox, self._owner = sandbox, owner
        self._host, self._plan = prepared.task.host, EMPTY
        self._home: StoredHome | None = None
        self._aftermath: Aftermath | None = None
        self._creations = Creations()
        self._execs: Execs | None = None
        self._exit_code: int | None = None
        if prepared.request.options.strict and (guards := prepared.enforcement.unenforced_guards):
            raise CapwrapError(f"--strict: not enforced: {'; '.join(guards)}")
        command.check_found(prepared)
        self.network = Network(prepared)
        files = self.network.files()
        self._host = self._host._replace(files={**self._host.files, **files})
        owner.attach(self)
        self.standing = Standing(prepared.task.start, prepared.began, prepared.first.derivation.expiry)
        self._timer = -1
        nothing = derive(prepared.task.start._replace(needs=()), prepared.first.derivation.expiry)
        self.books = Books(self._open_ledger(), Mediator(nothing), prepared.now, self._host.workspace)

    def launch(self) -> None:
        prepared, ledger = self.prepared, self.books.ledger
        ledger.append([("start", self._opening()), *self.network.mints()])
        prepared.store.register(self.session, ledger.path, prepared.request.options.name)
        self._creations.make(prepared.task.creations, self._sandbox.pid)
        self._home = StoredHome(self._host.home_store) if self._host.home_store else None
        self.transition(prepared.first)
        command.check_permitted(prepared, self.books)
        furnish(prepared.task, self._plan, self._sandbox.namespace, self.network.secrets)
        for line in (*warnings(prepared), *self.network.start(self.books, self._sandbox.namespace)):
            self._owner.say(line)
        self._aftermath = Aftermath(prepared.task)
        env = self.network.environment(prepared.task.env) | {"CAPWRAP_SESSION": self.session}
        built = command.build(prepared, self._plan, env, self._owner)
        if prepared.enforcement.brokers_exec:
            from capwrap.supervisor import execs

            self._execs = execs.Execs(self.books, self._host, self._sandbox)
        command.check_started(prepared, (self._execs or self._sandbox).start(built, self._owner.stdio))
        self.loop.add(self._sandbox.fileno(), self._hear_sandbox)
        self._await_lapse(prepared.began)
        self._owner.started(self)

    def transition(self, after: Mediator) -> None:
        """Return once the session holds exactly `after`. A launch is the transition from the empty set."""
        ceiling = self.prepared.ceiling
        with self.books.lock:
            planned = plan(
                ceiling if after.policy in ceiling else [*ceiling, after.policy], after.policy, self._host
            )
            self.books.replace(after)
            self.books.note(("cut", {"resource": resource}) for resource in self.network.rejudge())
            try:
                if self._execs:
                    self._execs.rejudge()
                if self._home:
                    self._home.note(planned)
                self._sandbox.apply(planned)
            except BaseException:  # the mounts no longer match the set
                self._sandbox.end()
                raise
            self._plan = planned

    def signal(self, number: int, from_terminal: bool = False) -> None:
        self._sandbox.signal(number, from_terminal)

    def end(self) -> None:
        self._sandbox.end()

    def wait(self) -> int:
        while self._exit_code is None:
            if self._sandbox.backlog:
                self._hear_sandbox()
            else:
                self.loop.step()
        return self._exit_code

    def finish(self, outcome: Outcome) -> Outcome:
        """Close the books. The sandbox must have gone."""
        books = self.books
        self.network.close()
        self._creations.take_back()
        for line in books.refusals.summary(self.session) if not outcome.error else ():
            self._owner.say(line)
        for path, remark in self._aftermath.changes() if self._aftermath else ():
            books.note([("change", {"path": path, "remark": remark})])
            self._owner.say(f"{path} {remark}")
        books.note([entries.ended(outcome.exit_code, outcome.error)])
        books.ledger.close()
        if books.failure and books.failure != outcome.error:
            self._owner.say(f"the ledger is incomplete: {books.failure}")
        return outcome._replace(
            session=self.session,
            tier=self.prepared.enforcement.tier,
            denials=books.refusals.denials(),
            ledger=books.ledger.path,
            ledger_head=books.ledger.head,
        )

    def _open_ledger(self) -> Ledger:
        request, state = self.prepared.request, self.prepared.task.start
        path = self.prepared.store.ledger(self.session)
        if request.options.ledger:
            folder, name = os.path.split(os.path.join(request.workspace, request.options.ledger))
            path = os.path.join(os.path.realpath(folder), name)
            self._host = self._host._replace(
                folders={**self._host.folders, path: False}
            )  # so that it is hidden
        return Ledger(path, self.session, state.task_id, state.name)

    def _opening(self) -> dict[str, Any]:
        request, task, enforcement = self.prepared.request, self.prepared.task, self.prepared.enforcement
        return {
            "argv": list(request.argv),
            "name": request.options.name,
            "workspace": request.workspace,
            "home": task.host.home,
            "principal": task.start.principal,
            "profiles": [{"name": each.name, "hash": each.hash} for each in task.profiles],
            "tier": enforcement.tier,
            "landlock_abi": enforcement.landlock_abi,
            "unenforced_guards": list(enforcement.unenforced_guards),
        }

    def _await_lapse(self, since: float) -> None:
        if moment := self.standing.next_lapse(since):
            self._timer = events.timerfd(moment - self.prepared.boot_offset)
            self.loop.add(self._timer, self._lapse)

    def _lapse(self) -> None:
        self.loop.remove(self._timer)
        os.close(self._timer)
        now = self.prepared.now()
        self.transition(self.standing.mediator(now))
        self._await_lapse(now)

    def _hear_sandbox(self) -> None:
        kind, body = self._sandbox.next_event()
        if kind == "stopped":
            self._owner.stopped(body["number"])
        elif kind == "restored" and body["exposed"]:
            self.books.note([("exposure", {"path": body["path"]})])
            self._owner.say(f"{body['path']} was replaced from outside, and was unprotected for a moment")
        elif kind == "exited" and body.get("expired"):
            self.books.note([("expiry", {"ttl": self.prepared.task.ttl})])
            self._owner.say(f"the ttl of {self.prepared.task.ttl}s ran out, which ended the session")
            self._exit_code = TTL_EXPIRED
        elif kind == "exited":
            self._exit_code = body["code"]
