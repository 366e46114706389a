"""Users' handlers in both of AWS's conventions, and TorchScript without one."""

import io
import pickle
import sys
import textwrap

import numpy as np
import pytest
import torch

from support.packages import wheel
from support.serving import Served, as_reply, as_request
from trainshed.contract.errors import JobError
from trainshed.serve.handler import Handler
from trainshed.serve.predictor import Setup, Source
from trainshed.serve.settings import read_settings

NPY, CSV, LINES = "application/x-npy", "text/csv", "application/jsonlines"
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


@pytest.fixture
def load(tmp_path, monkeypatch):
    layer = torch.nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, 10.0]])
    torch.jit.save(torch.jit.script(layer), tmp_path / "model.pt")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "transformers", raising=False)

    def load(code="", **variables):
        (tmp_path / "inference.py").write_text(textwrap.dedent(code))
        source = Source(str(tmp_path), str(tmp_path), "inference" if code else "", "")
        handler = Handler(Setup(tmp_path, None, read_settings(variables)), source, None)

        def post(*body, **headers):
            ((_, outcome),) = handler.answer_each([as_request(*body, **headers)])
            return as_reply(outcome)

        return post

    yield load
    for name in list(sys.modules):
        if name.startswith(("inference", "sagemaker_inference", "sagemaker_huggingface")):
            del sys.modules[name]


def npy(array):
    np.save(output := io.BytesIO(), array)
    return output.getvalue()


def test_torchscript_takes_and_gives_every_format(load):
    post, rows = load(), [[1, 2], [3, 4]]
    assert post(rows).json == post({"inputs": rows}).json == [[21], [43]]
    assert post("1,2\n3,4\n", CSV, Accept=CSV).body == b"21.0\n43.0\n"
    assert post("1,2\n", CSV).json == [[21]]
    assert post("[1, 2]\n[3, 4]\n", LINES).lines == [[21], [43]]
    assert post("[1, 2]\n[3, 4]\n", LINES, Accept=CSV).body == b"21.0\n43.0\n"
    answer = post(npy(np.float32(rows)), NPY, Accept=NPY)
    assert np.load(io.BytesIO(answer.body)).tolist() == [[21], [43]]


@pytest.mark.parametrize(
    ("body", "content_type", "status", "words"),
    [
        ([[1, 2, 3]], "application/json", 400, "shapes cannot be multiplied"),
        ([[1, 2], [3]], "application/json", 400, "rows of one length"),
        ("1,\n3,4", CSV, 400, "empty cell"),
        ("a,b\n1,2", CSV, 400, "Expected numbers"),
        ("", CSV, 400, "no body"),
        ("<a/>", "text/xml", 415, "text/xml"),
    ],
)
def test_torchscript_refuses_what_it_cannot_take(load, body, content_type, status, words):
    found, message = load()(body, content_type).error
    assert found == status and words in message


def test_nothing_is_unpickled(load, tmp_path):
    class Marking:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    post = load()
    for body in (npy(np.array([Marking()])), pickle.dumps(Marking())):
        assert post(body, NPY).error[0] == 400
    assert not (tmp_path / "unpickled").exists()


def test_a_state_dict_is_not_taken_for_torchscript(load, tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "model.pt")
    with pytest.raises(JobError, match=r"is not TorchScript.*model_fn"):
        load()


def test_the_context_goes_to_one_more_parameter_and_has_each_requests_headers(load, tmp_path):
    post = load("""
        calls = []
        def pre_model_fn(model_dir): calls.append("pre")
        def model_fn(model_dir, anything=None): return anything.system_properties["model_dir"]
        def model_warmup_fn(model_dir, model): calls.append("warm")
        def transform_fn(model, body, content_type, accept, context):
            name = "X-Amzn-SageMaker-Custom-Attributes"
            context.set_response_header(0, name, context.get_request_header(0, name.lower()) * 2)
            return [model, calls, type(body).__name__, accept], "application/mine"
    """)
    reply = post("{}", X_Amzn_SageMaker_Custom_Attributes="a", Accept="*/*")
    assert reply.json == [str(tmp_path), ["pre", "warm"], "str", "application/json"]
    assert reply.headers == {
        "Content-Type": "application/mine",
        "X-Amzn-SageMaker-Custom-Attributes": "aa",
    }
    reply = post("{}", "application/json; charset=utf-8", X_Amzn_SageMaker_Custom_Attributes="b")
    assert reply.json[2] == "bytearray"
    assert reply.headers["X-Amzn-SageMaker-Custom-Attributes"] == "bb"


def test_without_an_input_fn_the_body_is_as_either_toolkit_gives_it(load):
    post = load(
        "def predict_fn(data, model): return [type(data).__name__, data]",
        SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT="application/json",
    )
    assert post([1, 2]).json == post("1,2", CSV).json == ["Tensor", [1, 2]]
    assert post({"inputs": "a"}).json == ["dict", {"inputs": "a"}]
    assert post("inputs\na\nb", CSV).json == ["dict", {"inputs": ["a", "b"]}]
    assert post('{"a": 1}\n{"a": 2}').lines == [["dict", {"a": 1}], ["dict", {"a": 2}]]


def test_without_a_predict_fn_the_model_is_called_as_a_pipeline(load):
    post = load("def model_fn(model_dir): return lambda inputs, times=1: inputs * times")
    assert post({"inputs": "a", "parameters": {"times": 2}}).json == "aa"
    status, message = post({"inputs": "a", "parameters": {"trust_remote_code": True}}).error
    assert status == 400 and "would let a request run code" in message


def test_a_handler_may_import_the_toolkits_helpers(load):
    post = load("""
        from sagemaker_huggingface_inference_toolkit import decoder_encoder
        from sagemaker_inference import content_types, decoder, encoder
        from sagemaker_inference.errors import GenericInferenceToolkitError

        def transform_fn(model, body, content_type, accept):
            if content_type == content_types.JSON:
                raise GenericInferenceToolkitError(422, decoder_encoder.decode(body)["why"])
            return encoder.encode(decoder.decode(body, content_type) * 2, accept)
    """)
    assert post("1,2\n3,4", CSV, Accept=CSV).body == b"2,4\n6,8\n"
    assert post({"why": "Not so."}).error == (422, "Not so.")
    assert post("", "text/xml").error[0] == 415


def test_requirements_are_installed_before_the_handler_is_imported(tmp_path):
    code, packages = tmp_path / "model" / "code", tmp_path / "packages"
    name = wheel(code, "greeting", "2.5").name
    (code / "requirements.txt").write_text(f"./{name}\n")
    handler = """
        from greeting import VERSION
        def model_fn(model_dir): return VERSION
        def transform_fn(model, body, content_type, accept): return [model]
    """
    server = Served(tmp_path, handler, PIP_TARGET=packages, PYTHONPATH=packages, PIP_NO_INDEX=1)
    try:
        assert server.ready().post({}).json == ["2.5"]
    finally:
        server.end()
