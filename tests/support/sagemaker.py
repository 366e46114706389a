"""Gives moto's training jobs a life: they run until a test ends them, and can be stopped."""

import io
import tarfile

from moto.core import DEFAULT_ACCOUNT_ID
from moto.core.exceptions import JsonRESTError
from moto.sagemaker.models import SageMakerModelBackend, sagemaker_backends
from moto.sagemaker.responses import SageMakerResponse


class Platform:
    def __init__(self, moto, monkeypatch):
        self._moto = moto
        self.jobs = sagemaker_backends[DEFAULT_ACCOUNT_ID]["us-east-1"].training_jobs
        self.jobs.clear()
        self.quota = 100
        self.most_at_once = 0
        self.on_create = lambda name: None
        create = SageMakerModelBackend.create_training_job

        def create_training_job(backend, **request):
            if len(self.running) >= self.quota:
                raise JsonRESTError("ResourceLimitExceeded", "The account's limit is reached")
            job = create(backend, **request)
            job.training_job_status, job.secondary_status = "InProgress", "Training"
            job.final_metric_data_list = []
            self.most_at_once = max(self.most_at_once, len(self.running))
            self.on_create(job.training_job_name)
            return job

        def stop_training_job(call):
            self.end(call._get_param("TrainingJobName"), "Stopped")
            return "{}"

        monkeypatch.setattr(SageMakerModelBackend, "create_training_job", create_training_job)
        monkeypatch.setattr(SageMakerResponse, "stop_training_job", stop_training_job, False)

    @property
    def running(self):
        return [name for name, job in self.jobs.items() if job.training_job_status == "InProgress"]

    def end(self, name, state="Completed", reason=None, model=None, **metrics):
        job = self.jobs[name]
        job.training_job_status = job.secondary_status = state
        job.failure_reason = reason
        job.final_metric_data_list = [{"MetricName": k, "Value": v} for k, v in metrics.items()]
        if model:
            self.put(job.model_artifacts["S3ModelArtifacts"], packed(model))

    def put(self, uri, content):
        bucket, _, key = uri.removeprefix("s3://").partition("/")
        self._moto.s3.put_object(Bucket=bucket, Key=key, Body=content)


def packed(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
