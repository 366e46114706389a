"""Splits text, also WikiExtractor's, into documents and sentences. This imports no framework."""

import html
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainshed.contract.errors import JobError

from ..shared.text import MAX_LINE_LENGTH, read_lines

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])")
_HEADING = re.compile(r"=.*=|#+ .*")
_ARTICLE_START = re.compile(r"<doc id=.*>")
_JSON_START = re.compile(r'((```|//).*\n)?\[?\s*\{\s*"[^"]*"\s*:')
"""Also in forms that are then refused, since they must not be trained on as prose."""
_ARTICLE_LENGTH = 16 * MAX_LINE_LENGTH
"""As JSON, an article is one line, with six characters for each that is not ASCII."""
_MOST_SENTENCES = 10_000
"""Bounds the memory for a file that has no blank lines."""


def read_documents(path: Path) -> Iterator[list[str]]:
    lines = filter(None, map(str.strip, read_lines(path, _ARTICLE_LENGTH)))
    head = "\n".join(itertools.islice(lines, 4))
    if _ARTICLE_START.fullmatch(head.partition("\n")[0]):
        articles = _tagged_articles(read_lines(path))
    elif _JSON_START.match(head):
        articles = _json_articles(path)
    else:
        return split_documents(read_lines(path))
    return split_documents(itertools.chain.from_iterable(map(_as_plain_text, articles)))


def _tagged_articles(lines: Iterable[str]) -> Iterator[list[str]]:
    article: list[str] = []
    for line in map(str.strip, lines):
        if line == "</doc>" or _ARTICLE_START.fullmatch(line):
            yield article
            article = []
        elif line:
            article.append(line)
    yield article


def _json_articles(path: Path) -> Iterator[list[str]]:
    for number, line in enumerate(read_lines(path, _ARTICLE_LENGTH), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            title = (record.get("title") or "").strip()
            lines = record["text"].split("\n")
        except (ValueError, KeyError, AttributeError):
            expected = 'a JSON object with a "text" on each line'
            raise JobError(f"{path}, line {number}: expected {expected}.") from None
        body = list(filter(None, map(str.strip, lines)))
        yield body if body[:1] == [title] else [title, *body]  # Older versions repeat the title.


def _as_plain_text(article: list[str]) -> list[str]:
    """A redirect has only its title."""
    return [*filter(None, map(html.unescape, article)), ""] if len(article) > 1 else []


def split_documents(lines: Iterable[str]) -> Iterator[list[str]]:
    """A blank line ends a document, unless only headings have come so far."""
    sentences: list[str] = []
    has_body = False
    for line in map(str.strip, lines):
        sentences += filter(None, _SENTENCE_END.split(line))
        has_body |= bool(line) and not _HEADING.fullmatch(line)
        if has_body and (not line or len(sentences) > _MOST_SENTENCES):
            yield sentences
            sentences, has_body = [], False
    if sentences:
        yield sentences
