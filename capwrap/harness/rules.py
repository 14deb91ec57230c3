"""Claude Code's permission rules, `Tool` and `Tool(specifier)`, as people write them."""

import re


def split(text: str) -> list[str]:
    """The rules in a list that commas or spaces separate. Neither counts within brackets."""
    rules, depth = [""], 0
    for char in text:
        depth += (char == "(") - (char == ")")
        if depth <= 0 and (char == "," or char.isspace()):
            rules.append("")
        else:
            rules[-1] += char
    return [rule for rule in rules if rule]


def parts(rule: str) -> tuple[str, str | None]:
    """The tool and its specifier. `Tool(*)` is the bare tool."""
    if found := re.fullmatch(r"([^()\s]+)\((.*)\)", rule, re.DOTALL):
        return found[1], None if found[2].strip() == "*" else found[2].strip()
    return rule, None
