"""Text that came from a user or an agent, made safe to show."""


def inert(text: str) -> str:
    """Escape whatever a terminal would act on, so that the text stays on one line and stays text."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def _escape(char: str) -> str:
    if "\udc80" <= char <= "\udcff":  # a byte of a file name that is not UTF-8
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char.encode("unicode_escape").decode()
