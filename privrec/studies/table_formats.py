"""Lines of cells as Markdown, LaTeX and CSV. Whatever a cell holds, it stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from privrec.core.text import printable

Lines = Sequence[Sequence[str]]

#: An underscore within a word, and brackets that make no link, mean nothing and stay readable.
_MARKDOWN = re.compile(r"[\\`*<>&|~$]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])|^#|^[-+](?= |-)")
_LATEX = str.maketrans(
    {
        **{char: f"\\{char}" for char in "&%$#_{}"},
        # After the end of a row, these two would be read as its arguments.
        **{char: f"{{{char}}}" for char in "[*"},
        **{char: f"${char}$" for char in "<>|"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "ε": r"$\varepsilon$",
        "δ": r"$\delta$",
        "σ": r"$\sigma$",
        "α": r"$\alpha$",
        "±": r"$\pm$",
        "×": r"$\times$",
        "−": "$-$",
        "≤": r"$\le$",
        "≥": r"$\ge$",
        "∞": r"$\infty$",
    }
)
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?")


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(text).strip())


def as_markdown(lines: Lines) -> str:
    escaped = [[markdown_text(text) for text in line] for line in lines]
    widths = [max(3, *map(len, column)) for column in zip(*escaped, strict=True)]
    escaped.insert(1, ["-" * width for width in widths])
    padded = (" | ".join(map(str.ljust, line, widths)) for line in escaped)
    return "".join(f"| {line} |\n" for line in padded)


def as_latex(lines: Lines, label_columns: int) -> str:
    """A `tabular` that needs no package."""
    header, *rows = (
        " & ".join(printable(text).translate(_LATEX) for text in line) + r" \\" for line in lines
    )
    layout = ("l" * label_columns).ljust(len(lines[0]), "r")
    body = [r"\hline", header, r"\hline", *rows, r"\hline"]
    return "\n".join([rf"\begin{{tabular}}{{{layout}}}", *body, r"\end{tabular}", ""])


def as_csv(lines: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_no_formula, line) for line in lines)
    return text.getvalue()


def _no_formula(value: object) -> object:
    """A spreadsheet shows what follows an apostrophe, and does not compute it."""
    if not isinstance(value, str) or _NUMBER.fullmatch(value):
        return value
    # Where the decimal mark is a comma, a semicolon starts a new cell.
    return re.sub(r"""(^|;)(?=[\s"]*[-=+@])""", r"\1'", printable(value))
