"""Downloads from the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path

from trainshed.contract.errors import JobError

from .run import Run

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja")


def download(
    run: Run, name: str, patterns: Sequence[str], advice: str, **where: str | None
) -> Path:
    """`advice` says what to do instead where there is no network."""
    from huggingface_hub import snapshot_download

    wanted = {"allow_patterns": list(patterns), "ignore_patterns": ["onnx/*", "coreml/*"]}
    try:
        with run.one_at_a_time("hub"):
            return Path(snapshot_download(name, **wanted, **where))
    except Exception as error:  # The Hub's and its HTTP library's errors have no common base.
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise JobError(
            f"{name} could not be fetched from the Hugging Face Hub: {cause}\n"
            f"Check the name, and the token if it is private. Under network isolation, {advice}."
        ) from None
