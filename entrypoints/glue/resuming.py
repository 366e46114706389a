"""Reads the data as the job's checkpoint was trained on it.

Jobs that wrote format 1 held no rows out, learnt SNLI's - as a class, and took a list of labels
for one class. The checkpoints that follow from theirs show the same.
"""

from dataclasses import replace

from trainshed.checkpoints.manifests import Manifest, checkpoints_in

from ..shared.agreement import Agreement
from ..shared.run import Run
from .data import Data
from .labels import may_be_several
from .tasks import SINGLE_LABEL


def newest_manifest(run: Run, ranks: Agreement) -> Manifest | None:
    if run.on_mismatch == "start_over":
        return None
    manifests = (each.manifest for each in checkpoints_in(run.checkpoint_folder, ranks))
    return next((each for each in manifests if isinstance(each, Manifest)), None)


def has_seen_all_rows(manifest: Manifest) -> bool:
    return manifest.choices is None or manifest.choices.get("validation-split-percentage") == 0


def keep_classes(data: Data, manifest: Manifest) -> None:
    names = manifest.identity.get("list of labels", [])
    data.columns.keeps_undecided = "-" in names
    is_single = manifest.identity.get("problem type", SINGLE_LABEL) == SINGLE_LABEL
    if is_single and not data.args.problem_type and any(map(may_be_several, names)):
        data.args = replace(data.args, problem_type=SINGLE_LABEL)
