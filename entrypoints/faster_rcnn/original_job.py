"""What the original job's options mean here, where that differs. This imports no framework."""

from trainshed.dispatch.declaration import Option, Options

NOT_NEEDED = {
    "configuration": "the reference configuration is built in, and options change it",
    "s3-path": "SageMaker itself uploads the checkpoints and the output",
    "instance-name": "SageMaker itself uploads the checkpoints and the output",
    "instance-type": "the hardware is detected",
    "instance-count": "the hosts are counted",
    "model-dir": "the model goes to SageMaker's model folder",
}
NOT_NEEDED_OPTIONS = tuple(
    Option(name, str, None, f"Not needed: {why}.") for name, why in NOT_NEEDED.items()
)


def check_precision(given: Options, fp16: bool, precision: str | None) -> None:
    if "fp16" in given.spelling and precision and fp16 == (precision == "fp32"):
        raise given.refusal("fp16", " and precision disagree.")


def wanted_precision(fp16: bool, precision: str | None) -> str | None:
    """`fp16` stands for whichever half precision suits the GPU, and does nothing on a CPU."""
    return precision or (None if fp16 else "fp32")
