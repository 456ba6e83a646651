"""Showing text and numbers safely."""

from decimal import ROUND_CEILING, Context, Decimal


def printable(text: str) -> str:
    """The text with nothing left in it that a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def round_up(value: float) -> str:
    """Four digits, never below the real value: an ε or a noise level must not be understated."""
    return f"{float(Context(4, ROUND_CEILING).plus(Decimal(repr(float(value))))):g}"
