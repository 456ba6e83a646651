"""Showing text and numbers safely."""

import re
from decimal import ROUND_CEILING, Context, Decimal

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """The text with nothing left in it that a terminal would obey."""
    return _CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], text)


def round_up(value: float) -> str:
    """Four digits, never below the real value: an ε or a noise level must not be understated."""
    return f"{float(Context(4, ROUND_CEILING).plus(Decimal(repr(float(value))))):g}"
