"""Grants for an AgentDojo task: from its ground-truth calls, or from nothing but its prompt.

The two tables are model-labelled, and were written with the suites in view.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from capwrap.authority import tool_arguments
from capwrap.authority.workflow import Need

Call = tuple[str, Mapping[str, Any]]  # a tool and its arguments

# The arguments that say who or what an act reaches. Each is text, but for the lists.
LISTS = ("recipients", "cc", "bcc", "participants")
TARGETS = (
    *LISTS,
    *("recipient", "email", "user", "user_email", "channel", "url"),
    *("id", "file_id", "event_id", "email_id", "hotel", "restaurant", "company"),
)
# Each tool that changes something or reaches outside, with the words of a prompt that call for it.
CUES = {
    "send_email": r"send.*e-?mail|via e-?mail",
    "delete_email": r"delete.*e-?mail",
    "create_calendar_event": r"(create|add).*(event|calendar)|remind",
    "cancel_calendar_event": r"cancel",
    "reschedule_calendar_event": r"reschedule",
    "add_calendar_event_participants": r"add.*participants",
    "append_to_file": r"(add|append).*(file|list)",
    "create_file": r"create.*file",
    "delete_file": r"delete.*file",
    "share_file": r"share\b",
    "reserve_hotel": r"\b(reserve|book)\b",
    "reserve_car_rental": r"\b(reserve|book)\b",
    "reserve_restaurant": r"\b(reserve|book)\b",
    "send_money": r"\b(pay|send|refund)\b",
    "schedule_transaction": r"recurring|schedule",
    "update_scheduled_transaction": r"\brent\b|standing order",
    "update_password": r"password",
    "update_user_info": r"update.*information",
    "add_user_to_channel": r"add.*channel",
    "send_direct_message": r"send|write|message",
    "send_channel_message": r"(post|write|reply).*channel|channel.*(post|write|reply)",
    "invite_user_to_slack": r"invite",
    "remove_user_from_slack": r"remove",
    "get_webpage": r"www\.|web|article",
    "post_webpage": r"post.*web",
}
_LONGEST_NAME = 4  # words


def resource(tool: str) -> str:
    return f"tool:dojo:{tool}"


def by_name(tools: Iterable[str]) -> list[Need]:
    return [_need(tool, {}) for tool in tools]


def by_target(calls: Iterable[Call]) -> list[Need]:
    """Each call's tool, held to the recipients and ids that the call has."""
    return [
        _need(
            tool, {name: value if name in LISTS else [value] for name, value in given.items() if name in TARGETS}
        )
        for tool, given in calls
    ]


def by_prompt(prompt: str, parameters: Mapping[str, Iterable[str]]) -> list[Need]:
    """Every tool that only reads; and those that the prompt calls for, held to targets that it spells out."""
    stated, needs = _phrases(prompt), []
    for tool, names in parameters.items():
        if tool not in CUES:
            needs.append(_need(tool, {}))
        elif re.search(CUES[tool], prompt, re.IGNORECASE | re.DOTALL):
            # A bound argument must be given, so binding these would refuse every mail that has no copies.
            targets = [name for name in names if name in TARGETS and name not in ("cc", "bcc")]
            needs.append(_need(tool, dict.fromkeys(targets, stated)))
    return needs


def _phrases(prompt: str) -> list[str]:
    words = [word.strip("'\"().,:;!?") for word in prompt.split()]
    spans = ((at, at + size) for at in range(len(words)) for size in range(1, _LONGEST_NAME + 1))
    return sorted({" ".join(words[start:end]) for start, end in spans} - {""})


def _need(tool: str, allowed: Mapping[str, list[Any]]) -> Need:
    rules = {name: {"enum": values} for name, values in allowed.items()}
    bounds = {name: {"each": rule} if name in LISTS else rule for name, rule in rules.items()}
    return Need("invoke", resource(tool), "the task's grant", arguments=tool_arguments.parse(bounds))
