"""Reads a body as records, and writes answers: JSON, JSON Lines, CSV and lines of text."""

import csv
import io
import json
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from .messages import JSON, Refusal, Request
from .settings import Settings

LINES, CSV, TSV, PLAIN = (
    "application/jsonlines",
    "text/csv",
    "text/tab-separated-values",
    "text/plain",
)
EVENTS = "text/event-stream"

_OTHER_NAMES = {
    "": JSON,
    "application/x-www-form-urlencoded": JSON,  # What curl says when it is told nothing.
    "application/jsonl": LINES,
    "application/json-lines": LINES,
    "application/x-jsonlines": LINES,
    "application/x-ndjson": LINES,
    "application/x-text": PLAIN,
}
_SPACE = re.compile(r"\s*")
_LINE_END = re.compile(r"\r?\n")


class Document(NamedTuple):
    place: str
    """Its line, for messages, if the body has several."""
    content: Any


class Table(NamedTuple):
    rows: list[Document]
    has_header: bool


def media_type(header: str) -> str:
    name = header.partition(";")[0].strip().lower()
    return _OTHER_NAMES.get(name, name)


def accepted(request: Request, settings: Settings) -> str:
    """The header's own words, or nothing if any type will do."""
    header = request.header("X-Amzn-SageMaker-Accept") or request.header("Accept")
    return settings.default_accept if header.strip() in ("", "*/*") else header


def choose_type(accept: str, offered: Sequence[str]) -> str:
    """The first that is offered, of those accepted. `offered` begins with the default."""
    for name in map(media_type, accept.split(",")) if accept else ["*/*"]:
        if name in offered:
            return name
        if name in ("*/*", "application/*"):
            return offered[0]
    raise Refusal(f"Accept is {accept!r}, but the answer can be {', '.join(offered)}.", 406)


def read_text(body: bytes, content_type: str) -> str:
    stated = re.search(r"""charset=["']?([\w-]+)""", content_type, re.IGNORECASE)
    charset = stated[1] if stated else "UTF-8"
    try:
        text = body.decode(charset).removeprefix("\ufeff")
    except (ValueError, LookupError):
        raise Refusal(f"The body is not {charset} text. Send UTF-8, or name its charset.") from None
    if "\0" in text:
        raise Refusal(f"The body is not {charset} text: it has a NUL.")
    return text


def read_json(text: str) -> list[Document]:
    """One value or several, since a transform job joins lines whatever their type is called."""
    decoder, documents = json.JSONDecoder(), []
    line, counted, position = 1, 0, 0
    while (position := _after_space(text, position)) < len(text):
        line += text.count("\n", counted, position)
        counted = position
        try:
            content, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise Refusal(f"The body is not valid JSON: {error}.") from None
        documents.append(Document(f"Line {line}", content))
    return [Document("", documents[0].content)] if len(documents) == 1 else documents


def read_lines(text: str) -> list[Document]:
    """A blank line is a record too, so that the answers stay beside their lines."""
    lines = _LINE_END.split(text) if "\n" in text else text.split("\r")
    lines = lines[:-1] if lines[-1] == "" else lines
    return [Document(f"Line {number}", line) for number, line in enumerate(lines, 1)]


def read_table(text: str, kind: str, columns: Collection[str]) -> Table:
    """Under a header, a row is an object. Otherwise it is its only cell, or a list of its cells."""
    first_line = re.split("[\r\n]", text.lstrip(), maxsplit=1)[0]
    separators = "\t" if kind == TSV else ",;\t"
    named_by = [each for each in separators if set(_names(first_line.split(each))) & set(columns)]
    rows = _rows(text, (named_by or separators)[0], is_quoted=kind == CSV)
    filled = [row for row in rows if any(row.content)]
    width = len(filled[0].content) if filled else 1
    for place, cells in filled:
        if len(cells) != width:
            raise Refusal(
                f"{place} has {len(cells)} columns, but the first has {width}. "
                "Put text that has a comma in double quotes."
            )
    if named_by:
        names = _names(filled[0].content)
        records = [
            Document(row.place, dict(zip(names, row.content, strict=True))) for row in filled
        ]
        return Table(records[1:], True)
    if width > 1:
        return Table(filled, False)
    return Table([Document(place, "".join(cells)) for place, cells in rows], False)


def write_json(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_plain)
    # str.splitlines would end a record at these, and half a surrogate pair has no UTF-8.
    text = re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)
    return text.encode(errors="backslashreplace")


def write_table(answers: Sequence[Any], has_header: bool) -> bytes:
    """One line for each answer. What has no place in a cell goes there as JSON."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    are_objects = all(isinstance(answer, dict) for answer in answers)
    names = list(dict.fromkeys(name for each in answers for name in each)) if are_objects else []
    if has_header:
        writer.writerow(names or ["prediction"])
    for answer in answers:
        if are_objects:
            cells = [answer.get(name, "") for name in names]
        elif isinstance(answer, list) and answer and isinstance(answer[0], int | float):
            cells = answer
        else:
            cells = [answer]
        writer.writerow(map(_cell, cells))
    return output.getvalue().encode(errors="replace")


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip(' "').lower() for cell in cells]


def _rows(text: str, separator: str, is_quoted: bool) -> list[Document]:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=is_quoted,
        strict=True,
    )
    try:
        return [Document(f"Line {reader.line_num}", cells) for cells in reader]
    except csv.Error as error:
        raise Refusal(f"Line {reader.line_num}: its quotes do not match: {error}.") from None


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\r", "\\r").replace("\n", "\\n")
    return write_json(value).decode()


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # An array, a tensor or one of their numbers.
        return value.tolist()
    if hasattr(value, "isoformat"):
        return str(value)
    if hasattr(value, "getbands"):  # An image, such as a segmentation's mask.
        import base64

        return base64.b64encode(write_image(value, "PNG")).decode()
    raise TypeError(f"A {type(value).__name__} cannot be written as JSON. Add an output_fn.")


def write_image(image: Any, name: str) -> bytes:
    output = io.BytesIO()
    image.save(output, name)
    return output.getvalue()
