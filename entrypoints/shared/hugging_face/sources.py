"""Finds a pretrained model: in a channel, in a folder, or on the Hub."""

from collections.abc import Sequence
from pathlib import Path

from trainshed.contract.errors import JobError, suggest

from ..channels import Search, unpack_if_packed, visible_entries, wrappers
from ..hub import SMALL_FILES, download
from ..run import Run
from .options import MODEL_CHANNEL, Arguments

MODEL_SEARCH = Search(
    MODEL_CHANNEL.name,
    lambda file: file.name == "config.json",
    "a model's config.json with its weights and tokenizer, or a model.tar.gz of them",
)
MODEL_ADVICE = "put the model's files in a channel named model_name_or_path"


def check_model(run: Run, args: Arguments) -> None:
    if MODEL_CHANNEL.name in run.channels:
        MODEL_SEARCH.locate(run)
    elif not (args.model_name_or_path or args.config_name):
        raise JobError(
            "There is no model to start from. Give the hyperparameter model_name_or_path a Hub "
            "id, or add a channel of that name."
        )


def find_weights(run: Run, args: Arguments) -> Path | None:
    """Nothing, if the model is to be trained from scratch."""
    if MODEL_CHANNEL.name in run.channels:
        if args.model_name_or_path:
            run.say(f"The channel model_name_or_path takes the place of {args.model_name_or_path}.")
        return MODEL_SEARCH.open(run)
    if not args.model_name_or_path:
        return None
    folder = find(run, args, "model_name_or_path", (*SMALL_FILES, "model*.safetensors"))
    if not any(folder.glob("*.safetensors")):
        folder = find(run, args, "model_name_or_path", ("pytorch_model*.bin",))
    return folder


def find(run: Run, args: Arguments, key: str, patterns: Sequence[str] = SMALL_FILES) -> Path:
    name: str = getattr(args, key)
    for path in (Path(name), *(folder / name for folder in run.channels.values())):
        if path.exists():
            content = unpack_if_packed(run, key, path)
            return path if content == path else wrappers(content)[-1]
    if name.startswith(("/", ".")):
        raise JobError(f"Hyperparameter {key!r}: there is no {name}.")
    try:
        return download(
            run, name, patterns, MODEL_ADVICE, revision=args.model_revision, **hub_access(args)
        )
    except JobError as error:
        local = (entry for folder in run.channels.values() for entry in visible_entries(folder))
        meant = suggest(name, [entry.name for entry in local if entry.is_dir()])
        raise JobError(f"{error}{meant}") from None


def hub_access(args: Arguments) -> dict[str, str | None]:
    return {"cache_dir": args.cache_dir, "token": args.token}
