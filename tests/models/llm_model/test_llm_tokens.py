"""Which tokens are learned, with SmolLM2's tokenizer and with the templates that TRL ships."""

import copy
import importlib.util
import json
import re
from pathlib import Path

import numpy as np
import pytest

from support.language_models import published_tokenizer
from trainshed.contract.errors import JobError
from trainshed_models.llm.data import marked_text
from trainshed_models.llm.encoding import Encoder
from trainshed_models.llm.files import read_records
from trainshed_models.llm.formats import recognise
from trainshed_models.llm.options import LlmOptions
from trainshed_models.llm.packing import pack
from trainshed_models.llm.tokens import Tokens, write_tokens
from trainshed_models.shared.tables import Row

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
FOR_IMAGES = re.compile("idefics|llava|smolvlm")
PUBLISHED = [
    file.stem
    for file in sorted(TEMPLATES.glob("*.jinja"))
    if "training" not in file.stem and not FOR_IMAGES.match(file.stem)
]
SYSTEM = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "Any."}}}
TOOLS = [{"name": "add", "description": "Asked0", "parameters": PARAMETERS}]
CALL = {"id": "a1b2c3d4e", "function": {"name": "add", "arguments": '{"a": "Said1"}'}}


def chat(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]


TWO_TURNS = {"messages": chat("Asked1", "Said1", "Asked2", "Said2")}
CALLING = {
    "tools": TOOLS,
    "messages": [
        {"role": "user", "content": "Asked1"},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "name": "add", "tool_call_id": CALL["id"], "content": "Asked2"},
        {"role": "assistant", "content": "Said2"},
    ],
}


def encoder_for(template=None, tokenizer=None):
    source = template and (TEMPLATES / f"{template}.jinja").read_text()
    return Encoder(tokenizer or published_tokenizer(), source, ["<|im_end|>"])


def encode(encoder, values):
    record = recognise(Row("here", values)) if isinstance(values, dict) else values
    return encoder.encode([encoder.render(record)])[0]


def shown(values, template=None, tokenizer=None):
    encoder = encoder_for(template, tokenizer)
    return [json.loads(marked_text(encoder.tokenizer, each)) for each in encode(encoder, values)]


def tokens_of(folder, rows, **options):
    records = ((f"line {n}", recognise(Row("", row))) for n, row in enumerate(rows, 1))
    write_tokens(records, encoder_for(), LlmOptions(**options), folder)
    return Tokens(folder)


def test_only_the_assistant_is_learned_with_its_end_though_padding_equals_it():
    tokenizer = published_tokenizer()
    assert tokenizer.pad_token == "<|im_end|>"
    assert "{% generation" not in tokenizer.chat_template
    turn = "<|im_start|>user\nAsked{0}<|im_end|>\n<|im_start|>assistant\n[[Said{0}<|im_end|>\n]]"
    assert shown(TWO_TURNS) == [f"{SYSTEM}<|im_end|>\n{turn.format(1)}{turn.format(2)}"]


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "llama3", "llama3_2", "phi4", "gemma3"])
def test_the_mask_is_that_of_trls_marked_copy_of_the_template(name):
    tokenizer = copy.deepcopy(published_tokenizer())
    marked = (TEMPLATES / f"{name}_training.jinja").read_text()
    tokenizer.add_tokens(re.findall(r"<\|\w+\|>|<\w+_of_turn>", marked), special_tokens=True)
    theirs = tokenizer.apply_chat_template(
        TWO_TURNS["messages"],
        chat_template=marked,
        return_assistant_tokens_mask=True,
        date_string="26 Jul 2024",
    )
    (ours,) = encode(encoder_for(name, tokenizer), TWO_TURNS)
    assert ours.ids.tolist() == theirs["input_ids"]
    assert ours.learned.tolist() == theirs["assistant_masks"]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_template_learns_each_answer_once_and_no_question(name):
    encoder = encoder_for(name)
    for values in (TWO_TURNS, CALLING):
        sequences = encode(encoder, values)
        learned = "".join(encoder.tokenizer.decode(each.ids[each.learned]) for each in sequences)
        assert re.findall(r"(?:Asked|Said)\d", learned) == ["Said1", "Said2"]
        assert encoder.template.end_of_turn in learned.partition("Said2")[2]
        seen = set(re.findall(r"Asked\d", encoder.tokenizer.decode(sequences[-1].ids)))
        assert seen == {"Asked1", "Asked2", *["Asked0"] * (values is CALLING)}


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
def test_reasoning_is_learned_in_each_turn_but_is_no_later_turns_context(name):
    thoughts = [f"<think>\nThought{n}\n</think>\n\nSaid{n}" for n in (1, 2)]
    texts = shown({"messages": chat("Asked1", thoughts[0], "Asked2", thoughts[1])}, name)
    assert [re.findall(r"Thought\d|\[\[|Said\d", text) for text in texts] == [
        ["[[", "Thought1", "Said1"],
        ["Said1", "[[", "Thought2", "Said2"],
    ]
    assert [text.count("<think>") for text in texts] == [1, 1]


def test_the_exported_template_shows_tools_as_training_did():
    encoder, record = encoder_for(), recognise(Row("here", CALLING))
    exported = encoder.template.for_export(has_tools=True)
    ids = encoder.tokenizer.apply_chat_template(
        record.answers[0], tools=record.tools, chat_template=exported
    )["input_ids"]
    assert ids == encode(encoder, record)[0].ids.tolist()
    assert encoder.template.for_export(has_tools=False) == encoder.tokenizer.chat_template


@pytest.mark.parametrize(
    ("values", "template"),
    [
        ({"text": "Once"}, None),
        ({"text": "<|endoftext|>Once"}, None),
        ({"prompt": "Once", "completion": " more"}, None),
        (TWO_TURNS, "llama3"),
        (TWO_TURNS, None),
    ],
)
def test_there_is_one_bos(values, template):
    tokenizer = copy.deepcopy(published_tokenizer())
    tokenizer.bos_token, tokenizer.chat_template = "<|endoftext|>", None
    tokenizer.add_bos_token = True
    tokenizer.add_tokens(["<|eot_id|>"], special_tokens=True)
    assert tokenizer("a")["input_ids"][0] == 0
    (sequence,) = encode(encoder_for(template, tokenizer), values)
    assert np.flatnonzero(sequence.ids == 0).tolist() == [0]


@pytest.mark.parametrize(
    ("values", "texts"),
    [
        ({"text": "Once more<|im_end|>"}, ["Once[[ more<|im_end|>]]"]),
        ({"prompt": "It is ", "completion": "red"}, ["It is[[ red<|im_end|>]]"]),
        (
            {"prompt": "It is ", "chosen": "red", "rejected": "1"},
            ["It is[[ red<|im_end|>]]", "It is[[ 1<|im_end|>]]"],
        ),
    ],
)
def test_plain_text_ends_with_one_eos_and_may_merge_with_its_prompt(values, texts):
    assert shown(values) == texts


def test_a_turn_of_weight_0_is_only_context():
    messages = chat("Asked1", "Said1", "Asked2", "Said2")
    messages[1]["weight"] = 0
    assert re.findall(r"\[\[(\w+)", shown({"messages": messages})[0]) == ["Said2"]


def test_parquet_gives_the_same_tokens_as_json(tmp_path):
    import pyarrow
    import pyarrow.parquet

    rows = [CALLING, TWO_TURNS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    records = [record for _, record in read_records([tmp_path / "rows.parquet"], None)]
    for record, values in zip(records, rows, strict=True):
        assert (
            encode(encoder_for(), record)[0].ids.tolist()
            == encode(encoder_for(), values)[0].ids.tolist()
        )


def test_rows_that_lose_something_are_counted(tmp_path):
    long = "word " * 100
    pairs = [("a", "b"), ("a", long), (long, "b"), ("a", " "), ("a",)]
    summary = tokens_of(
        tmp_path, [{"messages": chat(*each)} for each in pairs], max_length=64
    ).summary
    assert (summary.rows, summary.cut, summary.answer_cut_off, summary.without_answer) == (
        5,
        1,
        1,
        2,
    )


def test_a_long_text_is_split_and_each_token_learned_once(tmp_path):
    text = " ".join(map(str, range(50)))
    tokens = tokens_of(tmp_path, [{"text": text}], max_length=16)
    pieces = tokens.sequences(range(len(tokens.lengths)))
    learned = np.concatenate([piece.ids[piece.learned] for piece in pieces])
    assert published_tokenizer().decode(learned) == text[1:] + "<|im_end|>"
    assert tokens.lengths.max() == 16


def test_preferences_are_not_mixed_with_answers_unless_the_method_is_sft(tmp_path):
    rows = [{"text": "Once more"}, {"prompt": "a", "chosen": " b", "rejected": " c d"}]
    with pytest.raises(JobError, match="line 2: preferences are mixed"):
        tokens_of(tmp_path, rows)
    assert tokens_of(tmp_path, rows, method="sft").learned_counts.tolist() == [2, 2]


def test_answers_to_one_question_are_held_out_together(tmp_path):
    rows = [{"question": f"{n // 4}?", "answer": str(n)} for n in range(200)]
    is_held = tokens_of(tmp_path, rows).held_out(11).reshape(-1, 4)
    assert is_held.sum() == 20
    assert is_held.any(axis=1).tolist() == is_held.all(axis=1).tolist()


def test_packing_places_each_example_once_and_fills_the_rows():
    lengths = np.random.default_rng(0).integers(20, 400, 25_000)
    rows = pack(lengths, 1024, seed=0)
    assert sorted(np.concatenate(rows)) == list(range(len(lengths)))
    assert max(lengths[row].sum() for row in rows) <= 1024
    assert lengths.sum() / (1024 * len(rows)) > 0.99
