"""What a sandbox needs besides its grants: the user's git, the files made for it, and its limits."""

from capwrap.authority import resources
from capwrap.authority.hints import Collection, Mapping, Sequence
from capwrap.authority.host import Host, Limits
from capwrap.authority.resources import within
from capwrap.authority.workflow import Forbid, Need
from capwrap.profile import git_config, installation, repository, system_files
from capwrap.profile.request import Request
from capwrap.profile.schema import Profile
from capwrap.profile.survey import Survey


class Git:
    def __init__(self, environ: Mapping[str, str], survey: Survey, profiles: Sequence[Profile]) -> None:
        self._environ, self._survey = environ, survey
        self.repository = repository.find(survey)
        self.folder = self.repository.common.path if self.repository else None
        self._settings = git_config.users_settings(environ, survey.home, self.folder)
        guarded = any(entry.resource == "@git" for profile in profiles for entry in profile.guards)
        # A sub-agent is bound by its parent's guards, and may have written the repository's config itself.
        guarded &= not survey.is_veiled
        self.paths = repository.sensitive_paths(self.repository, self._settings, survey) if guarded else None

    def files(self, forbids: Sequence[Forbid]) -> dict[str, str]:
        workspace, settings = self._survey.workspace, self._settings
        masked = [rule.resource for rule in forbids if rule.action == "read" and not rule.pattern]
        names = sorted({path[len(workspace) + 1 :] for path in masked if within(path, workspace)} - {""})
        config = git_config.carried(settings, system_files.GIT_IGNORE)
        ignored = git_config.ignored(settings, self._environ, self._survey.home, names)
        # A git built with another prefix needs the variable; one with a bare environment, the file.
        return {"/etc/gitconfig": config, system_files.GIT_CONFIG: config, system_files.GIT_IGNORE: ignored}


def describe_host(
    request: Request,
    survey: Survey,
    profiles: Sequence[Profile],
    env: dict[str, str],
    git: Git,
    sockets: Collection[str],
    ceiling: Sequence[Need],
    forbids: Sequence[Forbid],
) -> Host:
    """Also adds to `env` the variables that lead to what is made here."""
    granted = {need.resource for need in ceiling} - {rule.resource for rule in forbids}
    files = system_files.name_service(env["HOME"]) if resources.PRIVATE_ETC in granted else {}
    if resources.PRIVATE_GIT in granted:
        files |= git.files(forbids)
        env.setdefault("GIT_CONFIG_SYSTEM", system_files.GIT_CONFIG)
    inside = installation.inside_command(survey, env) if resources.PRIVATE_CAPWRAP in granted else None
    files |= {inside.program: inside.script} if inside else {}
    for path in files:
        if (found := survey.find(path)).mode and not found.links:
            survey.folders[path] = False
    agent = request.environ.get("SSH_AUTH_SOCK", "")
    if agent.startswith("/") and survey.find(agent).path in sockets:
        env.setdefault("SSH_AUTH_SOCK", survey.find(agent).path)
    if result := request.options.result:  # so that the agent cannot redirect where the supervisor writes
        survey.pinned.add(survey.hold(survey.find(survey.absolute(result) + "/..")))
    limits = zip(*(profile.limits for profile in profiles), strict=True)
    return Host(
        survey.workspace,
        survey.home,
        "",
        survey.folders,
        {path: target for path, target in survey.links.items() if path not in files},
        frozenset(survey.libraries),
        frozenset(survey.pinned),
        files,
        Limits(*(min(filter(None, values), default=None) for values in limits)),
        tuple(sorted(sockets)),
        inside,
    )
