"""Profiles, flags and the host, put together into one task. Nothing here changes the host."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from capwrap.authority import provenance, resources, units
from capwrap.authority.errors import CapwrapError
from capwrap.authority.host import Host, Limits
from capwrap.authority.records import ACTIONS
from capwrap.authority.resources import FILE_ACTIONS, within
from capwrap.authority.workflow import Forbid, Need, WorkflowState
from capwrap.profile import (
    commands,
    environment,
    git_config,
    installation,
    loader,
    programs,
    repository,
    states,
    system_files,
)
from capwrap.profile.dispatch import Dispatch, read_dispatch
from capwrap.profile.grants import Grants, MissingPath
from capwrap.profile.options import Options, check
from capwrap.profile.protections import Protections, relevant
from capwrap.profile.reach import Reach
from capwrap.profile.schema import FILE, FLAG, Entry, Profile, State
from capwrap.profile.services import Services
from capwrap.profile.survey import Survey

DEFAULT_TTL = 7 * 86400
DEFAULT_PRINCIPAL = "agent"
AGENTS = ("claude", "codex", "gemini")  # built-in profiles that a command of the same name brings with it
_Rule = TypeVar("_Rule", Need, Forbid)


class Request(NamedTuple):
    options: Options
    argv: Sequence[str]
    workspace: str  # free of symlinks
    environ: Mapping[str, str]


class Task(NamedTuple):
    states: Mapping[str, WorkflowState]  # those that can be reached, from the first
    host: Host
    ttl: int
    env: Mapping[str, str]
    program: str | None
    profiles: Sequence[Profile]
    home_key: str  # names the private home
    creations: Mapping[str, bool]
    absent: Mapping[Forbid, bool]
    git_dir: str | None
    git_paths: Sequence[str] | None  # what the host's git would run, if the task guards it
    remarks: Sequence[str]
    services: Services

    @property
    def start(self) -> WorkflowState:
        return next(iter(self.states.values()))


def compile_task(request: Request, hidden: Mapping[str, str], cache: str, lenient: bool = False) -> Task:
    """`hidden` gives capwrap's own paths, each with its reason, and `cache` lies within one of them.

    A lenient task is only for checking a profile: it has every state, and passes over what a real launch
    would supply, which is parameters and the workspace's paths.
    """
    check(request.options)
    return _Compiler(request, cache, lenient).compile(hidden)


class _Compiler:
    def __init__(self, request: Request, cache: str, lenient: bool) -> None:
        self._request, self._options, self._lenient = request, request.options, lenient
        options, environ, workspace = request.options, request.environ, request.workspace
        self._survey = survey = Survey(workspace, "")
        self._home = environment.settle_home(environ, survey)
        self._chosen = loader.load(
            [*(options.profile or _automatic(request.argv)), *options.with_], workspace, survey.home, cache
        )
        self._services = Services(environ, environment.assigned(options.env), survey, cache)
        self._profiles = [self._services.adopt(profile) for profile in loader.flatten(self._chosen)]
        self._services.check()
        self._dispatch = read_dispatch(options.workflow, workspace) if options.workflow else Dispatch()
        self._parameters = {**self._dispatch.parameters, **options.set}
        own = {"HOME": self._home, "PWD": environment.settle_workspace(environ, survey), "TMPDIR": "/tmp"}
        self._env = environment.variables(
            environ, self._profiles, options.env, own | self._services.variables
        )
        path = self._env["PATH"]
        self._program = programs.locate(request.argv[0], path, survey) if request.argv else None
        self._repository = repository.find(survey)
        self._git_dir = self._repository.common.path if self._repository else None
        self._git_settings = git_config.users_settings(environ, survey.home, self._git_dir)
        self._guards_git = any(entry.resource == "@git" for each in self._profiles for entry in each.guards)
        self._git_paths = (
            repository.sensitive_paths(self._repository, self._git_settings, survey)
            if self._guards_git
            else []
        )
        self._grants = Grants(survey, environ, path, self._parameters, self._program, self._repository)
        self._protections = Protections(survey, path, self._parameters, self._git_paths)
        self._reach = Reach(survey, self._parameters, self._services.credentials)
        self._remarks = self._services.remarks

    def compile(self, hidden: Mapping[str, str]) -> Task:
        graph = states.merged(self._profiles)
        names = list(graph) if self._lenient else states.reachable(graph, self._first(graph))
        common = self._resolve(self._needs, self._common_entries()) + self._handles()
        needs = {name: common + self._resolve(self._needs, graph[name].entries) for name in names}
        needs = {name: commands.settled(needs[name], self._grants.launched, self._survey) for name in names}
        ceiling = [need for held in needs.values() for need in held]
        forbids = tuple(self._forbids(hidden, ceiling))
        principal = (
            self._dispatch.principal or self._setting(lambda each: each.principal) or DEFAULT_PRINCIPAL
        )
        place = [self._survey.workspace, principal]
        task_id = self._dispatch.task_id or _short_hash(place)
        return Task(
            states={
                name: WorkflowState(principal, task_id, name, tuple(needs[name]), forbids, graph[name].next)
                for name in names
            },
            host=self._host(ceiling, forbids),
            ttl=self._ttl(),
            env=self._env,
            program=self._program,
            profiles=self._profiles,
            home_key=self._options.home or _short_hash([*place, *self._home_profiles()]),
            creations=self._grants.creations,
            absent=self._protections.absent,
            git_dir=self._git_dir,
            git_paths=[self._survey.find(path).path for path in self._git_paths]
            if self._guards_git
            else None,
            remarks=self._remarks,
            services=self._services,
        )

    def _first(self, graph: Mapping[str, State]) -> str:
        options = self._options
        given = [(options.state, "--state"), (self._dispatch.state, f"{options.workflow}: state")]
        return states.first(graph, [*given, (self._setting(lambda each: each.start), "start")])

    def _setting(self, pick: Callable[[Profile], str | None]) -> str | None:
        values = loader.settings(self._chosen, pick)
        return values[-1] if values else None

    def _home_profiles(self) -> list[str]:
        """`--with` is left out, so that adding a toolchain does not lose an agent's history."""
        chosen = self._chosen[: len(self._chosen) - len(self._options.with_)]
        return sorted({each.name if each.author != FILE else each.path for each in chosen})

    def _ttl(self) -> int:
        if self._options.ttl is None:
            return min(loader.settings(self._chosen, lambda each: each.ttl), default=DEFAULT_TTL)
        try:
            return units.seconds(self._options.ttl)
        except ValueError as error:
            raise CapwrapError(f"--ttl: {error}") from None

    def _common_entries(self) -> Iterator[Entry]:
        for profile in self._profiles:
            yield from profile.needs
        for action in ACTIONS:
            for text in getattr(self._options, action):
                if not text or "\0" in text:
                    raise CapwrapError(f"--{action}: the value is empty or holds a NUL")
                yield Entry(action, text, f"--{action}", FLAG)

    def _handles(self) -> list[Need]:
        names = [flag.partition("=")[0].upper() for flag in self._options.fd]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise CapwrapError(f"--fd: the name {twice} is given twice")
        return [self._grants.handle(flag) for flag in self._options.fd]

    def _needs(self, entry: Entry) -> list[Need]:
        needs = (self._grants if entry.action in FILE_ACTIONS else self._reach).needs(entry)
        return [
            need for need in needs if need.arguments != ()
        ]  # filled from an empty list, it allows nothing

    def _rules(self, entry: Entry) -> Iterable[Forbid]:
        return (self._protections if entry.action in FILE_ACTIONS else self._reach).forbids(entry)

    def _resolve(self, resolve: Callable[[Entry], Iterable[_Rule]], entries: Iterable[Entry]) -> list[_Rule]:
        rules: list[_Rule] = []
        for entry in entries:
            if self._lenient and entry.parameters() - self._parameters.keys():
                continue
            try:
                rules += resolve(entry)
            except MissingPath as error:
                if not self._lenient:
                    raise
                self._remarks.append(str(error))
        return rules

    def _forbids(self, hidden: Mapping[str, str], ceiling: list[Need]) -> Iterator[Forbid]:
        protections, survey = self._protections, self._survey
        written = [entry for each in self._profiles for entry in each.forbids]
        yield from self._resolve(self._rules, [*written, *self._services.source_files()])
        for path, origin in hidden.items():
            yield Forbid("read", survey.hold(survey.find(path)), origin)
        guards = self._resolve(protections.guards, (e for each in self._profiles for e in each.guards))
        law = dict.fromkeys(installation.own_paths(), "capwrap's own install")
        law |= {each.path: "a profile in force" for each in self._profiles if each.author == FILE}
        law |= {self._dispatch.path: "--workflow"} if self._dispatch.path else {}
        for words, origin in self._services.source_commands():
            law |= dict.fromkeys(programs.involved(words, self._request.environ, survey), origin)
        guards += [rule for path, origin in law.items() for rule in protections.guard("write", path, origin)]
        yield from relevant(guards, ceiling)

    def _host(self, ceiling: list[Need], forbids: Sequence[Forbid]) -> Host:
        survey = self._survey
        files = self._files(
            {need.resource for need in ceiling} - {rule.resource for rule in forbids}, forbids
        )
        for path in files:
            if (found := survey.find(path)).mode and not found.links:
                survey.folders[path] = False
        agent = self._request.environ.get("SSH_AUTH_SOCK", "")
        if agent.startswith("/") and survey.find(agent).path in self._reach.sockets:
            self._env.setdefault("SSH_AUTH_SOCK", survey.find(agent).path)
        if self._options.result:  # so that the agent cannot redirect where the supervisor writes
            survey.pinned.add(survey.hold(survey.find(survey.absolute(self._options.result) + "/..")))
        limits = [each.limits for each in self._profiles]
        return Host(
            survey.workspace,
            survey.home,
            "",
            survey.folders,
            {path: target for path, target in survey.links.items() if path not in files},
            frozenset(survey.libraries),
            frozenset(survey.pinned),
            files,
            Limits(*(min(filter(None, values), default=None) for values in zip(*limits, strict=True))),
            {path: path for path in self._reach.sockets},
        )

    def _files(self, granted: set[str], forbids: Sequence[Forbid]) -> dict[str, str]:
        files = system_files.name_service(self._home) if resources.PRIVATE_ETC in granted else {}
        if resources.PRIVATE_GIT in granted:
            workspace, settings = self._survey.workspace, self._git_settings
            masked = [rule.resource for rule in forbids if rule.action == "read" and not rule.pattern]
            names = sorted({path[len(workspace) + 1 :] for path in masked if within(path, workspace)} - {""})
            config = git_config.carried(settings, system_files.GIT_IGNORE)
            # A git built with another prefix needs the variable; one with a bare environment, the file.
            files |= {"/etc/gitconfig": config, system_files.GIT_CONFIG: config}
            files[system_files.GIT_IGNORE] = git_config.ignored(
                settings, self._request.environ, self._survey.home, names
            )
            self._env.setdefault("GIT_CONFIG_SYSTEM", system_files.GIT_CONFIG)
        return files


def _automatic(argv: Sequence[str]) -> list[str]:
    return ["default", *(name for word in argv[:1] if (name := word.rpartition("/")[2]) in AGENTS)]


def _short_hash(parts: list[str]) -> str:
    return provenance.digest(parts)[-16:]
