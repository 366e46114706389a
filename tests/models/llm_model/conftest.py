import pytest
from make_chats import conversations

from support.language_models import small_tokenizer, write_model, write_rows


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """Its feed-forward layers are large enough for oneDNN, on the processors that use that."""
    return write_model(tmp_path_factory.mktemp("base"), small_tokenizer(), intermediate_size=4096)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Conversations and preferences whose answers differ widely in length."""
    chats, pairs = [], []
    for number, row in enumerate(list(conversations())[:44]):
        question, answer = row["messages"]
        longer = answer | {"content": answer["content"] + " Thank you." * (number % 7) * 2}
        chats.append({"messages": [question, longer, question, answer][: 2 + number % 3 // 2 * 2]})
        pairs.append(
            {"prompt": [question], "chosen": [longer], "rejected": [answer | {"content": "No."}]}
        )
    folders = {"sft": tmp_path_factory.mktemp("sft"), "dpo": tmp_path_factory.mktemp("dpo")}
    for folder, rows in zip(folders.values(), (chats, pairs), strict=True):
        write_rows(folder / "train.jsonl", rows[:39])
        write_rows(folder / "validation.jsonl", rows[39:])
    return folders
