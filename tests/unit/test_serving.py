"""From a body to its answers, with a model that needs no framework."""

import json
from pathlib import Path

import pytest

from support.serving import Loaded, as_request
from trainshed.contract.errors import JobError
from trainshed.contract.gpus import Gpu, Gpus
from trainshed.contract.layout import Layout
from trainshed.contract.machine import Machine
from trainshed.serve.messages import Refusal
from trainshed.serve.plan import find_handler, worker_environments
from trainshed.serve.predictor import WHOLE, Predictor, bytes_of, text_of
from trainshed.serve.settings import read_settings

LINES, CSV = "application/jsonlines", "text/csv"


class Shouting(Predictor):
    batch_size = 4
    parameters = dict.fromkeys(["times"], WHOLE)

    def __init__(self, _setup):
        self.batches = []

    def prepare(self, record, parameters):
        return text_of(record)

    def length(self, prepared):
        return len(prepared)

    def predict(self, batch, parameters):
        self.batches.append(batch)
        if "poison" in batch:
            raise RuntimeError("poisoned")
        return [{"loud": text.upper() * parameters.get("times", 1)} for text in batch]


@pytest.fixture
def model():
    return Loaded(Shouting, Path())


def loud(reply):
    return [answer["loud"] for (answer,) in reply.lines]


@pytest.mark.parametrize(
    ("body", "answer"),
    [
        ({"inputs": "a"}, ["A"]),
        ({"inputs": ["a", "b"], "parameters": {"times": 2}}, ["AA", "BB"]),
        ({"inputs": [], "parameters": None}, []),
        ({"id": 7, "text": "a"}, ["A"]),
        (["a", "b"], ["A", "B"]),
        ('"a"', ["A"]),
        ('\ufeff{\r\n "inputs": "\\ud83d"\r\n}\r\n', ["?"]),
    ],
)
def test_json_is_read_as_hugging_face_reads_it(model, body, answer):
    assert model.post(body).json == [{"loud": each} for each in answer]


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        (LINES, '{"inputs": "é, a"}\n\n"b"'),
        ("application/json", '{"inputs": "é, a"}\r\n{"inputs": "b"}\r\n'),
        ("application/x-ndjson; charset=utf-8", '{"text": "é, a"}\n{"text": "b"}\n'),
        (CSV, '"é, a"\nb'),
        (CSV, '\ufeffInputs\r\n"é, a"\r\nb\r\n\r\n'),
        (CSV, "id;text\n1;é, a\n;\n2;b\n"),
        ("text/csv; charset=latin-1", 'text, label\r"é, a", 1\rb, 0'.encode("latin-1")),
        ("text/tab-separated-values", "sentence\tlabel\né, a\t1\nb\t0\n"),
        ("text/plain", "é, a\r\nb\r\n"),
    ],
)
def test_each_record_gets_a_line(model, content_type, body):
    reply = model.post(body, content_type)
    assert (reply.headers["Content-Type"], loud(reply)) == (LINES, ["É, A", "B"])


def test_blank_and_odd_lines_keep_their_places(model):
    reply = model.post("a\n\nb\u2028c\n", "text/plain")
    assert loud(reply) == ["A", "", "B\u2028C"] and len(reply.body.decode().splitlines()) == 3


def test_the_answer_takes_the_accepted_type(model):
    assert model.post('"a,\nb"\nc\n', CSV, Accept=CSV).body == b'"A,\\nB"\nC\n'
    assert model.post("text\na\n", CSV, Accept="image/png, text/csv;q=0.5").body == b"loud\nA\n"
    assert model.post("a\nb", CSV, Accept="application/json").json == [{"loud": "A"}, {"loud": "B"}]


@pytest.mark.parametrize("content_type", [LINES, "application/json"])
def test_a_transform_gives_the_same_lines_however_the_file_is_cut(content_type):
    model = Loaded(Shouting, Path(), SAGEMAKER_BATCH="true")
    lines = [json.dumps({"inputs": text}) + "\n" for text in "abc"]
    parts = ["".join(lines), "".join(lines[:2]), lines[2]]
    whole, *cut = (model.post(each, content_type, Accept="application/json") for each in parts)
    assert loud(whole) == ["A", "B", "C"] and whole.body == b"".join(each.body for each in cut)


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        (as_request(""), 400, "no body"),
        (as_request('"a"\n{"inputs": }', LINES), 400, "not valid JSON: Expecting value: line 2"),
        (as_request("[" * 100_000), 400, "not valid JSON"),
        (as_request('"a"\n\n{"inputs": 3}', LINES), 400, "Line 3: Expected text"),
        (as_request({"inputs": ["a", None]}), 400, "Input 2: Expected text"),
        (as_request({"input": "a"}), 400, "Expected text"),
        (as_request({"inputs": "a", "parameters": {"time": 2}}), 400, "Did you mean 'times'?"),
        (as_request({"inputs": "a", "parameters": {"times": True}}), 400, "a whole number"),
        (as_request({"inputs": "a", "parameters": [1]}), 400, "expected an object"),
        (as_request({"inputs": "a", "times": 2}), 400, "inside 'parameters'"),
        (as_request({"inputs": ["a", "b"], "stream": True}), 400, "A stream answers one input"),
        (as_request("a\nb, c\n", CSV), 400, "Line 2 has 2 columns"),
        (as_request('"a\n', CSV), 400, "quotes do not match"),
        (as_request("é".encode("latin-1"), CSV), 400, "not UTF-8"),
        (as_request("ab".encode("utf-16-le"), CSV), 400, "not UTF-8"),
        (as_request("a", "text/csv; charset=zip"), 400, "not zip text"),
        (as_request(b"\x80\x04.", "application/python-pickle"), 415, "Content-Type"),
        (as_request(b"\x89PNG", "image/png"), 415, "takes text"),
        (as_request('"a"', Accept="text/html"), 406, "the answer can be application/json"),
    ],
)
def test_a_bad_request_says_why_and_spoils_no_other(model, request_, status, words):
    before, refused, after = model.together([as_request('"a"'), request_, as_request('"b"')])
    assert refused.error[0] == status and words in refused.error[1]
    assert (loud(before), loud(after)) == (["A"], ["B"])


def test_requests_share_batches_of_equal_parameters_and_similar_lengths(model):
    bodies = [["a", "x" * 99], "bb", {"inputs": "c", "parameters": {"times": 2}}, list("defg")]
    replies = model.together([as_request(json.dumps(body)) for body in bodies])
    assert model.predictor.batches == [["a", "d", "e", "f"], ["g", "bb"], ["x" * 99], ["c"]]
    assert [[each["loud"] for each in reply.json] for reply in replies] == [
        ["A", "X" * 99],
        ["BB"],
        ["CC"],
        list("DEFG"),
    ]


def test_an_input_that_breaks_the_model_fails_only_its_own_request(model):
    bad, good = model.together([as_request(["poison", "poison", "a"]), as_request(["b"])])
    assert (bad.error, good.json) == ((500, "poisoned"), [{"loud": "B"}])


def test_binary_inputs_are_base64_and_never_places():
    assert bytes_of("data:image/png;base64,aGVs\nbG8=", "an image") == b"hello"
    for place in ("http://127.0.0.1:9/a.png", "images/cat.png"):
        with pytest.raises(Refusal, match="as base64"):
            bytes_of(place, "an image")


@pytest.mark.parametrize(
    ("file", "variables", "folder", "name"),
    [
        ("model/code/inference.py", {"SAGEMAKER_PROGRAM": ""}, "model/code", "inference.py"),
        ("model/inference.py", {}, "model", "inference.py"),
        ("model/code/a/b.py", {"SAGEMAKER_PROGRAM": "a/b.py"}, "model/code", "a/b.py"),
        ("model/code/b.py", {"SAGEMAKER_PROGRAM": "a/b"}, "model/code", "b.py"),
        ("code/b.py", {"SAGEMAKER_PROGRAM": "b.py"}, "code", "b.py"),
        ("model/code/train.py", {}, "model/code", ""),
    ],
)
def test_the_handler_is_found_where_the_sdk_puts_it(tmp_path, file, variables, folder, name):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).touch()
    assert find_handler(Layout(tmp_path), variables) == (tmp_path / folder, name)


def test_a_handler_is_fetched_from_s3(tmp_path, moto, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto.url)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    bucket = moto.bucket({"source/main.py": "# Here."})
    variables = {"SAGEMAKER_SUBMIT_DIRECTORY": f"s3://{bucket}/source"}
    folder, name = find_handler(Layout(tmp_path), variables | {"SAGEMAKER_PROGRAM": "main.py"})
    assert (folder / name).read_text() == "# Here."


def environments(tmp_path, gpus=0, driver="580.1", **variables):
    (tmp_path / "cuda.json").write_text(
        json.dumps({"framework": "torch", "cuda": 13, "binaries": [80], "ptx": []})
    )
    details = Gpus((Gpu("A10G", 86),) * gpus, driver)
    machine = Machine(4, gpus, (), "python", gpu_details=details)
    python, settings = str(tmp_path / "bin" / "python"), read_settings(variables)
    return worker_environments(tmp_path, python, machine, settings, variables)


def test_each_worker_gets_a_gpu_or_a_share_of_the_cores(tmp_path):
    assert [each["CUDA_VISIBLE_DEVICES"] for each in environments(tmp_path, 2)] == ["0", "1"]
    (alone,) = environments(
        tmp_path, 2, SAGEMAKER_MODEL_SERVER_WORKERS="1", CUDA_VISIBLE_DEVICES="2,3"
    )
    assert (alone["CUDA_VISIBLE_DEVICES"], alone["OMP_NUM_THREADS"]) == ("2,3", "4")
    with pytest.raises(JobError, match="too old for CUDA 13"):
        environments(tmp_path, 1, driver="470.1")


def test_there_are_no_more_workers_than_fit_in_memory(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as sparse:
        sparse.truncate(2**41)
    assert [each["OMP_NUM_THREADS"] for each in environments(tmp_path)] == ["4"]
