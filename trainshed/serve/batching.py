"""Answers several requests at once with a Predictor. A bad request spoils no other."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from . import formats
from .formats import CSV, EVENTS, LINES, PLAIN, TSV, Document
from .messages import JSON, Refusal, Request, Response
from .predictor import Parameters, Predictor, Query, Setup

_BINARY = ("image/", "audio/", "application/x-image", "application/octet-stream")
_PADDING_ON_CPU, _PADDING_ON_GPU = 48, 2048
"""Tokens of padding that cost about as much as one more pass through the model."""


@dataclass(eq=False)
class Item:
    """One input of a request."""

    order: "Order"
    place: str
    prepared: Any
    parameters: Parameters
    answer: Any = None


class Order:
    """A request, read and checked."""

    def __init__(self, predictor: Predictor, setup: Setup, request: Request, place: int) -> None:
        self.place = place
        self._predictor = predictor
        self._has_header = False
        kind = formats.media_type(request.header("Content-Type"))
        documents = self._read(request, kind)
        self._is_one = kind != LINES and len(documents) == 1 and not documents[0].place
        self._queries = [self._prepare(document) for document in documents]
        self.items = [item for _, items in self._queries for item in items]
        self.unanswered = len(self.items)
        self.has_failed = False
        self.is_streamed = any(query.is_streamed for query, _ in self._queries)
        self._is_transform = setup.settings.is_transform
        if self.is_streamed and len(self.items) != 1:
            raise Refusal(f"A stream answers one input, but this request has {len(self.items)}.")
        if not self.is_streamed:
            offered = (JSON, LINES, CSV) if self._is_one else (LINES, JSON, CSV)
            self._type = formats.choose_type(formats.accepted(request, setup.settings), offered)

    def response(self) -> Response:
        if self._type == CSV:
            body = formats.write_table([item.answer for item in self.items], self._has_header)
            return Response(body, {"Content-Type": CSV})
        answers = [[item.answer for item in items] for _, items in self._queries]
        queries = [query for query, _ in self._queries]
        if self._is_one or self._type == LINES or self._is_transform:
            # A line gets the same answer wherever a transform job happens to cut the file.
            values = list(map(self._predictor.shape, queries, answers))
        else:
            pairs = zip(queries, answers, strict=True)
            values = [[each if query.is_list else each[0] for query, each in pairs]]
        body = b"".join(formats.write_json(value) + b"\n" for value in values)
        return Response(body, {"Content-Type": self._type})

    def _read(self, request: Request, kind: str) -> list[Document]:
        if not request.body:
            raise Refusal("The request has no body.")
        if kind.startswith(_BINARY):
            return [Document("", request.body)]
        if kind not in (JSON, LINES, CSV, TSV, PLAIN):
            taken = ", ".join((JSON, LINES, CSV, PLAIN))
            raise Refusal(f"The Content-Type is {kind!r}. Send {taken} or an image.", 415)
        text = formats.read_text(request.body, request.header("Content-Type"))
        if kind == PLAIN:
            return formats.read_lines(text)
        if kind in (JSON, LINES):
            return formats.read_json(text)
        rows, self._has_header = formats.read_table(text, kind, self._predictor.columns)
        return [_as_one_input(row) for row in rows]

    def _prepare(self, document: Document) -> tuple[Query, list[Item]]:
        content, items = document.content, []
        with _blaming(document.place):
            query = content if isinstance(content, Query) else self._predictor.query(content)
        for number, record in enumerate(query.records, 1):
            place = document.place or (f"Input {number}" if query.is_list else "")
            with _blaming(place):
                prepared = self._predictor.prepare(record, query.parameters)
            items.append(Item(self, place, prepared, query.parameters))
        return query, items


def answer_together(
    predictor: Predictor, setup: Setup, requests: Sequence[Request]
) -> Iterator[tuple[int, Response | Exception]]:
    orders = []
    for place, request in enumerate(requests):
        try:
            order = Order(predictor, setup, request, place)
        except Exception as error:
            yield place, error
            continue
        if order.items:
            orders.append(order)
        else:
            yield place, order.response()
    items = [item for order in orders if not order.is_streamed for item in order.items]
    padding = _PADDING_ON_CPU if setup.gpu is None else _PADDING_ON_GPU
    for batch in _batches(predictor, items, padding):
        yield from _predict(predictor, batch)
    for order in orders:
        if order.is_streamed:
            yield order.place, Response(_events(predictor, *order.items), {"Content-Type": EVENTS})


def _batches(predictor: Predictor, items: list[Item], most_padding: int) -> Iterator[list[Item]]:
    """Of inputs with equal parameters and similar lengths."""
    groups = defaultdict(list)
    for item in items:
        groups[json.dumps(item.parameters, sort_keys=True)].append(item)
    for group in groups.values():
        batch: list[Item] = []
        tokens, most = 0, predictor.batch_size if predictor.can_batch(group[0].parameters) else 1
        for item in sorted(group, key=lambda item: predictor.length(item.prepared)):
            length = predictor.length(item.prepared)
            if len(batch) == most or length * len(batch) - tokens > most_padding:
                yield batch
                batch, tokens = [], 0
            batch.append(item)
            tokens += length
        yield batch


def _predict(predictor: Predictor, batch: list[Item]) -> Iterator[tuple[int, Response | Exception]]:
    """Gives the outcomes of the requests that this batch completes."""
    batch = [item for item in batch if not item.order.has_failed]
    if not batch:
        return
    first, failure = batch[0], None
    try:
        with _blaming(first.place):
            answers = predictor.predict([item.prepared for item in batch], first.parameters)
        answered = list(zip(batch, answers, strict=True))
    except Exception as error:
        # Out here, the error of a batch no longer holds its tensors while its inputs run again.
        failure, answered = error if len(batch) == 1 else None, []
    if failure:
        first.order.has_failed = True
        yield first.order.place, failure
    elif not answered:  # Which input is at fault shows when each runs alone.
        for item in batch:
            yield from _predict(predictor, [item])
    for item, answer in answered:
        item.answer = answer
        item.order.unanswered -= 1
        if not item.order.unanswered:
            yield item.order.place, _outcome(item.order)


def _outcome(order: Order) -> Response | Exception:
    try:
        return order.response()
    except Exception as error:
        return error


def _events(predictor: Predictor, item: Item) -> Generator[bytes, None, None]:
    for event in predictor.stream(item.prepared, item.parameters):
        data = event.encode() if isinstance(event, str) else formats.write_json(event)
        yield b"data: " + data + b"\n\n"


def _as_one_input(row: Document) -> Document:
    """In JSON a list is several inputs, but a row's cells are one."""
    return Document(row.place, Query([row.content], {}))


@contextlib.contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        if not place:
            raise
        raise Refusal(f"{place}: {refusal}", refusal.status) from refusal.__cause__
