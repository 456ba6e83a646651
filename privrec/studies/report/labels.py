"""Text and ticks that fit their place in a figure."""

import math
import textwrap
import unicodedata
from collections.abc import Collection

from privrec.core.text import printable

#: The usual width of a character, and the height of a line, in inches.
CHARACTER, LINE = 0.064, 0.145
#: The room that a tick's label needs, in inches.
_TICK = 0.3


def fitted(text: str, characters: int, lines: int) -> str:
    """Wrapped, and cut in the middle if it is too long, as names often differ at their ends."""
    text = printable(text)
    parts: list[str] = []
    for part in text.split(" · "):  # a line breaks between parts where it can
        if parts and len(f"{parts[-1]} · {part}") <= characters:
            part = f"{parts.pop()} · {part}"
        parts.append(part)
    wrapped = [row for part in parts for row in textwrap.wrap(part, characters)]
    if len(wrapped) > lines:
        wrapped = textwrap.wrap(text, characters)
    if len(wrapped) > lines:
        half = (characters * lines - 1) // 2
        text = f"{text[:half]}…{text[-half:]}" if len(text) > characters * lines else text
        wrapped = [text[start : start + characters] for start in range(0, len(text), characters)]
    return "\n".join(wrapped)


def width_of(text: str) -> float:
    def width(char: str) -> float:
        return 1.8 if unicodedata.east_asian_width(char) == "W" else 1 + 0.25 * char.isupper()

    return CHARACTER * max((sum(map(width, line)) for line in text.splitlines()), default=0)


def tick_label(value: float) -> str:
    return f"{value:g}" if value < 1e4 else f"{value:.2g}".replace("e+0", "e").replace("e+", "e")


def log_ticks(values: Collection[float], inches: float) -> list[float]:
    """The values themselves if they are round, or else round numbers; as many as have room."""
    low, high = min(values), max(values)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    round_ones = [float(f"{digit}e{power}") for digit in (1, 5, 2) for power in powers]
    candidates = [value for value in round_ones if low / 1.1 <= value <= high * 1.1]
    if len(candidates) < 2 or all(value == float(f"{value:.2g}") for value in values):
        candidates = [low, high, *sorted(values, key=lambda x: (x not in round_ones, x))]
    per_inch, ticks = math.log(high / low) / inches, list[float]()
    for value in candidates:
        room = per_inch * max(_TICK, width_of(tick_label(value)) + 0.08)
        if all(abs(math.log(value / tick)) > room for tick in ticks):
            ticks.append(value)
    return sorted(ticks)
