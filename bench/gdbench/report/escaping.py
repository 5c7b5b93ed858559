"""Escape user-supplied text for terminals, figures, spreadsheets and LaTeX. Jinja escapes the HTML."""

import re
import unicodedata

from rich.text import Text

# Control characters, bidirectional overrides, and the code points that XML or UTF-8 forbids.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_LATEX_SYMBOLS = {
    # The default font has other glyphs at these code points.
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    # At the start of a row these would be read as options of the line break before it.
    "[": "{[}",
    "*": "{*}",
    "(": "{(}",
    "-": "-{}",  # prevents the ligature of two hyphens
    "–": "--",
    "—": "---",
    "−": "$-$",
    "×": r"$\times$",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "±": r"$\pm$",
    "µ": r"$\mu$",
    "λ": r"$\lambda$",
    "…": r"\dots{}",
}
_GREEK_LETTERS = "αβγδεζηθικμνξπρστυφχψω"
_LATEX_NATIVE_LETTERS = "ßæÆœŒøØłŁ"
_ACCENTS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_ACCENT_COMMANDS = dict(zip(_ACCENTS, "`'^~=u.\"rHvc", strict=True))


def escape_control_characters(text: str) -> str:
    """Return `text` with backslash escapes, so that a terminal displays an escape sequence literally."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def create_terminal_text(text: str, style: str = "") -> Text:
    """Return literal text for Rich, which would interpret markup and emoji codes in a plain string."""
    return Text(escape_control_characters(text), style=style)


def truncate_label(text: str, width: int = 44) -> str:
    """Return a figure label, elided in the middle to `width` characters. `use_theme()` disables mathtext."""
    text = escape_control_characters(text)
    return text if len(text) <= width else f"{text[: width // 2 - 1]}…{text[-(width // 2) :]}"


def escape_csv_cell(text: str) -> str:
    """Return `text`, prefixed with an apostrophe if a spreadsheet would evaluate it as a formula."""
    text = escape_control_characters(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def escape_latex_symbols(text: object) -> str:
    """Return `text` for pdflatex's default fonts. LaTeX's special characters must already be escaped."""
    pattern = r"[^ -~]|[<>|\"`'[*]|^\(|-(?=-)"
    return re.sub(pattern, lambda match: _encode_latex(match[0]), unicodedata.normalize("NFC", str(text)))


def _encode_latex(character: str) -> str:
    if character in _LATEX_SYMBOLS:
        return _LATEX_SYMBOLS[character]
    if character in _GREEK_LETTERS:
        return f"$\\{unicodedata.name(character).split()[-1].lower()}$"
    if character in _LATEX_NATIVE_LETTERS:
        return character
    decomposed = unicodedata.normalize("NFD", character)
    letter, accent = decomposed[0], decomposed[1:]
    if letter.isascii() and letter.isalpha() and accent in _ACCENT_COMMANDS:
        return f"\\{_ACCENT_COMMANDS[accent]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}]"
