"""How a session ended, and the `--result` file that tells a dispatcher."""

from capwrap.authority import quick_json
from capwrap.authority.hints import Any, NamedTuple, Sequence

VERSION = 1


class Outcome(NamedTuple):
    exit_code: int
    session: str | None = None
    tier: str | None = None
    denials: Sequence[dict[str, Any]] = ()
    ledger: str | None = None
    ledger_head: str | None = None
    error: str | None = None  # why capwrap refused or failed


class ResultFile:
    def __init__(self, given: str, workspace: str) -> None:
        from capwrap.supervisor.output import OutputFile

        self._file = OutputFile("--result", given, workspace)

    def write(self, outcome: Outcome) -> None:
        self._file.write(quick_json.dumps({"v": VERSION, **outcome._asdict()}).encode() + b"\n")
