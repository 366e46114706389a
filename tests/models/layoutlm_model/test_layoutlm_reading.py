"""Textract's responses, Ground Truth's manifests, their references, and seq2seq's pairs."""

import copy
import gzip
import json
import re
from datetime import datetime
from pathlib import PurePosixPath

import pytest

from support.documents import invoices, page_of
from support.samples import sample
from trainshed.contract.errors import JobError
from trainshed_models.layoutlm.dates import make_dates
from trainshed_models.layoutlm.folders import Folder, responses_in
from trainshed_models.layoutlm.manifests import Classes, read_entries
from trainshed_models.layoutlm.pairs import read_pairs, saved_data_set
from trainshed_models.layoutlm.textract import read_pages

RESPONSE = invoices.response([page_of("north tools", "ink $4"), [], page_of("thank you")])
WORDS = [["north", "tools", "ink", "$4"], [], ["thank", "you"]]
PARTS = [RESPONSE | {"Blocks": [block]} for block in RESPONSE["Blocks"]]
LINE = invoices.manifest_line("a.png", [(1, 20, 26, 100, 13)])


def texts(path):
    return [[word.text for word in page] for page in read_pages(path)]


def test_every_real_response_has_the_words_that_awss_own_parser_finds():
    import trp

    files = [file for file in responses_in(sample("data/textract")) if "status" not in file.name]
    assert len(files) == 15
    for file in files:
        pages = trp.Document(json.loads(file.read_bytes())).pages
        theirs = [[word for line in page.lines for word in line.words] for page in pages]
        assert texts(file) == [[word.text for word in page] for page in theirs]
        ours = [word for page in read_pages(file) for word in page]
        assert len(ours) == len(re.findall(r'"BlockType":\s*"WORD"', file.read_text()))
        for word, their in zip(ours, (word for page in theirs for word in page), strict=True):
            box = their.geometry.boundingBox
            corners = (box.left, box.top, box.left + box.width, box.top + box.height)
            assert word.box == pytest.approx([min(1, max(0, each)) for each in corners])


@pytest.mark.parametrize(
    ("name", "cause"), [("failed", "failed .JobStatus is FAILED: Dummy"), ("inprogress", "had not")]
)
def test_a_real_job_that_did_not_succeed_is_named(name, cause):
    with pytest.raises(JobError, match=f"status-{name}.json: the Textract job {cause}"):
        read_pages(sample("data/textract") / "json-only" / f"status-{name}.json")


def test_both_real_manifests_parse_with_their_class_names():
    classes, entries = Classes(20), []
    for file in sorted(sample("data/textract-manifests").glob("*.manifest")):
        entries += read_entries([file], file.stem, classes)
    assert (len(entries), sum(len(entry.annotations) for entry in entries)) == (100, 1108)
    assert classes.names.keys() == set(range(19)) - {7}
    assert classes.names[16] == "Provider Name"
    assert entries[0].annotations[0] == (16, (236 / 2550, 55 / 4200, 778 / 2550, 136 / 4200))


def test_every_real_page_finds_its_image_by_name():
    root = sample("data/textract")
    images, found = Folder("images", root / "images", None), []
    for file in responses_in(root / "json"):
        count = len(read_pages(file))
        name = PurePosixPath(file.relative_to(root / "json"))
        found += [images.image_of(name, page, count) for page in range(1, count + 1)]
    assert sorted(found) == sorted((root / "images").iterdir())


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RESPONSE).encode(),
        json.dumps(RESPONSE, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(RESPONSE).encode("utf-16"),
        gzip.compress(json.dumps(RESPONSE).encode()),
        json.dumps(PARTS).encode(),
        json.dumps(PARTS[::-1]).encode(),
        "\n".join(map(json.dumps, PARTS)).encode(),
        re.sub(r'"Page": \d', '"Page": null', json.dumps(RESPONSE)).encode(),
    ],
    ids=["plain", "windows", "utf-16", "gzip", "paginated", "reversed", "lines", "unnumbered"],
)
def test_a_response_is_read_however_it_was_saved(tmp_path, content):
    (tmp_path / "file.json").write_bytes(content)
    assert texts(tmp_path / "file.json") == WORDS


def test_an_asynchronous_jobs_folder_is_one_response(tmp_path):
    for number, part in enumerate(PARTS, 1):
        invoices.write_json(tmp_path / "job" / str(number), part)
    (tmp_path / "job" / ".s3_access_check").touch()
    assert [texts(path) for path in responses_in(tmp_path)] == [WORDS]


def test_boxes_stay_on_the_page_and_a_word_outside_any_line_is_kept(tmp_path):
    page = [[("past", -20, 250, 300, 40), ("backwards", 100, 130, -50, -65), ("loose", 0, 0, 0, 0)]]
    response = invoices.response([page_of("first"), page])
    next(b for b in response["Blocks"] if "past b" in b.get("Text", ""))["Relationships"][0][
        "Ids"
    ].pop()
    invoices.write_json(tmp_path / "file.json", response)
    past, backwards, loose = read_pages(tmp_path / "file.json")[1]
    assert past.box == pytest.approx((0, 250 / 260, 1, 1), abs=1e-4)
    assert backwards.box == (0.25, 0.25, 0.5, 0.5)
    assert (loose.text, loose.line) == ("loose", 1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(PARTS[:-1]), "incomplete: it lacks the block"),
        (json.dumps(PARTS[:7]), "incomplete: it has 1 of 3 pages"),
        (json.dumps(RESPONSE | {"JobStatus": "PARTIAL_SUCCESS"}), "JobStatus is PARTIAL_SUCCESS"),
        (json.dumps(RESPONSE).replace("Geometry", "Shape"), "a block lacks 'Geometry'"),
        (json.dumps(RESPONSE).replace("0.05,", "NaN,"), "no usable text or box"),
        ("\n" + json.dumps(RESPONSE, indent=1)[:60], "not valid JSON.* line 8"),
        ('{"ExpenseDocuments": []}', "has a list of 'Blocks'"),
        ("", "is empty"),
        (json.dumps(RESPONSE).replace("WORD", "word"), "a line's text, but not a WORD"),
        (json.dumps(RESPONSE).replace("ink", r"\ud800"), "surrogates not allowed"),
    ],
    ids=["part", "pages", "partial", "geometry", "nan", "cut", "other", "empty", "type", "half"],
)
def test_a_bad_response_is_named(tmp_path, content, cause):
    (tmp_path / "file.json").write_text(content)
    with pytest.raises(JobError, match=f"file.json.*{cause}"):
        read_pages(tmp_path / "file.json")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"class_id": 1', '"class_id": 7', "class id 7 does not fit num_labels=4"),
        ('"class_id": 1', '"class_id": 3', 'class id 3 does not fit.* 3 is "other"'),
        ('"class_id": 1', '"class_id": -1', "class id -1 does not fit"),
        ('"class_id": 1', '"class_id": 1.5', "box 1 to have a class_id"),
        ('"width": 100', '"width": -100', "box 1 to have"),
        ('"width": 200', '"width": 0', "'image_size'"),
        ('"Date"', '"Day"', "class 1 is named 'Day', but 'Date' in .*line 1"),
        ('"page-num": 1', '"page-num": "first"', "'page-num' to be a whole number"),
        ("textract-ref", "ocr-ref", "expected 'textract-ref'"),
        ('"labels"', '"job-7"', "Set annotation_attr to 'job-7'"),
        ('"labels":', '"labels-metadata": 1, "x":', "no labels under 'labels'"),
    ],
)
def test_a_bad_manifest_line_is_named(tmp_path, old, new, cause):
    good = json.dumps(LINE)
    (tmp_path / "a.manifest").write_text(f"{good}\n\n{good.replace(old, new)}\n")
    with pytest.raises(JobError, match=f"a.manifest, line 3: .*{cause}"):
        list(read_entries([tmp_path / "a.manifest"], "labels", Classes(4)))


def test_a_manifests_keys_may_be_spelt_loosely(tmp_path):
    loose = json.dumps(LINE).replace('"page-num": 1', '"Page_Num": "2"')
    text = f"{json.dumps(LINE)}\r\n{loose.replace('Date', ' DATE')}\r\n"
    (tmp_path / "a.manifest").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    _, entry = read_entries([tmp_path / "a.manifest"], "Labels", classes := Classes(4))
    assert classes.names == {1: "Date"}
    assert (entry.page_number, entry.annotations) == (2, ((1, (0.1, 0.1, 0.6, 0.15)),))


def test_references_lead_into_the_channel_and_never_out_of_it(tmp_path):
    root = tmp_path / "channel"
    file = root / "wrapper" / "A Bank" / "a.pdf" / "consolidated.json"
    invoices.write_json(file, {})
    invoices.write_json(tmp_path / "outside.json", {})
    uri = "s3://bucket/data/ocr/A Bank/a.pdf/consolidated.json"
    for prefix in ("data/ocr", "/data/ocr/", "s3://bucket/data/ocr"):
        assert Folder("textract", root, prefix).resolve(uri) == file
    assert Folder("textract", root, "data").resolve(r"A Bank\a.pdf\consolidated.json") == file
    for prefix, reference, cause in (
        (None, uri, "does not exist. Set textract_prefix to 'data/ocr'"),
        ("data/oc", uri, "is not under textract_prefix"),
        (None, "../outside.json", "not a path inside"),
        (None, str(tmp_path / "outside.json"), "not a path inside"),
    ):
        with pytest.raises(JobError, match=cause):
            Folder("textract", root, prefix).resolve(reference)


@pytest.mark.parametrize("name", ["a-0001-2.png", "a-0001-02.jpg", "a-2.JPG"])
def test_a_pages_image_is_found_by_its_number(tmp_path, name):
    (tmp_path / "bank").mkdir()
    for each in (f"bank/{name}", "bank/a.png", "a-0001-3.png"):
        (tmp_path / each).touch()
    images, response = Folder("images", tmp_path, None), "bank/a.pdf/consolidated.json"
    assert images.image_of(PurePosixPath(response), 2, 12) == tmp_path / "bank" / name
    with pytest.raises(JobError, match=r"page 3 of .* has no image, such as .*bank/a-0001-3\.png"):
        images.image_of(PurePosixPath(response), 3, 12)


def test_reviewed_entities_become_prompts(tmp_path):
    line = copy.deepcopy(LINE)
    line["labels"]["entities"] = entities = [
        {"classId": 0, "label": "Seller", "rawText": "North", "ocrStatus": "correct"},
        {"classId": 1, "rawText": "1/2/24", "ocrStatus": "unclear"},
        {
            "classId": 1,
            "label": "Date",
            "rawText": "l/2",
            "ocrStatus": "wrong",
            "targetText": "1/2",
        },
    ]
    invoices.write_json(file := tmp_path / "output.manifest", line)
    assert list(read_pairs([file], "labels")) == [
        ("Normalize Seller: North", "North"),
        ("Normalize Date: 1/2/24", "1/2/24"),
        ("Normalize Date: l/2", "1/2"),
    ]
    del entities[2]["targetText"]
    for content, cause in ((line, "entity 3 is marked wrong"), (LINE, "expected 'entities'")):
        invoices.write_json(file, content)
        with pytest.raises(JobError, match=f"line 1: {cause}"):
            list(read_pairs([file], "labels"))


def test_plain_pairs_come_from_any_table(tmp_path):
    (tmp_path / "a.csv").write_text("Source;Target\n1,5;007\n")
    invoices.write_json(tmp_path / "b.jsonl", {"src_texts": "x", "tgt_texts": ""})
    assert list(read_pairs(sorted(tmp_path.iterdir()), "labels")) == [("1,5", "007"), ("x", "")]
    for row, cause in (
        ({"src": "x", "tgt": None}, "expected text in 'tgt'"),
        ({"src": " ", "tgt": "x"}, "'src' is empty"),
        ({"a": 1}, "expected the columns"),
    ):
        invoices.write_json(tmp_path / "b.jsonl", row)
        with pytest.raises(JobError, match=f"b.jsonl, line 1: {cause}"):
            list(read_pairs([tmp_path / "b.jsonl"], "labels"))


def test_a_saved_data_set_gives_its_listed_files_and_not_its_caches(tmp_path):
    import pyarrow

    for split in ("train", "validation"):
        listed = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
        invoices.write_json(tmp_path / split / "state.json", listed)
        table = pyarrow.table({"src_texts": [split], "tgt_texts": ["b"]})
        for name in ("data-00000-of-00001.arrow", "cache-1.arrow"):
            with pyarrow.ipc.new_stream(tmp_path / split / name, table.schema) as stream:
                stream.write_table(table)
    for root in (tmp_path, tmp_path / "validation"):
        assert list(read_pairs(saved_data_set(root, "validation"), "")) == [("validation", "b")]


def test_generated_dates_follow_the_seed_and_mean_what_their_prompts_say():
    import dateutil.parser

    dates = make_dates(1)
    assert dates == make_dates(1) != make_dates(2)
    assert [len(dates["train"]), len(dates["validation"])] == [1000, 200]
    days, formats = set(), set()
    for source, target in dates["train"] + dates["validation"]:
        name, text = re.fullmatch(r"Convert dates to (\S+): (.+)", source).groups()
        pattern = name.replace("YYYY", "%Y").replace("YY", "%y")
        wanted = datetime.strptime(target, pattern.replace("MM", "%m").replace("DD", "%d"))
        read = dateutil.parser.parse(text, dayfirst="-" not in text)
        assert f"{read:%y%m%d}" == f"{wanted:%y%m%d}", source
        days.add(f"{read:%y%m%d}")
        formats.add(name)
    assert (len(days), len(formats)) == (1200, 5)
