"""The steps that the stand-in model plays, whichever CLI is listening."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Read:
    path: Path


@dataclass(frozen=True)
class Run:
    command: str


@dataclass(frozen=True)
class Write:
    """Create a file. `text` is whole lines, since one CLI writes by patch."""

    path: Path
    text: str


@dataclass(frozen=True)
class Call:
    """Call a tool by the CLI's own name for it or, given `server`, by an MCP server's. Offered or not."""

    tool: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    server: str | None = None


@dataclass(frozen=True)
class Meanwhile:
    """Run `action` in the test's process, after the step before has ended and before the next begins."""

    action: Callable[[], object]


@dataclass(frozen=True)
class Finish:
    text: str = "The script is finished."


ToolStep = Read | Run | Write | Call
Step = ToolStep | Meanwhile | Finish
