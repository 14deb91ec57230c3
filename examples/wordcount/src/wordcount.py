"""Count the words of a text."""

import re
from collections import Counter


def count(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", text.casefold()))
