"""Plain transformers folders, with tiny random weights, against transformers' own answers."""

import base64
import io
import json

import pytest
import torch
import transformers
from PIL import Image

from support.serving import Loaded, Served, as_request
from trainshed.contract.errors import JobError
from trainshed.serve.hugging_face.tasks import load

WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "mat", "far", "away", "who", "where"]
TEXTS = ["the cat sat on the mat", "a dog", "who ran far away"]
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
MESSAGES = [{"role": "user", "content": "Who sat?"}]


def save_bert(folder, model_class):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        num_hidden_layers=1,
        max_position_embeddings=24,
        initializer_range=0.5,
        **sizes,
    )
    torch.manual_seed(0)
    getattr(transformers, model_class)(config).save_pretrained(folder)
    return folder


def rounded(value):
    text = json.dumps(value, default=lambda number: number.item())
    return json.loads(text, parse_float=lambda number: pytest.approx(float(number), abs=1e-4))


@pytest.mark.parametrize(
    ("model_class", "task", "ending", "parameters"),
    [
        ("BertForSequenceClassification", "text-classification", "", {}),
        ("BertForSequenceClassification", "text-classification", "", {"top_k": None}),
        ("BertForTokenClassification", "token-classification", "", {}),
        ("BertForMaskedLM", "fill-mask", " [MASK]", {"top_k": 2}),
        ("BertModel", "feature-extraction", "", {}),
    ],
)
def test_batched_answers_are_the_pipelines(tmp_path, model_class, task, ending, parameters):
    model = Loaded(load, save_bert(tmp_path, model_class))
    pipeline, texts = transformers.pipeline(task, str(tmp_path)), [t + ending for t in TEXTS]
    asked = [*texts, texts]
    replies = model.together([as_request({"inputs": i, "parameters": parameters}) for i in asked])
    assert [each.json for each in replies] == [rounded(pipeline(i, **parameters)) for i in asked]


def test_a_classifier_cuts_long_texts_and_a_tagger_refuses_them(tmp_path):
    model = Loaded(load, save_bert(tmp_path / "a", "BertForSequenceClassification"))
    assert model.post({"inputs": "cat " * 99}).json == model.post({"inputs": "cat " * 22}).json
    model = Loaded(load, save_bert(tmp_path / "b", "BertForTokenClassification"))
    status, message = model.post({"inputs": "cat " * 99}).error
    assert status == 400 and "101 tokens, but the model takes 24" in message


def test_a_model_that_would_answer_at_random_is_refused(tmp_path):
    with pytest.raises(JobError, match=r"no weights for classifier\.bias"):
        Loaded(load, save_bert(tmp_path, "BertModel"), HF_TASK="sentiment-analysis")
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(JobError, match="has no tokenizer"):
        Loaded(load, tmp_path)


def test_an_answer_is_the_best_span_of_its_context(tmp_path):
    model = Loaded(load, save_bert(tmp_path, "BertForQuestionAnswering"))
    answer = model.post({"inputs": {"question": "who sat", "context": TEXTS[0]}}).json
    inputs = model.predictor.tokenizer("who sat", TEXTS[0], return_tensors="pt")
    starts, ends = (each[0, 4:-1].tolist() for each in model.predictor.model(**inputs).values())
    spans = [(first, last) for last in range(6) for first in range(last + 1)]
    first, last = max(spans, key=lambda span: starts[span[0]] + ends[span[1]])
    assert answer["answer"] == " ".join(TEXTS[0].split()[first : last + 1])
    assert TEXTS[0][answer["start"] : answer["end"]] == answer["answer"]


def test_an_image_comes_as_the_body_or_as_base64(tmp_path):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
    transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)).save_pretrained(
        tmp_path
    )
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    image = Image.linear_gradient("L")
    image.save(file := io.BytesIO(), "PNG")
    model, png = Loaded(load, tmp_path), file.getvalue()
    expected = rounded(transformers.pipeline("image-classification", str(tmp_path))(image))
    assert model.post(png, "image/png").json == expected
    assert model.post({"inputs": base64.b64encode(png).decode()}).json == expected
    assert model.post(png[:60], "image/png").error[0] == 400


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    """Its tokens are bytes, so that it writes characters in several steps."""
    folder = tmp_path_factory.mktemp("ml") / "model"
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    torch.manual_seed(1)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 96, "initializer_range": 0.5}
    config = transformers.GPT2Config(vocab_size=259, bos_token_id=1, eos_token_id=1, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return Loaded(load, folder)


def own_reply(model, messages, most):
    tokenizer = model.predictor.tokenizer
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    length = inputs["input_ids"].shape[1]
    written = model.predictor.model.generate(**inputs, max_new_tokens=min(most, 96 - length))
    return tokenizer.decode(written[0, length:], skip_special_tokens=True)


def content(reply):
    return reply.json["choices"][0]["message"]["content"]


@pytest.mark.parametrize("most", [20, None])
def test_conversations_in_a_batch_get_the_replies_that_they_get_alone(language_model, most):
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    requests = [as_request({"messages": chat, "max_tokens": most}) for chat in chats]
    replies = language_model.together(requests)
    expected = [own_reply(language_model, chat, most or 96) for chat in chats]
    assert list(map(content, replies)) == expected and len(set(expected)) == 3
    assert replies[0].json["usage"]["total_tokens"] == (39 + most if most else 96)
    assert replies[0].json["choices"][0]["finish_reason"] == "length"


def test_a_stream_spells_the_same_reply_and_holds_back_a_stop(language_model):
    whole = own_reply(language_model, MESSAGES, 40)
    for stop in (None, whole[5:8]):
        request = {"messages": MESSAGES, "max_tokens": 40, "stop": stop}
        *events, last = language_model.post(request | {"stream": True}).events
        choices = [json.loads(event)["choices"][0] for event in events]
        expected = whole.partition(stop)[0] if stop else whole
        assert "".join(each["delta"]["content"] for each in choices) == expected
        assert content(language_model.post(request)) == expected
        assert (choices[-1]["finish_reason"], last) == ("stop" if stop else "length", "[DONE]")
        assert len(choices) > 1


def test_a_template_gets_its_own_arguments_and_a_calls_as_an_object(language_model, monkeypatch):
    template = "{{ mood }} {{ messages[0].tool_calls[0].function.arguments.city }}"
    monkeypatch.setattr(language_model.predictor.tokenizer, "chat_template", template)
    call = {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    request = {"messages": messages, "chat_template_kwargs": {"mood": "calm"}, "max_tokens": 1}
    assert language_model.post(request).json["usage"]["prompt_tokens"] == len("calm Oslo")


def test_a_lone_adapter_is_merged_into_its_base(language_model, tmp_path):
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(language_model.setup.folder)
    config = peft.LoraConfig(init_lora_weights=False, lora_alpha=64, fan_in_fan_out=True)
    tuned, tokenizer = peft.get_peft_model(base, config).eval(), language_model.predictor.tokenizer
    tuned.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    inputs = tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_tensors="pt"
    )
    written = tuned.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
    reply = content(Loaded(load, tmp_path).post({"messages": MESSAGES, "max_tokens": 20}))
    assert reply == tokenizer.decode(written, skip_special_tokens=True)
    assert reply != own_reply(language_model, MESSAGES, 20)


def test_a_seed_repeats_a_sample(language_model):
    requests = [as_request({"messages": MESSAGES, "temperature": 2, "seed": s}) for s in (1, 2, 1)]
    first, other, again = map(content, language_model.together(requests))
    assert first == again != other


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"messages": []}, "is empty"),
        ({"messages": ["hello"]}, "Message 1: expected a role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "expected text"),
        ({"messages": [{"role": "tool", "content": "3"}]}, "no tools"),
        ({"messages": [{"role": "user", "content": "a" * 99}]}, "takes 1 to 95"),
        ({"max_tokens": 0}, "expected 1 to"),
        ({"temperature": -1}, "expected 0.0 to"),
        ({"n": 2}, "not supported"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "may not have"),
        ({"stop": [3]}, "'stop'"),
        ({"temprature": 1}, "Did you mean 'temperature'?"),
    ],
)
def test_a_bad_chat_is_refused(language_model, changes, words):
    status, message = language_model.post({"messages": MESSAGES} | changes).error
    assert status == 400 and words in message


def test_the_server_continues_a_text_whole_and_as_a_stream(language_model):
    request = {"inputs": "the cat", "parameters": {"max_new_tokens": 12}}
    server = Served(language_model.setup.folder.parent)
    try:
        whole, streamed = server.ready().post(request), server.post(request | {"stream": True})
    finally:
        server.end()
    assert whole.json == language_model.post(request).json
    assert streamed.headers["Content-Type"] == "text/event-stream"
    events = list(map(json.loads, streamed.events))
    text = "".join(event["token"]["text"] for event in events)
    assert text and text == events[-1]["generated_text"]
    assert whole.json == [{"generated_text": "the cat" + text}]
