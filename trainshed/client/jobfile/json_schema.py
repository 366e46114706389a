"""The job file as a JSON Schema, for editors: its keys, the settings and each model's options."""

import dataclasses
from typing import Any

from ...contract.settings import Settings
from ...dispatch.catalog import built_in_models
from ...dispatch.declaration import Model
from .schema import JobSpec


def json_schema() -> dict[str, Any]:
    schema = JobSpec.model_json_schema()
    models = built_in_models().values()
    keys = schema["properties"]
    keys["model"]["examples"] = [model.name for model in models]
    keys["settings"]["properties"] = {
        name: _with_default({}, default) for name, default in dataclasses.asdict(Settings()).items()
    }
    for section in ("hyperparameters", "channels", "settings", "environment"):
        keys[section]["type"] = ["object", "null"]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "trainshed job",
        "allOf": [_for_model(model) for model in models],
    }


def _for_model(model: Model) -> dict[str, Any]:
    """It only offers names, since an option has several spellings and some are the framework's."""
    options = {
        each.name: _with_default({"description": each.help}, each.default) for each in model.options
    }
    channels = {each.name: {"description": each.help} for each in model.channels}
    sections = {"hyperparameters": {"properties": options}, "channels": {"properties": channels}}
    return {
        "if": {"properties": {"model": {"const": model.name}}, "required": ["model"]},
        "then": {"properties": sections},
    }


def _with_default(schema: dict[str, Any], default: object) -> dict[str, Any]:
    return schema | ({"default": default} if isinstance(default, str | int | float) else {})
