"""Everything that a host is told about its job."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .channels import Channel, parse_channels
from .cluster import Cluster, parse_cluster, parse_hosts
from .config_files import read_object
from .errors import JobError
from .hyperparameters import Hyperparameters, read_hyperparameters
from .layout import Layout
from .secrets import Masker, find_secrets
from .settings import Settings, read_settings


class Job(NamedTuple):
    layout: Layout
    cluster: Cluster
    hyperparameters: Hyperparameters
    channels: Mapping[str, Channel]
    settings: Settings
    checkpoints: Path
    environment: Mapping[str, str]
    driver_distribution: Mapping[str, Any] = {}
    """What SDK v3 says in its own channel, which is all that its tuner sends."""
    requirements: str | None = None
    """The requirements file that SDK v3 names there."""
    keeps_checkpoints: bool = False
    """Whether the request has a CheckpointConfig. SageMaker makes the folder only then."""

    @property
    def script(self) -> str | None:
        """The user's entry point, unless a built-in model is to run."""
        if self.settings.model:
            return None
        in_image = self.environment.get("SAGEMAKER_PROGRAM")
        return in_image or self.hyperparameters.text("sagemaker_program")

    @property
    def code_source(self) -> str | None:
        """Where the code has to be fetched from, unless it is already in its folder."""
        source = self.hyperparameters.text("sagemaker_submit_directory")
        in_place = (self.layout.code, Layout().code)
        return source if source and Path(source.removeprefix("file://")) not in in_place else None

    @property
    def built_in_checkpoints(self) -> Path:
        """Where a built-in model saves.

        Without a CheckpointConfig, SageMaker makes no checkpoint folder, and one that we made
        would be on its small root disk. The model folder and /tmp are on the job's volume.
        """
        layout = self.layout
        is_on_volume = os.path.ismount(layout.root) or not os.path.ismount(layout.model)
        if self.keeps_checkpoints or is_on_volume:
            return self.checkpoints
        name = os.path.basename(self.environment.get("TRAINING_JOB_NAME", ""))
        return Path(self.environment.get("TMPDIR") or "/tmp", f"checkpoints-{name or 'job'}")

    @property
    def secrets(self) -> Masker:
        return find_secrets(self.hyperparameters, self.environment)


class Remnant(NamedTuple):
    """What can still be read of a faulty job: enough to tell the other hosts."""

    layout: Layout
    hosts: tuple[str, ...]
    current_host: str | None
    settings: Settings
    secrets: Masker


def read_job(layout: Layout, environment: Mapping[str, str]) -> Job:
    hyperparameters = read_hyperparameters(layout.hyperparameters)
    channels = read_object(layout.input_data_config)
    return Job(
        layout=layout,
        cluster=parse_cluster(read_object(layout.resource_config), layout.resource_config),
        hyperparameters=hyperparameters,
        channels=parse_channels(channels, layout, layout.input_data_config),
        settings=read_settings(hyperparameters, environment),
        checkpoints=_checkpoint_folder(layout),
        environment=dict(environment),
        driver_distribution=_read_driver_file(layout, "distributed.json"),
        requirements=str(_read_driver_file(layout, "sourcecode.json").get("requirements") or "")
        or None,
        keeps_checkpoints=layout.checkpoint_config.exists() or os.path.lexists(layout.checkpoints),
    )


def read_remnant(layout: Layout, environment: Mapping[str, str]) -> Remnant:
    try:
        hyperparameters = read_hyperparameters(layout.hyperparameters)
    except JobError:
        hyperparameters = Hyperparameters({})
    settings = read_settings(hyperparameters, environment, skip_bad=True)
    secrets = find_secrets(hyperparameters, environment)
    try:
        config = read_object(layout.resource_config)
        hosts = parse_hosts(config, layout.resource_config)
    except JobError:
        return Remnant(layout, (), None, settings, secrets)
    current = config.get("current_host")
    return Remnant(layout, hosts, current if current in hosts else None, settings, secrets)


def _read_driver_file(layout: Layout, name: str) -> dict[str, Any]:
    path = layout.drivers / name
    return read_object(path) if path.exists() else {}


def _checkpoint_folder(layout: Layout) -> Path:
    if not layout.checkpoint_config.exists():
        return layout.checkpoints
    folder = read_object(layout.checkpoint_config).get("LocalPath") or str(layout.checkpoints)
    if not isinstance(folder, str):
        raise JobError(f"{layout.checkpoint_config}: LocalPath must be a path, not {folder!r}.")
    return layout.root / folder
