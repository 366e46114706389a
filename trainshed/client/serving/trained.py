"""What a model's server takes over from the job that trained it."""

from ...contract.hyperparameters import Hyperparameters, read_hyperparameters
from ...dispatch.declaration import option_name
from ..handle import JobHandle
from ..local.folder import RunFolder
from ..local.run import LocalRun


def inherited_variables(job: JobHandle) -> dict[str, str]:
    """An export of version 0.1.0 does not say where training cut its texts, but its job does."""
    sent = Hyperparameters(job.details().description.get("HyperParameters", {}))
    if isinstance(job, LocalRun) and job.hosts:
        file = RunFolder(job.path).layout(job.hosts[0]).hyperparameters
        sent = read_hyperparameters(file) if file.is_file() else sent
    lengths = [sent.text(key) for key in sent.user_keys if option_name(key) == "max-seq-length"]
    if sent.text("sagemaker_program") or not lengths or not (lengths[0] or "").isdecimal():
        return {}
    return {"TRAINSHED_MAX_SEQ_LENGTH": str(lengths[0])}
