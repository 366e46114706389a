"""The requests that put a training job's model behind an endpoint, or into a transform job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...contract.errors import JobError
from ...contract.hyperparameters import Hyperparameters
from ...contract.secrets import Masker, find_secrets
from ...serve.formats import LINES
from ...serve.messages import JSON
from ..cloud.aws import Aws
from ..cloud.job import SageMakerJob
from ..cloud.limits import breaches_of
from ..cloud.lookups import CUDA_LABEL, image_labels
from ..cloud.rules import K80, NEURON, V100, architecture, has_gpus
from ..jobfile.replay import instances
from .inputs import BY_LINE
from .trained import inherited_variables

Requests = dict[str, dict[str, Any]]
"""Each by the name of its operation, in the order in which they are sent."""

JOB_TAG = "trainshed:job"
_SERVE_LABEL = "com.amazonaws.sagemaker.capabilities.accept-bind-to-port"
_ENDPOINT_DRIVERS = {
    "12": "al2-ami-sagemaker-inference-gpu-3-1",
    "13": "al2023-ami-sagemaker-inference-gpu-4-1",
}
_TRANSFORM_DRIVERS = {
    "12": "al2-ami-sagemaker-batch-gpu-535",
    "13": "al2-ami-sagemaker-batch-gpu-580",
}
"""By the image's version of CUDA. SageMaker's default driver may be too old for either."""
_STARTUP_SECONDS = 1200


@dataclass(frozen=True)
class Choices:
    image: str | None
    role: str | None
    instance_type: str | None
    instances: int
    variables: Mapping[str, str]
    lookups: bool

    @property
    def secrets(self) -> Masker:
        return find_secrets(Hyperparameters({}), self.variables)


class Deployment:
    """A job's model, with the image and the instances that are to serve it."""

    def __init__(self, job: SageMakerJob, aws: Aws, choices: Choices) -> None:
        self._job, self._choices = job, choices
        self.description = job.describe()
        state = self.description["TrainingJobStatus"]
        self._model = self.description.get("ModelArtifacts", {}).get("S3ModelArtifacts")
        if state not in ("Completed", "Stopped") or not self._model:
            raise JobError(f"{job.name} has no model to serve. Its state is {state}.")
        self._image = choices.image or self.description["AlgorithmSpecification"].get(
            "TrainingImage"
        )
        if not self._image:
            raise JobError(f"{job.name} names no image. Give one with --image.")
        had_gpus = any(has_gpus(name) for name, _ in instances(self.description["ResourceConfig"]))
        usual = "ml.g4dn.xlarge" if had_gpus else "ml.m5.xlarge"
        self.instance_type = choices.instance_type or usual
        self._cuda = self._check_image(image_labels(aws, self._image) if choices.lookups else None)
        self._tags = [{"Key": JOB_TAG, "Value": job.name}]

    def for_endpoint(self, name: str) -> Requests:
        variant = {
            "VariantName": "AllTraffic",
            "ModelName": name,
            "InstanceType": self.instance_type,
            "InitialInstanceCount": self._choices.instances,
            "ContainerStartupHealthCheckTimeoutInSeconds": _STARTUP_SECONDS,
        }
        if self._cuda:
            variant["InferenceAmiVersion"] = _ENDPOINT_DRIVERS[self._cuda]
        return self._checked(
            CreateModel=self._create_model(name),
            CreateEndpointConfig={"EndpointConfigName": name, "ProductionVariants": [variant]},
            CreateEndpoint={"EndpointName": name, "EndpointConfigName": name},
        )

    def for_transform(
        self, name: str, source: str, output: str, content_type: str, accept: str | None
    ) -> Requests:
        by_line = content_type in BY_LINE
        resources = {"InstanceType": self.instance_type, "InstanceCount": self._choices.instances}
        if self._cuda:
            resources["TransformAmiVersion"] = _TRANSFORM_DRIVERS[self._cuda]
        key = self.description["OutputDataConfig"].get("KmsKeyId")
        transform = {
            "TransformJobName": name,
            "ModelName": name,
            "BatchStrategy": "MultiRecord" if by_line else "SingleRecord",
            # A megabyte is thousands of lines, which a CPU answers well within the timeout.
            "MaxPayloadInMB": 1 if by_line else 25,
            "ModelClientConfig": {"InvocationsTimeoutInSeconds": 3600, "InvocationsMaxRetries": 1},
            "TransformInput": {
                "DataSource": {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": source}},
                "ContentType": content_type,
                "SplitType": "Line" if by_line else "None",
            },
            "TransformOutput": {
                "S3OutputPath": output,
                "Accept": accept or (LINES if by_line else JSON),
                "AssembleWith": "Line" if by_line else "None",
                **({"KmsKeyId": key} if key else {}),
            },
            "TransformResources": resources,
        }
        return self._checked(CreateModel=self._create_model(name), CreateTransformJob=transform)

    def _create_model(self, name: str) -> dict[str, Any]:
        variables = {**inherited_variables(self._job), **self._choices.variables}
        container: dict[str, Any] = {"Image": self._image, "Environment": variables}
        if self.description["OutputDataConfig"].get("CompressionType") == "NONE":
            folder = {"S3Uri": self._model.rstrip("/") + "/", "S3DataType": "S3Prefix"}
            container["ModelDataSource"] = {"S3DataSource": {**folder, "CompressionType": "None"}}
        else:
            container["ModelDataUrl"] = self._model
        network = ("VpcConfig", "EnableNetworkIsolation")
        return {
            "ModelName": name,
            "ExecutionRoleArn": self._choices.role or self.description["RoleArn"],
            "PrimaryContainer": container,
            **{key: self.description[key] for key in network if self.description.get(key)},
        }

    def _checked(self, **requests: dict[str, Any]) -> Requests:
        for operation, request in requests.items():
            request["Tags"] = self._tags
            for _, problem in breaches_of(request, operation):
                raise JobError(self._choices.secrets.text(problem))
        return requests

    def _check_image(self, labels: Mapping[str, str] | None) -> str | None:
        """Returns the version of CUDA that the driver must run, if the instance has GPUs."""
        chosen = self.instance_type
        if labels is not None and _SERVE_LABEL not in labels:
            raise JobError(
                f"The image {self._image} was not built to serve. Build and push it again, and "
                "name it with --image. If it has a `serve` of its own, give --no-lookups."
            )
        if chosen.startswith((K80, *NEURON)) or architecture(chosen) != "amd64":
            raise JobError(f"The image cannot use {chosen}. Choose an x86 CPU, or a T4 or newer.")
        if not has_gpus(chosen):
            return None
        if labels is None:  # The newest driver runs every build.
            return "12" if chosen.startswith(V100) else "13"
        if CUDA_LABEL not in labels:
            raise JobError(
                f"The image {self._image} cannot use the GPUs of {chosen}. "
                "Choose a CPU with --instance-type, or a GPU image with --image."
            )
        if chosen.startswith(V100) and labels[CUDA_LABEL] != "12":
            raise JobError(f"{chosen} has V100 GPUs, which need an image built with --cuda 12.")
        return labels[CUDA_LABEL]
