"""The link's parser takes exactly the messages of the protocol."""

import contextlib
import json
from typing import get_origin

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainshed.supervise.link import messages

BY_TYPE = {
    str: st.text(max_size=20),
    int: st.integers(0, 65535),
    bool: st.booleans(),
    float: st.floats(0, 1),
    list: st.lists(st.integers(0, 99), min_size=1, max_size=3),
    dict: st.dictionaries(
        st.text(max_size=9), st.lists(st.integers(0, 99), min_size=1), max_size=3
    ),
}
PLACES = st.lists(st.just(["data", "decode", "data.py", 41, 7, 0.5]), max_size=2)
BY_NAME = {
    "exit_code": st.integers(1, 255),
    "key": st.sampled_from(["", "ssh-ed25519 AAAA+/="]),
    "places": PLACES,
    "loader_places": PLACES,
    "calls": st.lists(st.just([0, "gloo:0", [0, 1], 9, "barrier", "", 1800, True]), max_size=2),
}
MESSAGES = st.sampled_from(messages.Notice) | st.one_of(
    st.builds(
        kind,
        **{
            name: BY_NAME.get(name, BY_TYPE[get_origin(hint) or hint])
            for name, hint in kind.__annotations__.items()
        },
    )
    for kind in messages.KINDS.values()
)
ANYTHING = st.one_of(st.none(), st.floats(), st.lists(st.none()), *BY_TYPE.values())


def as_line(fields):
    return json.dumps(fields).encode() + b"\n"


def assert_refused(line):
    with pytest.raises(ValueError, match="message"):
        messages.decode(line)


@given(MESSAGES)
def test_every_message_arrives_as_it_was_sent(message):
    arrived = messages.decode(messages.encode(message))
    assert (type(arrived), arrived) == (type(message), message)


@given(MESSAGES, st.data())
def test_a_missing_an_extra_or_a_mistyped_field_is_refused(message, data):
    message = json.loads(messages.encode(message))
    name = data.draw(st.sampled_from(sorted(message)))
    other = data.draw(ANYTHING.filter(lambda value: type(value) is not type(message[name])))
    assert_refused(as_line(message | {name: other}))
    assert_refused(as_line(message | {"command": "ls"}))
    assert_refused(as_line({key: message[key] for key in message.keys() - {name}}))


@given(MESSAGES, st.data())
def test_damage_gives_a_message_or_a_refusal_and_nothing_else(message, data):
    line = messages.encode(message)
    cut = data.draw(st.integers(0, len(line) - 1))
    assert_refused(line[:cut])
    with contextlib.suppress(ValueError):
        damaged = messages.decode(line[:cut] + data.draw(st.binary(max_size=3)) + line[cut + 1 :])
        assert messages.decode(messages.encode(damaged)) == damaged


@given(st.binary())
def test_noise_is_never_a_message(noise):
    assert_refused(noise + b"\n")


@pytest.mark.parametrize(
    "message",
    [
        {"kind": "verdict", "exit_code": 256, "reason": ""},
        {"kind": "verdict", "exit_code": 0, "reason": "x" * messages.MAX_MESSAGE_BYTES},
        {"kind": "left", "ranks": []},
        {"kind": "start", "port": 1, "key": 'command="ls" ssh-ed25519 AAAA'},
        {"kind": "sampled", "has_moved": False, "stacks": {"main": ["0"]}},
    ],
)
def test_impossible_values_are_refused(message):
    assert_refused(as_line(message))
