"""How a user points each CLI at an API with a key, and starts it with no questions asked.

Nothing here switches side traffic off or answers a first run's questions: that is the profiles' job.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

PROMPT = "Follow the script."


@dataclass(frozen=True)
class Setup:
    env: dict[str, str]
    files: dict[str, str]  # by path in the home
    headless: list[str]  # arguments; more options can go before them
    interactive: list[str]


def claude(url: str, key: str) -> Setup:
    return Setup(
        env={"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": key},
        files={},
        headless=["--dangerously-skip-permissions", "-p", PROMPT],
        interactive=[],
    )


def codex(url: str, key: str) -> Setup:
    """Codex has no base-URL variable, and only `exec` reads its key from one."""
    return Setup(
        env={"CODEX_API_KEY": key},
        files={".codex/config.toml": f'openai_base_url = "{url}/v1"\n'},
        headless=["exec", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox", PROMPT],
        interactive=[],
    )


def gemini(url: str, key: str) -> Setup:
    """Naming a model spares the request that would choose one."""
    settings = {"security": {"auth": {"selectedType": "gemini-api-key"}}}
    return Setup(
        env={"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": key, "GEMINI_CLI_TRUST_WORKSPACE": "true"},
        files={".gemini/settings.json": json.dumps(settings)},
        headless=["--model=gemini-2.5-flash", "--yolo", "-p", PROMPT],
        interactive=["--model=gemini-2.5-flash"],
    )


DRIVERS: dict[str, Callable[[str, str], Setup]] = {"claude": claude, "codex": codex, "gemini": gemini}
