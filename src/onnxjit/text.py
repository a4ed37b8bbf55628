"""Text that comes from a model, made safe to show."""

import re

# Exporters often number their values; quotes keep those apart from numbers.
_PLAIN_NAME = re.compile(r"(?![\d._]+$)[\w./:]+", re.ASCII)


def quote(name: str) -> str:
    """The name itself if it is one plain word, else a quoted and escaped literal."""
    return name if _PLAIN_NAME.fullmatch(name) else repr(name)


def printable(text: str) -> str:
    """The text on one line, with control characters escaped."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
