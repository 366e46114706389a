"""Finds the built-in models, and decides which one a job asks for."""

import importlib
from pathlib import Path

from ..contract.errors import JobError, suggest
from ..contract.job import Job
from .declaration import Model, option_name

_PACKAGE = "trainshed_models"


def built_in_models() -> dict[str, Model]:
    """Each model by its module: every folder of trainshed_models that holds a declaration."""
    modules = [
        f"{_PACKAGE}.{declaration.parent.name}"
        for root in importlib.import_module(_PACKAGE).__path__
        for declaration in sorted(Path(root).glob("*/declaration.py"))
    ]
    return {module: importlib.import_module(f"{module}.declaration").MODEL for module in modules}


def choose_model(job: Job) -> tuple[str, Model]:
    """The model that the job names, or else the only one whose hyperparameters it has."""
    models = built_in_models()
    names = [model.name for model in models.values()]
    choices = (
        f"Set trainshed_model (`model` in a job file) to one of: {', '.join(names)}.\n"
        "To run your own script, set sagemaker_program (`script` in a job file)."
    )
    if wanted := job.settings.model:
        for module, model in models.items():
            if model.name == option_name(wanted).lower():
                return module, model
        raise JobError(
            f"trainshed_model: there is no model {wanted!r}.{suggest(wanted, names)}\n{choices}",
            hyperparameter="trainshed_model",
        )
    sent = job.hyperparameters
    given = {option_name(key): sent.text(key) or "" for key in sent.user_keys}
    matches = [(module, model) for module, model in models.items() if model.recognises(given)]
    if len(matches) == 1:
        return matches[0]
    fit = " and ".join(model.name for _, model in matches) or "no built-in model"
    raise JobError(f"trainshed_model is not set, and the hyperparameters fit {fit}.\n{choices}")
