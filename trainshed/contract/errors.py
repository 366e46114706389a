"""The one kind of error that users are meant to read."""

from collections.abc import Iterable


class JobError(Exception):
    """The job cannot run as given. The first line names the file or key at fault.

    The keywords say which of the job's values that is, so that the client can show its line.
    """

    def __init__(
        self, message: str = "", *, hyperparameter: str = "", channel: str = "", variable: str = ""
    ) -> None:
        super().__init__(message)
        self.hyperparameter = hyperparameter
        self.channel = channel
        self.variable = variable


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped word, or nothing."""
    import difflib  # Not on the start path: only a failing job gets here.

    nearest = difflib.get_close_matches(word[:200].lower(), list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def bad_value(key: str, text: str, expected: str) -> JobError:
    problem = f"Hyperparameter {key!r}: expected {expected}, but got {text!r}."
    return JobError(problem, hyperparameter=key)
