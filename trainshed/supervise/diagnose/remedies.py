"""Known causes of failure, and what to do about each."""

import re

from ...contract.code import closed_library_advice
from ...contract.efa import SECURITY_GROUP_RULE
from ...contract.verdict import MAX_REASON_LENGTH, VOLUME_SIZE
from .failure import clip
from .remains import Remains

NEEDS_IMAGE = "A built-in model needs the packages of trainshed's image. Use `trainshed build cpu`."
OUT_OF_MEMORY = (
    "The kernel killed a process because the host's memory ran out. Use a larger instance, or "
    "fewer processes, data loader workers or cached examples."
)
LEFT_EARLY = "This only shows that another rank left early, perhaps by exiting with 0."
_UNEVEN_RANKS = (
    "Give every rank the same number of batches, or use hvd.join() or torch's Join, and call each "
    "collective on all ranks."
)
_SHARED_MEMORY = (
    "Shared memory (/dev/shm) is full. Use fewer data loader workers or smaller batches; with "
    "docker run, raise --shm-size."
)
_BY_PATTERN = {
    r"CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED|OOM when allocating tensor": (
        "The GPU's memory ran out. Lower the batch size and accumulate gradients, or use mixed "
        "precision or a larger GPU."
    ),
    r"(?i)out of shared memory|insufficient shared memory|unable to (allocate shared memory"
    r"|write to file </torch_)|creating shared memory segment": _SHARED_MEMORY,
    r"environment variable RANK expected|KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE)'": (
        "Only a job with a distribution gets that variable. Set `distribution: torch` in the job "
        "file, or torch_distributed in the SageMaker SDK."
    ),
    r"(?s)Error parsing override|LexerNoViableAlt|--hydra-help.*unrecognized arg"
    r"|unrecognized arg.*(--hydra-help|\[overrides)": (
        "Hydra takes no --flags. Set trainshed_argument_style to hydra, which sends rate=5."
    ),
    r"error: argument .*(invalid \w+( value)?: ['\"]+\[|expected \d+ arguments)": (
        "Set trainshed_argument_style to argparse, which sends a list as separate words."
    ),
    r"error: unrecognized arguments: (True|False|true|false)\b": (
        "The script's flag takes no value. List it in trainshed_bare_flags, which sends it alone."
    ),
    r"error: the following arguments are required: \w": (
        "Hyperparameters arrive as --name value. Give positional arguments in trainshed_arguments."
    ),
    r"error: the following arguments are required: --": "Add each one as a hyperparameter.",
    r"error: unrecognized arguments: --": (
        "Each hyperparameter arrives as --name value. Spell it as the script does, or remove it."
    ),
    r"libGL\.so|libg(thread|lib)-2\.0\.so": "Use opencv-python-headless, not opencv-python.",
    r"Duplicate GPU detected|invalid device ordinal": (
        "Each process needs a GPU of its own. Choose it by LOCAL_RANK, and run no more processes "
        "on a host than it has GPUs."
    ),
    r"Watchdog caught collective operation timeout|Timed out waiting \d+ms": (
        "A collective timed out, so some other rank never joined it. If that rank was only "
        "slow, give init_process_group a longer timeout."
    ),
    r"NCCL error|nccl\w+Error|nccl[A-Z]\w+ failed": (
        "NCCL failed. NCCL_DEBUG=INFO logs its details. Across hosts, the security group must "
        f"allow all traffic within itself. {SECURITY_GROUP_RULE}"
    ),
}


def with_early_leavers(echo: str, who: str) -> str:
    """For a job whose only failures are broken connections to ranks that had ended well."""
    headline = f"{who} finished while another rank still waited in a collective."
    echo = echo.replace(f"\n{LEFT_EARLY}", "")
    return clip(f"{headline}\n{_UNEVEN_RANKS}\n{echo}", MAX_REASON_LENGTH)


def suggests_blocked_efa(reason: str) -> bool:
    symptoms = ("collective operation timeout", "ncclRemoteError", "remote process exited")
    return any(symptom in reason for symptom in symptoms)


def with_efa_remedy(reason: str) -> str:
    """For hosts with EFA. NCCL chooses it even if a security group blocks it, and then waits."""
    if SECURITY_GROUP_RULE in reason:
        return reason
    remedy = f"\nIf no step has finished yet, EFA may be blocked. {SECURITY_GROUP_RULE}"
    return clip(reason.replace(f"\n{LEFT_EARLY}", ""), MAX_REASON_LENGTH - len(remedy)) + remedy


def remedy_for(symptom: str, remains: Remains) -> str:
    if missing := re.search(r"No module named '([\w.]+)'", symptom):
        if remains.is_built_in:
            return NEEDS_IMAGE
        return closed_library_advice(missing[1]) or (
            f"If {missing[1].partition('.')[0]} is a package, add it to a requirements.txt beside "
            "the script."
        )
    if channel := re.search(r"KeyError: 'SM_CHANNEL_(\w+)", symptom):
        return (
            f"The job has no channel of that name. Add the channel {channel[1].lower()}, or read "
            f"one that it has: {clip(', '.join(remains.channels), 200) or 'it has none yet'}."
        )
    for pattern, remedy in _BY_PATTERN.items():
        if re.search(pattern, symptom):
            return remedy
    is_bus_error = "SIGBUS" in symptom or "Bus error" in symptom
    is_no_space = "No space left on device" in symptom or "Disk quota exceeded" in symptom
    # torch.save does not say why its write failed.
    is_failed_write = "file write failed" in symptom or "unexpected pos" in symptom
    if (is_bus_error or is_no_space) and ("/dev/shm" in symptom or remains.is_shared_memory_full):
        return _SHARED_MEMORY
    if is_bus_error:
        return "A bus error usually means that shared memory (/dev/shm) was full."
    if is_no_space or (is_failed_write and remains.full_disks):
        disk = f"The disk of {remains.full_disks[0]}" if remains.full_disks else "The disk"
        return f"{disk} is full. Raise {VOLUME_SIZE}, or keep fewer checkpoints."
    return ""
