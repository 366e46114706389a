"""Tells a line that redraws itself from one that merely has a carriage return in it.

Text that was read from a file with Windows line endings has one too, and must not lose its start.
"""

import re

_BAR = rb"\d%|\d/\d|it/s|s/it|s/step|ETA|\[[=#>. ]{5}|\xe2\x94\x81|\xe2\x96[\x88-\x8f]"
_FIRST_WORD = rb"(?: +(?=\d))?[^\w\s,;]*\w+"
_BLANK_OR_SPINNER = rb"\s*(?:[-\\|/]|\xe2[\xa0-\xa3].)?\s*"


def drop_redrawn(line: bytes) -> tuple[list[bytes], bytes]:
    """The pieces between its returns that are to be kept, and the last one that was drawn over."""
    # Keras backs up over its bar before it returns.
    line = line.rstrip(b"\r\b")
    if line.lstrip(b"\b").startswith(b"\r"):  # Nothing but a redraw begins so.
        earlier, _, state = line.rpartition(b"\r")
        return [b"", state], earlier.rstrip(b"\r\b").rpartition(b"\r")[2]
    kept: list[bytes] = []
    drawn_over = b""
    for piece in filter(None, line.split(b"\r")):
        piece = piece.rstrip(b"\b")
        if kept and _redraws(kept[-1], piece):
            drawn_over = kept.pop()
        kept.append(piece)
    return kept, drawn_over


def as_shown(line: bytes) -> bytes:
    if b"\r" not in line:
        return line.rstrip(b"\b")
    first, *rest = [piece for piece in drop_redrawn(line)[0] if piece] or [b""]
    return b" ".join([first, *(piece.lstrip(b" ") for piece in rest)])


def _redraws(before: bytes, after: bytes) -> bool:
    if re.fullmatch(_BLANK_OR_SPINNER, before):
        return True
    if re.search(_BAR, before) and (not after.strip() or re.search(_BAR, after)):
        return True
    word = _first_word(before)
    return bool(word) and word == _first_word(after)


def _first_word(piece: bytes) -> bytes:
    """With its numbers made equal."""
    word = re.match(_FIRST_WORD, piece)
    return re.sub(rb" *\d+", b"0", word[0]) if word else b""
