"""A first job file for someone's script, from what it imports and parses."""

import math
import re
from pathlib import Path
from typing import Any

import yaml

from ...contract.code import find_entry
from ...contract.errors import JobError
from ...contract.hyperparameters import Hyperparameters
from ...contract.imports import reachable_sources
from ...contract.layout import Layout
from ...contract.secrets import find_secrets
from .scripts import Option, options_in, parse

_LIGHTNING_TRAINER = r"(?s)^\s*(import|from) (pytorch_)?lightning\b.*Trainer\("
_DISTRIBUTIONS = (
    ("mpi", r"^\s*(import|from) (horovod|mpi4py)"),
    ("dataparallel", r"^\s*(import|from) smdistributed\.dataparallel"),
    ("mirrored", r"MultiWorkerMirroredStrategy\("),
    ("parameter_server", r"ParameterServerStrategy\("),
    # These start their own processes, or work out their own ranks.
    ("none", r"""\b(mp|multiprocessing)\.spawn\(|environ\[["']RANK["']\] *=[^=]|SM_HOSTS"""),
    ("torch", r"init_process_group\(|init_device_mesh\(|Accelerator\(|Fabric\(|LightningCLI\("),
    ("torch", r"(?s)^\s*(import|from) (transformers|trl)\b.*Trainer\("),
    ("torch", _LIGHTNING_TRAINER),
)
"""The first that the code matches."""
_OUTPUT_FOLDER = re.compile(r"(out(put)?|save|export)[-_](dir|folder)")
_OUTPUT_FILE = re.compile(r"(out(put)?|save)([-_](path|file))?")
_MODEL_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".keras", ".h5", ".pkl")
_CHECKPOINT_FOLDER = re.compile(r"(checkpoints?|ckpt)[-_](dir|folder)")
_DATA_FOLDER = re.compile(r"(data|dataset|train|train[-_]data)([-_](dir|folder|path|root))?")
_COMMENTS = {
    "hosts": "# hosts: 2  # for several machines, which the script must join by a distribution",
    "settings": "# For trainshed itself: the form in which the script gets its hyperparameters.",
    "sagemaker": "# For `trainshed submit`.",
}
_CHANNEL_VARIABLE = re.compile(r"\bSM_CHANNEL_([A-Z][A-Z0-9_]*)\b")
_WORD = re.compile(r"[A-Za-z_./][\w./+-]*")
_LITERALS = ("true", "false", "null", "nan", "infinity")
_TRAINING_ARGUMENTS = {
    "learning_rate": 5e-5,
    "num_train_epochs": 3,
    "per_device_train_batch_size": 8,
}


class Draft:
    def __init__(self, folder: Path, script: str, code: str) -> None:
        self.notes: list[str] = []
        """What the user must still see to."""
        self._folder, self._script, self._code = folder, script, code
        self._hyperparameters: list[str] = []
        self._channels: list[str] = []
        self._settings: dict[str, Any] = {}

    @property
    def text(self) -> str:
        name = re.sub("[^A-Za-z0-9]+", "-", self._folder.resolve().name)[:40].strip("-")
        distribution = next(
            (kind for kind, sign in _DISTRIBUTIONS if re.search(sign, self._code, re.M)), "none"
        )
        sections = {
            "channels": self._channels,
            "hyperparameters": self._hyperparameters,
            "settings": [_line(key, value) for key, value in self._settings.items()],
            "sagemaker": ["instance_type: ml.m5.xlarge"],
        }
        lines = [_line("name", name or "job"), _line("script", self._script)]
        lines += [f"distribution: {distribution}", _COMMENTS["hosts"]]
        for section, entries in sections.items():
            if entries:
                lines += [_COMMENTS[section]] if section in _COMMENTS else []
                lines += [f"{section}:", *(f"  {entry}" for entry in entries)]
        return "\n".join(lines) + "\n"

    def add_channels(self) -> None:
        for name in dict.fromkeys(map(str.lower, _CHANNEL_VARIABLE.findall(self._code))):
            places = [name, f"data/{name}", *(["data"] if name.startswith("train") else [])]
            if place := next((each for each in places if (self._folder / each).is_dir()), None):
                self._channels.append(_line(name, place))
            else:
                self._channels.append(f"# {name}: FOLDER or s3://BUCKET/PREFIX/")
                self.notes.append(f"the script reads the channel {name}. Give it in the job file.")

    def add_options(self, options: list[Option]) -> None:
        if re.search(r"@hydra\.main\b", self._code):
            self._settings["argument_style"] = "hydra"
        elif options:
            self._settings["argument_style"] = "argparse"
        if "LightningCLI(" in self._code and not re.search(r"run *= *False", self._code):
            self._settings["arguments"] = ["fit"]
        options = options + self._trainers_own(options)
        keeps_model = "SM_MODEL_DIR" in self._code or str(Layout().model) in self._code
        output = {} if keeps_model else _output_option(options)
        for option in options:
            if option.name in output:
                self._hyperparameters.append(_line(option.name, str(output[option.name])))
            else:
                self._add(option)
        if not (keeps_model or output):
            model, advice = Layout().model, "See that the script saves it there."
            if likely := [each.name for each in options if _OUTPUT_FILE.fullmatch(each.name)]:
                advice = f"If `{likely[0]}` is the model's folder, set `{likely[0]}: {model}`."
            self.notes.append(
                "a job keeps as its model only what is in the folder SM_MODEL_DIR, which is "
                f"{model}. {advice}"
            )

    def _trainers_own(self, options: list[Option]) -> list[Option]:
        """These are declared in transformers, and not in the script."""
        parsers = r"(HfArgumentParser|TrlParser)\("
        if not re.search(rf"(?s){parsers}.{{0,200}}(TrainingArguments|Config)", self._code):
            return []
        own = [Option("output_dir", "value", None, False, False)]
        if ".do_train" in self._code:
            own.append(Option("do_train", "value", True, False, True))
        own += [
            Option(name, "value", value, False, False)
            for name, value in _TRAINING_ARGUMENTS.items()
        ]
        return [each for each in own if each.name not in {option.name for option in options}]

    def _add(self, option: Option) -> None:
        name, default, layout = option.name, option.default, Layout()
        if option.reads_sagemaker:
            return
        if option.kind == "positional":
            if option.is_required:
                self.notes.append(f"the script needs {name}. Give it in settings.arguments.")
        elif option.kind == "switch":
            self._settings.setdefault("bare_flags", []).append(name)
            self._hyperparameters.append("# " * (not option.takes_its_default) + _line(name, False))
        elif _CHECKPOINT_FOLDER.fullmatch(name) and default is not None:
            self._hyperparameters.append(_line(name, str(layout.checkpoints)))
        elif _DATA_FOLDER.fullmatch(name) and self._is_own_folder(default):
            self._channels.append(_line(name, default))
            self._hyperparameters.append(_line(name, str(layout.data / name)))
        elif option.is_required:
            self._hyperparameters.append(f"# {_line(name, 'REQUIRED')}")
            self.notes.append(f"the script needs {name}. Give it under hyperparameters.")
        elif option.takes_its_default and _can_be_copied(name, default):
            self._hyperparameters.append(_line(name, default))
            if _DATA_FOLDER.fullmatch(name) and (self._folder / str(default)).is_file():
                self.notes.append(
                    f"{default} travels with the code, unless git ignores it. If it is large or "
                    "ignored, give it under channels."
                )
        else:
            shown = default if _can_be_copied(name, default) else None
            self._hyperparameters.append(f"# {_line(name, shown)}".removesuffix(" null"))

    def _is_own_folder(self, default: Any) -> bool:
        """One that holds code, or lies elsewhere, is not for this command to make a channel of."""
        if not (isinstance(default, str) and _WORD.fullmatch(default)):
            return False
        path = (self._folder / default).resolve()
        is_inside = self._folder.resolve() in path.parents
        return is_inside and path.is_dir() and not any(path.glob("*.py"))


def draft_job(folder: Path, script: str) -> Draft:
    try:
        entry = find_entry(folder, script)
    except JobError as error:
        raise JobError(str(error).removeprefix("sagemaker_program: ")) from None
    options = options_in(parse(folder / entry.name)) if entry.kind == "file" else []
    code = "\n".join(reachable_sources(entry))
    draft = Draft(folder, script, code)
    draft.add_channels()
    draft.add_options(options)
    if re.search(_LIGHTNING_TRAINER, code, re.M) and "num_nodes" not in code:
        draft.notes.append(
            'for several hosts, give the Trainer num_nodes=int(os.environ["SM_HOST_COUNT"]).'
        )
    if ".backward(" in code and not re.search(r"Trainer\(|resum", code):
        draft.notes.append(
            "to keep its work when it is stopped, a torch loop needs trainshed.resumable.epochs."
        )
    if (folder / "requirements.txt").is_file():
        draft.notes.append("each start installs requirements.txt. `trainshed build` does it once.")
    return draft


def _output_option(options: list[Option]) -> dict[str, Path]:
    """The one that says where the model is saved, if any, with the place that a job keeps."""
    folder, named = Layout().model, [each for each in options if each.kind == "value"]
    for option in named:
        if _OUTPUT_FOLDER.fullmatch(option.name):
            return {option.name: folder}
    for option in named:
        if _OUTPUT_FILE.fullmatch(option.name) and str(option.default).endswith(_MODEL_SUFFIXES):
            return {option.name: folder / Path(option.default).name}
    # Last, since this may as well be where the script finds a pretrained model.
    return {each.name: folder for each in named if each.name in ("model_dir", "model-dir")}


def _can_be_copied(name: str, value: Any) -> bool:
    """Text that looks like JSON would be decoded on its way, and no secret belongs in a job."""
    if isinstance(value, str):
        is_word = _WORD.fullmatch(value) and value.lower() not in _LITERALS
        secrets = find_secrets(Hyperparameters({name: value}), {})
        return bool(is_word) and secrets.text(value) == value
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def _line(key: str, value: Any) -> str:
    text = yaml.safe_dump([{key: value}], default_flow_style=True, width=10**6, allow_unicode=True)
    return text.strip().removeprefix("[{").removesuffix("}]")
