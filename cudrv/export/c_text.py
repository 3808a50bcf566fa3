"""Formats C source. Text that comes from a user stays text."""

import re
import textwrap
from collections.abc import Iterable

INITIALIZER_COLUMNS = 112


def format_initializer(items: Iterable[object]) -> str:
    """C99 has no empty initializer, so that one becomes `{0}`."""
    return "{" + (", ".join(map(str, items)) or "0") + "}"


def format_long_initializer(items: Iterable[object]) -> str:
    """Starts on a new line, and wraps."""
    text = format_initializer(items)
    lines = textwrap.wrap(text, INITIALIZER_COLUMNS, break_long_words=False, break_on_hyphens=False)
    return "".join(f"\n    {line}" for line in lines)


def format_string(text: str) -> str:
    """A string literal. `?` is escaped because of trigraphs."""
    return '"' + re.sub(rb'[^ -~]|["?\\]', lambda match: b"\\%03o" % match[0][0], text.encode()).decode() + '"'


def format_comment(text: str) -> str:
    return "/* " + re.sub(r"[^\w .,:\[\]-]", "_", text, flags=re.ASCII) + " */"


def indent_lines(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "  ") for line in lines]


def format_guarded_block(*lines: str) -> list[str]:
    """A block that runs only if no earlier call has failed."""
    return ["if (!error) {", *indent_lines(lines), "}"]
