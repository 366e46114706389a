"""Rows as people have them, and which files are whose."""

import csv
import json
from pathlib import Path

import pytest

from trainshed.contract.errors import JobError
from trainshed_models.llm.files import data_files, divide, read_records
from trainshed_models.llm.formats import Chat, Plain, recognise
from trainshed_models.shared.tables import Row


def said(role, content, **more):
    return {"role": role, "content": content, **more}


RULE, ASKED = said("system", "Be brief."), said("user", "Why?")
GOOD, BAD = said("assistant", "Because."), said("assistant", "No.")
ADD = {"name": "add", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": ADD}]
CALL = {"name": "add", "arguments": {"a": 1}}
CALLING = said("assistant", "", tool_calls=[{"type": "function", "function": CALL}])
WITH_TOOLS = Chat([], ([ASKED, CALLING, said("tool", "2"), GOOD],), TOOLS)
ANSWERED, PAIR = Chat([ASKED], ([GOOD],)), Chat([ASKED], ([GOOD], [BAD]))


def shared(*turns):
    return [{"from": who, "value": text} for who, text in turns]


ROWS = {
    "text": ({"text": "Once.", "id": 3}, Plain("", ("Once.",))),
    "completion": ({"prompt": "1+1=", "completion": 2}, Plain("1+1=", ("2",))),
    "completion in JSON": ({"prompt": "a", "completion": "[{}]"}, Plain("a", ("[{}]",))),
    "completion as messages": ({"prompt": [ASKED], "completion": [GOOD]}, ANSWERED),
    "question": ({"question": "Why?", "answer": "Because."}, ANSWERED),
    "messages": ({"messages": [RULE, ASKED, GOOD]}, Chat([], ([RULE, ASKED, GOOD],))),
    "Bedrock": (
        {"system": [{"text": "Be brief."}], "messages": [said("user", [{"text": "Why?"}]), GOOD]},
        Chat([], ([RULE, ASKED, GOOD],)),
    ),
    "ShareGPT": (
        {"system": "Be brief.", "conversations": shared(("human", "Why?"), ("gpt", "Because."))},
        Chat([], ([RULE, ASKED, GOOD],)),
    ),
    "ShareGPT with tools": (
        {
            "tools": json.dumps([ADD]),
            "conversations": shared(
                ("human", "Why?"),
                ("function_call", json.dumps(CALL)),
                ("observation", "2"),
                ("gpt", "Because."),
            ),
        },
        WITH_TOOLS,
    ),
    "OpenAI with tools": (
        {
            "tools": TOOLS,
            "messages": [
                ASKED | {"tool_calls": None},
                said("assistant", None, tool_calls=[{"function": CALL | {"arguments": '{"a":1}'}}]),
                said("tool", "2"),
                GOOD,
            ],
        },
        WITH_TOOLS,
    ),
    "Alpaca": ({"instruction": "Why?", "input": "", "output": "Because.", "text": "x"}, ANSWERED),
    "Alpaca with input": (
        {"instruction": "Add.", "input": "1 2", "output": "No.", "history": [["Why?", "Because."]]},
        Chat([ASKED, GOOD, said("user", "Add.\n\n1 2")], ([BAD],)),
    ),
    "preference": ({"prompt": "a", "chosen": " b", "rejected": " c"}, Plain("a", (" b", " c"))),
    "preference without prompt": ({"chosen": "a b", "rejected": "a c"}, Plain("a", (" b", " c"))),
    "preference as messages": ({"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]}, PAIR),
    "preference that repeats its prompt": (
        {"prompt": "Why?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": []},
        PAIR,
    ),
    "preference to a question": (
        {"question": "Why?", "chosen": "Because.", "rejected": "No."},
        PAIR,
    ),
}


@pytest.mark.parametrize(("values", "record"), ROWS.values(), ids=ROWS)
def test_a_row_is_recognised_by_its_keys(values, record):
    assert recognise(Row("here", values)) == record


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ({"body": "x"}, "it has values for body. Expected messages"),
        ({"prompt": "x", "completion": None}, "it has values for prompt."),
        ({"prompt": "x", "chosen": "y"}, "it has no rejected."),
        ({"prompt": "x", "completion": "y", "label": False}, "marks the answer as a bad one"),
        ({"messages": "hello"}, "messages must be a list of messages"),
        ({"messages": [ASKED, said("narrator", "x")]}, "message 2 of messages has the role"),
        ({"messages": [{"role": "user", "text": "x"}]}, "message 1 of messages has no content"),
        ({"messages": [said("user", [{"type": "image"}])]}, "has a part that is not text"),
        ({"messages": [said("gpt", "", tool_calls=[{"name": "f", "arguments": "{"}])]}, "argum"),
        ({"messages": [ASKED], "tools": "add"}, "tools must be a list"),
        ({"text": ["a"]}, "text must be text"),
        ({"text": "\ud83d"}, "half of an escaped Unicode character"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, values, problem):
    file = tmp_path / "rows.jsonl"
    file.write_text('{"text": "fine"}\n\n' + json.dumps(values))
    with pytest.raises(JobError) as refusal:
        list(read_records([file], None))
    assert str(refusal.value).startswith(f"{file}, line 3: ")
    assert problem in str(refusal.value)


@pytest.mark.parametrize("as_cell", [json.dumps, repr])
def test_a_cell_may_hold_messages(tmp_path, as_cell):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Prompt", "Completion"], [as_cell([ASKED]), as_cell([GOOD])]])
    assert [record for _, record in read_records([tmp_path / "rows.csv"], None)] == [ANSWERED]


def test_text_files_are_data_only_where_there_is_no_table(tmp_path):
    for name in ("book.txt", "README.txt", "dataset_info.json"):
        (tmp_path / name).write_text("One.\n\nTwo.\n")
    records = read_records(data_files(tmp_path), None)
    assert [record for _, record in records] == [Plain("", ("One.\n\nTwo.",))]
    (tmp_path / "rows.jsonl").touch()
    assert data_files(tmp_path) == [tmp_path / "rows.jsonl"]


@pytest.mark.parametrize(
    ("train", "validation", "unused"),
    [
        (["train/part-0.jsonl"], ["train/dev.jsonl"], ["test.jsonl", "notes.csv"]),
        (["train_sft-00000.parquet"], ["test_sft-00000.parquet"], []),
        (["interval.csv", "more.csv"], ["val.csv"], []),
        (["test.jsonl"], [], []),
    ],
)
def test_names_tell_the_files_splits(train, validation, unused):
    def paths(names):
        return [Path("/training", name) for name in names]

    divided = divide(Path("/training"), paths(train + validation + unused))
    assert divided == (paths(train), paths(validation))
