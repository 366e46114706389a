"""`trainshed run`: starts the hosts, follows them to the end, and gathers what they made."""

import contextlib
import dataclasses
import hashlib
import json
import shlex
import time
from pathlib import Path
from typing import Any

from ...contract.checksums import checksum
from ...contract.errors import JobError
from ...contract.hyperparameters import SETTING_PREFIX
from ...contract.settings import named_settings
from ...contract.verdict import FAILED, STOPPED, read_own_failure
from ..history import remember
from ..jobfile.job_file import JobFile
from ..jobfile.rehearsal import Rehearsal
from ..jobfile.saved import saved, shown_hyperparameters
from ..report.finals import final_metrics
from ..source.code import gathered_code
from ..source.files import Files, channel_files
from ..terminal import say
from .channels import channel_folders, feeding
from .disk import share_equal_files
from .engine import Engine
from .faults import Fault, Phase
from .folder import RunFolder, files_in, new_folder
from .following import Following, Syncing
from .repeats import account_of_repeats, read_life
from .run import NO_MODEL, LocalRun


def run_job(
    engine: Engine,
    file: JobFile,
    output: Path | None,
    fault: Fault | None,
    download: bool,
    copies_channels: bool = False,
) -> RunFolder:
    """A faulty job is refused before anything is fetched or made."""
    rehearsal = engine.rehearse(file)
    plan = rehearsal.check()
    check_inputs(file, download, output)
    if fault and fault.takes_a_host and file.hosts < 2:
        raise JobError(f"--fault {fault.kind} needs another host to notice. Add --hosts 2.")
    if file.script and file.hosts > 1 and plan.program.distribution.name == "none":
        say(f"With distribution: none, each host runs its own copy of {file.script}.")
    listings = {
        name: channel_files(channel.local, left_out=[output.resolve()] if output else [])
        for name, channel in file.channels.items()
        if channel.local
    }

    def from_s3(uri: str, into: Path) -> None:
        from ..cloud import aws, s3  # boto3 is slow to load, and few runs need it.

        s3.download(aws.Aws(file.sagemaker.region), uri, into)

    with gathered_code(file, from_s3) as (file, code):
        folder = RunFolder(output or new_folder(file.name))
        rehearsal = dataclasses.replace(rehearsal, file=file, copies_channels=copies_channels)
        with folder.claimed():
            engine.check_idle(folder)
            engine.clean_up(folder)  # After a command that was killed, the files are still root's.
            about = _about(engine, rehearsal, code, download)
            folder.prepare(rehearsal, code, about)
            remember(str(folder.path))
            try:
                for name, channel in file.channels.items():
                    if channel.s3 and not channel.local:
                        from_s3(channel.s3, folder.downloads / name)
                        listings[name] = channel_files(folder.downloads / name)
                _Runner(engine, rehearsal, folder, code, listings, about).run(fault)
            finally:
                folder.forget_secrets(rehearsal)
    return folder


@dataclasses.dataclass
class _Runner:
    engine: Engine
    rehearsal: Rehearsal
    folder: RunFolder
    code: Files
    listings: dict[str, Files]
    about: dict[str, Any]
    problems: list[str] = dataclasses.field(default_factory=list)
    """Ours. A job that has missed data because of one has not succeeded."""

    def run(self, fault: Fault | None) -> None:
        rehearsal, folder, file = self.rehearsal, self.folder, self.rehearsal.file
        say(f"Running {file.name} on {file.hosts} host{'s' * (file.hosts > 1)}, in {folder.path}")
        following = Following(folder, rehearsal.hosts, fault)
        lender = self.engine.lender(folder)
        with channel_folders(rehearsal, folder, self.listings, lender), following.hearing_stops():
            exit_codes = self._run_hosts(following)
        timer = following.timer
        if timer and timer.phase is not Phase.INFLICTED:
            say(f"Warning: the job ended before its fault was due. {timer.why_missed()}")
        elif fault and fault.resumes and not following.was_interrupted and not self.problems:
            say("Resuming on new hosts, which have only the checkpoints.")
            folder.forget_secrets(rehearsal)
            before = read_life(folder.log(rehearsal.hosts[0]))
            had_checkpoints = bool(files_in(folder.checkpoints))
            folder.prepare(rehearsal, self.code, self.about)
            folder.note_interruption()
            self.run(fault=None)
            after = read_life(folder.log(rehearsal.hosts[0]))
            say(account_of_repeats(before, after, had_checkpoints))
            return
        self._conclude(exit_codes, following.was_interrupted)

    def _run_hosts(self, following: Following) -> dict[str, int]:
        """Returns their exit codes, once what they made has been gathered."""
        engine, rehearsal, folder = self.engine, self.rehearsal, self.folder
        with contextlib.ExitStack() as started:
            started.callback(engine.clean_up, folder)
            started.enter_context(feeding(rehearsal, folder, self.listings, self.problems))
            folder.note(synced=False)
            syncing = Syncing(engine.start_agent(rehearsal, folder))
            started.callback(syncing.finish)
            hosts = {name: engine.start(rehearsal, folder, name) for name in rehearsal.hosts}
            exit_codes = following.to_the_end(hosts, syncing)
        if syncing.problem:
            self.problems.append(syncing.problem)
        else:
            folder.note(synced=True)
        if not syncing.was_cut_off:  # Hosts that vanish upload no model and no output.
            folder.collect(rehearsal.hosts)
        if not (syncing.was_cut_off or syncing.problem):  # Or a resume needs the files' times.
            share_equal_files(folder)
        return exit_codes

    def _conclude(self, exit_codes: dict[str, int], was_interrupted: bool) -> None:
        folder = self.folder
        exit_code, reason = next(filter(None, exit_codes.values()), 0), ""
        if exit_code:
            reasons = (read_own_failure(folder.layout(host)) for host in self.rehearsal.hosts)
            reason = next(filter(None, reasons), "")
        elif self.problems:
            exit_code, reason = FAILED, self.problems[0]
        # A host that was killed leaves its script's own failure file as it is.
        reason = self.rehearsal.file.secrets.text(reason)
        folder.note(exit_code=exit_code, reason=reason, interrupted=was_interrupted)
        folder.note(final_metrics=final_metrics(LocalRun(folder.path)))
        if exit_code == 0 and folder.model_archive.exists():
            say("Completed.")
        elif exit_code == 0:
            say(f"Completed. {NO_MODEL}")
        elif reason:
            say(f"Failed with exit code {exit_code}: {reason}")
            for setting in named_settings(reason):
                say(f"In a job file, {SETTING_PREFIX}{setting} is settings.{setting}.")
        elif exit_code == STOPPED:
            say(f"Stopped. {folder.how_to_resume}")
            say(f"Or run its job file again, with --output {shlex.quote(str(folder.path))}")
        else:
            say(f"Ended with exit code {exit_code} and no reason. The logs are in {folder.logs}")
        for label, path in (("Model", folder.model_archive), ("Output", folder.output)):
            if path.exists():
                say(f"{label}: {path}")


def _about(engine: Engine, rehearsal: Rehearsal, code: Files, download: bool) -> dict[str, Any]:
    """What run.json keeps for listing, comparing and resuming the run."""
    file = rehearsal.file
    programs = [name for name in code if name.endswith((".py", ".sh", "requirements.txt"))]
    listing = json.dumps({name: checksum(code[name]) for name in sorted(programs)})
    return {
        "code_digest": hashlib.sha256(listing.encode()).hexdigest()[:8] if code else None,
        "started": time.time(),
        "engine": engine.name,
        "gpus": rehearsal.machine.gpus,
        "download": download,
        "copy_channels": rehearsal.copies_channels,
        "hyperparameters": shown_hyperparameters(file.hyperparameters, file.secrets),
        **saved(file),
    }


def check_inputs(file: JobFile, download: bool, output: Path | None) -> None:
    if file.script and (file.source is None or (isinstance(file.source, str) and not download)):
        problem = f"the code of {file.script} is not on this machine. Add --source FOLDER"
        raise file.places.error(("source",), problem + (", or --download." if file.source else "."))
    for name, channel in file.channels.items():
        at = ("channels", name)
        can_download = channel.s3 and channel.s3_type == "S3Prefix"
        if channel.s3_type == "AugmentedManifestFile":
            raise file.places.error(at, f"{name}: a local run cannot stream an augmented manifest.")
        if channel.local and not (channel.local.is_dir() or channel.local.is_file()):
            problem = f"{name}: expected a folder or a file at {channel.local}."
            raise file.places.error((*at, "local"), problem)
        if output and channel.local == RunFolder(output).model_archive.resolve():
            problem = f"{name}: this run would replace {channel.local}. Give it another --output."
            raise file.places.error((*at, "local"), problem)
        if not channel.local and not (download and can_download):
            problem = f"channel {name} is not on this machine. Add --channel {name}=FOLDER"
            raise file.places.error(at, problem + (", or --download." if can_download else "."))
