"""A job's checkpoints: which one to resume, and how to save another.

Every rank makes the same calls and comes to the same decisions. The hosts need share no disk.
"""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..contract.checksums import checksum
from ..contract.errors import JobError
from .manifests import (
    FIRST_RUN,
    MANIFEST,
    MARKERS,
    Checkpoint,
    Fault,
    Flaw,
    Manifest,
    checkpoints_in,
    in_threads,
    names_in,
)
from .recipes import Recipe
from .retention import Retention
from .team import ALONE, Team

T = TypeVar("T")

_STAGING = ".sagemaker-ignore"
_PROBE = "probe"
_SETTING = "trainshed_on_checkpoint_mismatch"
_START_OVER = f"To train from the beginning, set {_SETTING} to start_over"


class Resumed(NamedTuple):
    checkpoint: Checkpoint
    examples_per_step: int
    changed: frozenset[str]
    """The keys of the recipe that differ, if the job was told to resume all the same."""

    @property
    def folder(self) -> Path:
        return self.checkpoint.folder


class _DiskError(Exception):
    """Some host could not write. Every rank raises it together."""


class Checkpoints:
    def __init__(
        self,
        root: Path,
        recipe: Recipe,
        on_mismatch: str = "refuse",
        warn: Callable[[str], None] = print,
        team: Team = ALONE,
    ) -> None:
        self._root, self._on_mismatch, self._team = root, on_mismatch, team
        # The agent passes over this folder, so it never marks half a file as uploaded.
        self._staging = root / _STAGING
        self._recipe = recipe.of_main(team)
        self._warn = warn if team.is_main else lambda _: None
        self._run = FIRST_RUN
        self._examples_per_step = self._recipe.examples_per_step
        self._next_number = 1
        self._kept = Retention([], team, self._warn)

    def resume(self) -> Resumed | None:
        """The checkpoint to go on from, if any. Call this before the first save."""
        found = checkpoints_in(self._root, self._team)
        self._next_number = found[0].number + 1 if found else 1
        existing = [each for each in found if not each.is_empty]
        others = []
        for checkpoint, manifest in self._newest_of_each_run(existing):
            if not self._objections(checkpoint, manifest):
                return self._go_on_from(checkpoint, manifest, found)
            others.append((checkpoint, manifest))
        loadable = [other for other in others if not self._recipe.misfits(other[1])]
        if loadable and self._on_mismatch == "resume":
            return self._go_on_from(*loadable[0], found)
        if others:
            self._start_over_or_refuse(*self._mismatch(*(loadable or others)[0]))
        elif not _are_first_saves(existing):
            problem = f"{self._root} has checkpoints, but none can be used: {_account(existing[0])}"
            self._start_over_or_refuse(problem, f"{_START_OVER}.")
        else:
            if existing:
                self._warn("The first save was cut off, so training starts from the beginning.")
            self._adopt(found)
        return None

    def save(self, step: int, write: Callable[[Path], None]) -> Path | None:
        """Each rank's `write` adds its files, if any, to the folder that its host's ranks share.

        A disk's failure is a warning, so that training goes on.
        """
        try:
            self._team.on_each_host(self._clear_staging)
            self._kept.prune()
            self._on_disks(lambda: self._staging.mkdir(parents=True, exist_ok=True))
            self._on_disks(lambda: write(self._staging))
            checkpoint = self._publish(step)
        except _DiskError as error:
            left = self._kept.newest.folder.name if self._kept.newest else "no checkpoint"
            self._warn(
                f"The checkpoint of step {step} could not be written to {self._root}: "
                f"{error}. That leaves {left} to resume from."
            )
            return None
        finally:
            if self._team.leads_host:
                self._clear_staging()
        self._kept.add(checkpoint)
        self._kept.prune()
        return checkpoint.folder

    def _newest_of_each_run(self, found: list[Checkpoint]) -> Iterator[tuple[Checkpoint, Manifest]]:
        seen = set()
        for checkpoint in found:
            manifest = checkpoint.manifest
            if isinstance(manifest, Manifest) and manifest.run in seen:
                continue
            if flaw := checkpoint.flaw:
                if flaw.fault is Fault.TOO_NEW and self._on_mismatch != "start_over":
                    raise JobError(f"{checkpoint.folder} cannot be resumed: {flaw.detail}.")
                self._warn(
                    f"Skipping the {flaw.fault.value} checkpoint {checkpoint.folder}: "
                    f"{flaw.detail}."
                )
            elif isinstance(manifest, Manifest):
                seen.add(manifest.run)
                yield checkpoint, manifest

    def _objections(self, checkpoint: Checkpoint, manifest: Manifest) -> dict[str, str]:
        found = self._recipe.misfits(manifest) or self._recipe.differences(checkpoint, manifest)
        if not found and manifest.choices is None and self._on_mismatch == "start_over":
            return {"format": "it is from an earlier trainshed, and cannot be compared"}
        return found

    def _mismatch(self, checkpoint: Checkpoint, manifest: Manifest) -> tuple[str, str]:
        """The problem, and what the user can do."""
        reasons = "; ".join(self._objections(checkpoint, manifest).values())
        if self._recipe.misfits(manifest):
            return f"{checkpoint.folder} was made for another model: {reasons}", f"{_START_OVER}."
        return (
            f"{checkpoint.folder} was made by another job: {reasons}",
            f"{_START_OVER}. To go on from step {checkpoint.step} all the same, set it to resume.",
        )

    def _start_over_or_refuse(self, problem: str, advice: str) -> None:
        if self._on_mismatch != "start_over":
            raise JobError(f"{problem}.\nNothing was changed. {advice}")
        self._warn(f"{problem}. Training starts over, and the earlier checkpoints are left there.")
        self._run = self._next_number

    def _go_on_from(
        self, checkpoint: Checkpoint, manifest: Manifest, found: list[Checkpoint]
    ) -> Resumed:
        differences = self._recipe.differences(checkpoint, manifest)
        if differences:
            self._warn(f"{self._mismatch(checkpoint, manifest)[0]}. It is resumed all the same.")
        elif manifest.choices is None:
            self._warn(
                f"{checkpoint.folder} is from an earlier trainshed, and does not say what data, "
                "weights and options it was made with. It is taken to be this job's. If it is "
                f"not, set {_SETTING} to start_over."
            )
        self._run = manifest.run
        self._examples_per_step = self._recipe.step_size_after(manifest)
        self._adopt(found)
        return Resumed(checkpoint, self._examples_per_step, frozenset(differences))

    def _adopt(self, found: list[Checkpoint]) -> None:
        self._kept = Retention(filter(self._belongs_to_run, found), self._team, self._warn)

    def _belongs_to_run(self, checkpoint: Checkpoint) -> bool:
        if isinstance(checkpoint.manifest, Manifest):
            return checkpoint.manifest.run == self._run
        return checkpoint.manifest.fault is Fault.INCOMPLETE and checkpoint.number >= self._run

    def _publish(self, step: int) -> Checkpoint:
        """The manifest comes last, once every host's files are in place."""
        files: dict[str, str] = {}
        own: list[str] = []
        for rank, checksums in enumerate(self._on_disks(self._check_staged)):
            # Two hosts must never upload under one name, so the first one's copy is taken.
            new = {name: value for name, value in checksums.items() if name not in files}
            files |= new
            if rank == self._team.rank:
                own = list(new)
        # Numbered, since a step can be saved twice and no synced file may ever be overwritten.
        folder = self._root / f"{self._next_number:06d}-step-{step}"
        manifest = Manifest(
            step=step,
            run=self._run,
            had_fallback=self._kept.has_fallback,
            identity=dict(self._recipe.identity),
            choices=dict(self._recipe.choices),
            examples_per_replica=self._recipe.examples_per_replica,
            examples_per_step=self._examples_per_step,
            files=files,
        )

        def move(names: list[str]) -> None:
            # One by one, since nothing says that the agent notices a renamed folder.
            for name in names:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (self._staging / name).rename(folder / name)

        def add_manifest() -> None:
            if self._team.is_main:
                manifest.write(self._staging)
                move([MANIFEST])

        self._next_number += 1
        try:
            self._on_disks(lambda: move(own))
            self._on_disks(add_manifest)
        except _DiskError:
            self._team.on_each_host(lambda: shutil.rmtree(folder, ignore_errors=True))
            raise
        return Checkpoint(folder, self._team, manifest)

    def _check_staged(self) -> dict[str, str]:
        if not self._team.leads_host:
            return {}
        names = (name for name in names_in(self._staging) if not name.endswith(MARKERS))
        return in_threads(lambda name: checksum(self._staging / name), names)

    def _on_disks(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result, once all have done the work."""
        results, failure = [], None
        try:
            results.append(work())
        except Exception as error:
            cause = error if isinstance(error, OSError) else _failure_to_write(self._staging)
            if cause is None:
                raise
            failure = cause.strerror or str(cause)
        outcomes = self._team.gather((results, failure))
        for rank, (_, its_failure) in enumerate(outcomes):
            if its_failure is not None:
                raise _DiskError(f"{its_failure}, at rank {rank}" if rank else its_failure)
        return [its_results[0] for its_results, _ in outcomes]

    def _clear_staging(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)


def _are_first_saves(unusable: list[Checkpoint]) -> bool:
    """Whether all were cut off before their run had any checkpoint to go back to."""
    for checkpoint in unusable:
        if checkpoint.flaw and checkpoint.flaw.fault is not Fault.INCOMPLETE:
            return False
        if isinstance(checkpoint.manifest, Flaw):
            had_fallback = unusable[-1].number > FIRST_RUN
        else:
            had_fallback = checkpoint.manifest.had_fallback
        if had_fallback:
            return False
    return True


def _account(checkpoint: Checkpoint) -> str:
    assert checkpoint.flaw
    return f"in {checkpoint.folder.name}, {checkpoint.flaw.detail}"


def _failure_to_write(folder: Path) -> OSError | None:
    """torch does not say why a write failed, and raises the same kind of error for a lost peer."""
    try:
        (folder / _PROBE).write_bytes(bytes(2**20))
    except OSError as error:
        return error
    return None
