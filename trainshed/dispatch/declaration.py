"""What a built-in model says about itself, without importing any framework.

The dispatcher and the checkpoints handle any model's options by name, as `Option` and `Options`.
A model's own code reads them from a frozen dataclass, whose fields are declared with `option`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from ..contract.channels import Channel
from ..contract.errors import JobError, bad_value, suggest

T = TypeVar("T")
Default = TypeVar("Default")
GIB = 2**30


class Option(NamedTuple):
    name: str
    parse: Callable[[str], Any]
    default: Any
    help: str
    older_names: tuple[str, ...] = ()


def option(
    parse: Callable[[str], T],
    default: Default,
    help: str,
    *,
    older_names: tuple[str, ...] = (),
    shapes_result: bool = False,
) -> T | Default:
    """A dataclass's field. mypy holds the parser and the default to the field's type."""
    about = {"parse": parse, "help": help, "older_names": older_names, "result": shapes_result}
    return field(default=default, metadata=about)


def options_of(kind: type) -> tuple[Option, ...]:
    """A dataclass's fields as `Model.options`: its own, and then those that it inherits."""
    inherited = {name for base in kind.__mro__[1:] for name in vars(base)}
    options = []
    for each in sorted(fields(kind), key=lambda each: each.name in inherited):
        name, about = option_name(each.name), each.metadata
        options.append(
            Option(name, about["parse"], each.default, about["help"], about["older_names"])
        )
    return tuple(options)


def result_options_of(kind: type) -> tuple[str, ...]:
    """The fields that have `shapes_result`, as `Model.result_options`."""
    return tuple(option_name(each.name) for each in fields(kind) if each.metadata["result"])


class Export(NamedTuple):
    """How `serve` knows a model's export, which the model's serving.py then loads."""

    is_in: Callable[[Path], bool]
    framework: str


class ChannelUse(NamedTuple):
    name: str
    help: str
    required: bool = True
    takes_shards: bool = False


class Options(NamedTuple):
    model: str
    own: Mapping[str, Any]
    """The value of every declared option."""
    passed_on: Mapping[str, str]
    """The other hyperparameters, which are the framework's, for `Model.check` to judge."""
    spelling: Mapping[str, str]
    """Each given option's name as the user wrote it."""

    def read(self, kind: type[T]) -> T:
        """As the dataclass that declares them."""
        names = [each.name for each in fields(cast(type, kind))]
        return kind(**{name: self.own[option_name(name)] for name in names})

    def parse(self, name: str, parse: Callable[[str], T]) -> T:
        """The value of an option that is passed on."""
        text = self.passed_on[name]
        try:
            return parse(text)
        except ValueError as expected:
            raise bad_value(self.spelling[name], text, str(expected)) from None

    def unknown(self, name: str, framework_names: Iterable[str] = ()) -> JobError:
        nearest = suggest(name, [*self.own, *framework_names])
        return self.refusal(name, f" is not an option of the {self.model} model.{nearest}")

    def refusal(self, name: str, problem: str) -> JobError:
        """`problem` follows the name, as the user wrote it."""
        key = self.spelling.get(name, name)
        return JobError(f"Hyperparameter {key!r}{problem}", hyperparameter=key)


class MemoryEstimate(NamedTuple):
    parts: Mapping[str, float]
    """The bytes that each GPU needs, by what they hold."""
    basis: str
    remedies: str

    def describe(self) -> str:
        parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in self.parts.items())
        total = sum(self.parts.values()) / GIB
        return f"Each GPU needs about {total:.1f} GiB, for {self.basis}: {parts}."

    def warning(self, gpu_bytes: int) -> str | None:
        if sum(self.parts.values()) <= gpu_bytes:
            return None
        return (
            f"The job is unlikely to fit in GPUs of {gpu_bytes / GIB:.0f} GiB. "
            f"Try {self.remedies}, or larger GPUs."
        )


MemoryEstimator = Callable[[Options, int, Mapping[str, Path]], MemoryEstimate | None]
"""Given the options, the world size and the channels that `plan` has at hand."""


@dataclass(frozen=True)
class Model:
    name: str
    framework: str
    engine: str
    channels: tuple[ChannelUse, ...]
    options: tuple[Option, ...]
    metrics: Mapping[str, str]
    """SageMaker's metric definitions: a name, and a regex over the log."""
    telltale_keys: frozenset[str]
    """A job that names no model or script, but has all these hyperparameters, is this model's."""
    telltale_values: Mapping[str, Callable[[str], Any]] = field(default_factory=dict)
    """Where models share such a key, a parser that takes only this model's values."""
    result_options: tuple[str, ...] = ()
    """Those that shape the weights. Checkpoints record their values, so none may be a secret."""
    passes_on_options: bool = False
    world_size_option: str | None = None
    processes_option: str | None = None
    """An option that gives the processes on each host, as the one above gives those on all."""
    check: Callable[[Options, int], None] | None = None
    """Given the options and the world size, it refuses those that do not fit together, and
    those passed on that the framework would. `plan`, `submit` and `train` all call it."""
    export: Export | None = None
    estimate_memory: MemoryEstimator | None = None

    def recognises(self, given: Mapping[str, str]) -> bool:
        """`given` has the hyperparameters' texts, by their option names."""
        try:
            for name, parse in self.telltale_values.items():
                parse(given.get(name, ""))
        except ValueError:
            return False
        return self.telltale_keys <= given.keys()

    def parse_options(self, given: Iterable[tuple[str, str]]) -> Options:
        texts: dict[str, str] = {}
        spelling: dict[str, str] = {}
        renamed = {old: each.name for each in self.options for old in each.older_names}
        for key, text in given:
            name = renamed.get(option_name(key), option_name(key))
            if texts.setdefault(name, text) != text:
                problem = f"Hyperparameters {spelling[name]!r} and {key!r} disagree."
                raise JobError(problem, hyperparameter=key)
            spelling[name] = key
        own = {each.name: each.default for each in self.options}
        for each in self.options:
            if each.name in texts:
                text = texts.pop(each.name)
                try:
                    own[each.name] = each.parse(text)
                except ValueError as expected:
                    raise bad_value(spelling[each.name], text, str(expected)) from None
        options = Options(self.name, own, texts, spelling)
        if texts and not self.passes_on_options:
            raise options.unknown(next(iter(texts)))
        return options

    def check_channels(self, channels: Mapping[str, Channel]) -> None:
        for use in self.channels:
            channel = channels.get(use.name)
            if channel is None:
                if use.required:
                    raise JobError(
                        f"Channel {use.name!r} is missing; the job has "
                        f"{', '.join(map(repr, channels)) or 'no channels'}.\n{use.help}",
                        channel=use.name,
                    )
            elif channel.is_pipe:
                raise JobError(
                    f"Channel {use.name!r} is in Pipe mode, which the {self.name} model cannot "
                    "read. Use File or FastFile mode.",
                    channel=use.name,
                )
            elif channel.is_sharded and not use.takes_shards:
                raise JobError(
                    f"Channel {use.name!r} is ShardedByS3Key, but every host needs all of its "
                    "files. Use FullyReplicated (`sharded: false` in a job file): the ranks divide "
                    "the work themselves.",
                    channel=use.name,
                )


def option_name(key: str) -> str:
    return key.strip().lstrip("-").replace("_", "-")
