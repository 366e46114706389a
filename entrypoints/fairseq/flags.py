"""Turns hyperparameters into fairseq's arguments, and fits those to the job's hardware."""

import argparse
import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from fairseq import options, utils
from fairseq.dataclass.configs import CommonConfig
from fairseq.dataclass.initialize import add_defaults
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.optim import adam
from fairseq.tasks import TASK_REGISTRY
from fairseq.tasks.translation import TranslationTask

from trainshed.contract.errors import JobError, bad_value
from trainshed.contract.values import boolean, names
from trainshed.dispatch.declaration import option_name

from ..shared.precision import half_precision
from ..shared.run import Run
from . import flag_policy as policy
from . import original_job
from .corpus import find_named
from .flag_checks import Flag, check_values, current_flags, given_flags

_MODEL_GROUP = "Model-specific configuration"
_GROUPS_BESIDE_TRAINING = ("positional arguments", "distributed_training", "Generation")
_PRECISION_FLAGS = {"fp16", "bf16", "amp", "memory_efficient_fp16", "memory_efficient_bf16"}
_KINDS = {
    **dict.fromkeys(("lr", "update_freq"), "numbers"),
    **dict.fromkeys(("max_tokens_valid", "batch_size_valid", "decoder_output_dim"), "int"),
}
"""Where the parser does not say."""


@dataclass(frozen=True)
class Flags:
    args: argparse.Namespace
    given: frozenset[str]
    """The attributes of `args` that the job set, even if to their defaults."""
    architecture: Mapping[str, Any]
    """The options that make the model what it is."""
    choices: Mapping[str, Any]
    """Those that shape its weights."""


def parse_flags(run: Run, data: Path) -> Flags:
    flags = given_flags(run.options)
    if "user-dir" in flags:
        flags["user-dir"] = str(find_named("user-dir", flags["user-dir"], [*run.channels.values()]))
        utils.import_user_module(argparse.Namespace(user_dir=flags["user-dir"]))
    # The architecture, optimizer and so on each bring more flags, so they are parsed first.
    parser = new_parser()
    check_values(run.options, flags, describe(parser))
    first = [str(data)]
    for name, action in _actions(parser).items():
        if name in flags and (action.choices or name == "use-bmuf"):
            first += _argument(run, name, flags[name], action)
    chosen, _ = options.parse_args_and_arch(parser, first, parse_known=True)
    if not issubclass(TASK_REGISTRY[chosen.task], TranslationTask):
        raise bad_value("task", chosen.task, "a translation task")

    actions = _actions(parser)
    for name, reason in original_job.NOT_APPLICABLE.items():
        if name not in actions:
            run.say_not_needed([name], reason)
    flags = current_flags(run.options, flags, describe(parser))
    arguments = [str(data)]
    for name, text in flags.items():
        action = actions[name]
        words = _argument(run, name, text, action)
        if action.dest not in policy.NOT_NEEDED:
            arguments += words
        elif words and text != str(action.default):
            run.say_not_needed([name], policy.NOT_NEEDED[action.dest])
    args = options.parse_args_and_arch(new_parser(), arguments)
    given = frozenset(actions[name].dest for name in flags)
    original_job.settle_floor(args, run.options.passed_on, "stop_min_lr" in given)
    return Flags(args, given, _architecture(parser, args), _choices(parser, args))


def to_configuration(run: Run, flags: Flags) -> Any:
    try:
        return _convert(vars(flags.args))
    except Exception as error:
        # The parser leaves some values as text, and what then rejects one does not say which.
        for name in sorted(flags.given):
            if isinstance(text := getattr(flags.args, name, None), str):
                with contextlib.suppress(Exception):
                    _convert({key: value for key, value in vars(flags.args).items() if key != name})
                    break
        else:
            raise
        key = _as_written(run, option_name(name))
        raise JobError(f"Hyperparameter {key!r}: fairseq cannot use {text!r}.\n{error}") from None


def _convert(values: Mapping[str, Any]) -> Any:
    cfg = convert_namespace_to_omegaconf(argparse.Namespace(**values))
    add_defaults(cfg)
    return cfg


def new_parser() -> argparse.ArgumentParser:
    def refuse(message: str) -> NoReturn:
        raise JobError(f"fairseq refuses the hyperparameters: {message}.")

    parser: Any = options.get_training_parser()
    options.add_generation_args(parser)
    parser.error = refuse
    return parser  # type: ignore[no-any-return]


def _actions(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    by_flag = parser._option_string_actions.items()
    return {option_name(flag): action for flag, action in by_flag if action.dest != "help"}


def describe(parser: argparse.ArgumentParser) -> dict[str, Flag]:
    described = {}
    for name, action in _actions(parser).items():
        if action.nargs is not None:
            kind = {0: "switch", "?": "optional"}.get(action.nargs, "text")
        elif action.type in (int, float):
            kind = "int" if action.type is int else "float"
        else:
            kind = _KINDS.get(action.dest, "text")
        choices = sorted(map(str, action.choices or ())) if action.nargs in (None, "?") else []
        default = str(action.default) if action.dest in policy.REFUSED else ""
        described[name] = Flag(action.dest, kind, choices, default)
    return described


def _argument(run: Run, name: str, text: str, action: argparse.Action) -> list[str]:
    flag = max(action.option_strings, key=len)
    if action.nargs == 0:
        # A switch that is on by default, like --left-pad-source, turns its namesake off.
        is_inverted = action.const is False and option_name(action.dest) == name
        return [flag] if boolean(text) != is_inverted else []
    if text.lower() in ("true", "false"):
        if action.nargs == "?":
            return [flag] if boolean(text) else []
        text = text.capitalize()  # Some flags evaluate their value as Python.
    if action.nargs in ("+", "*"):
        return [flag, *names(text)]
    if callable(action.type):
        try:
            action.type(text)
        except Exception:  # The types are fairseq's own functions, some of which call eval.
            raise bad_value(_as_written(run, name), text, f"a value for: {action.help}") from None
    return [f"{flag}={text}"]


def _architecture(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dict[str, Any]:
    """Regularisation may change between the runs of one model, and so may where it began."""
    group = next(group for group in parser._action_groups if group.title == _MODEL_GROUP)
    changeable = ("drop", "activations", "path", "wrap")
    return {
        option_name(action.dest): value
        for action in group._group_actions
        if not any(word in action.dest for word in changeable)
        and isinstance(value := getattr(args, action.dest, None), str | int | float)
    }


def _choices(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dict[str, Any]:
    """Defaults too, so that to spell one out is no change."""
    groups = [each for each in parser._action_groups if each.title not in _GROUPS_BESIDE_TRAINING]
    dests = {action.dest for group in groups for action in group._group_actions}
    # The common flags are about logs and hardware, but for the seed.
    dests -= {*CommonConfig.__dataclass_fields__, *policy.NOT_NEEDED} - {"seed"}
    choices = {
        option_name(name): getattr(args, name, None)
        for name in sorted(dests)
        if not policy.LEAVE_THE_RESULT.fullmatch(name)
    }
    choices["batch-size beside max-tokens"] = args.batch_size if args.max_tokens else None
    choices["course of update-freq"] = [each / args.update_freq[-1] for each in args.update_freq]
    return dict(json.loads(json.dumps(choices, default=str)))  # A plug-in's may be any object.


def _as_written(run: Run, name: str) -> str:
    return run.options.spelling.get(name, name)


class FusedAdam(torch.optim.AdamW):  # type: ignore[misc]
    """fairseq's Adam is AdamW, one tensor at a time. Its own fused version needs apex."""

    supports_flat_params = True

    def __init__(self, parameters: Any, **config: Any) -> None:
        super().__init__(parameters, fused=True, **config)


def fit_to_hardware(run: Run, flags: Flags) -> None:
    args = flags.args
    args.distributed_world_size = run.world_size
    args.distributed_rank = run.rank
    args.device_id = run.local_rank
    args.tpu = False  # fairseq's parser takes bf16 to mean a TPU.
    has_gpu = torch.cuda.is_available()
    if args.cpu and has_gpu and original_job.is_from_2018(run.options.passed_on):
        run.say_not_needed(["cpu"], "in 2018 it did not apply to training")
        args.cpu = False
    args.cpu = args.cpu or not has_gpu
    if args.cpu:
        _fit_to_cpu(run, flags)
    else:
        _fit_to_gpu(flags)
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 or args.amp else "fp32"
    run.say(f"Training on {'CPU' if args.cpu else 'GPU'} in {precision}.")


def _fit_to_cpu(run: Run, flags: Flags) -> None:
    args = flags.args
    if args.fp16 or args.amp:
        run.say("Hyperparameters 'fp16' and 'amp' need a GPU, so they are off.")
        args.fp16 = args.memory_efficient_fp16 = args.amp = False
    if "distributed_backend" in flags.given and args.distributed_backend != "gloo":
        run.say("Hyperparameter 'distributed-backend' needs a GPU, so gloo is used.")


def _fit_to_gpu(flags: Flags) -> None:
    args = flags.args
    if not _PRECISION_FLAGS & flags.given:
        args.bf16 = half_precision(torch.cuda.get_device_capability(0)) == "bf16"
        args.fp16 = not args.bf16
    # Those two keep half-precision weights beside full-precision state, which torch's cannot.
    keeps_mixed_state = args.memory_efficient_fp16 or args.memory_efficient_bf16
    if args.optimizer == "adam" and not args.use_old_adam and not keeps_mixed_state:
        adam.Adam = FusedAdam
