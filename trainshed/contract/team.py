"""Which hosts train together. With instance groups, that need not be all of them."""

from typing import NamedTuple

from .cluster import in_rank_order
from .errors import JobError
from .job import Job

_GROUPS_KEY = "sagemaker_distribution_instance_groups"


class Team(NamedTuple):
    groups: tuple[str, ...]
    hosts: tuple[str, ...]
    """In rank order."""

    @property
    def leader(self) -> str:
        return self.hosts[0]


def find_team(job: Job, is_distributed: bool) -> Team:
    """As in sagemaker-training, each group is a team of its own unless the job names some."""
    cluster = job.cluster
    named = job.hyperparameters.decoded(_GROUPS_KEY)
    if named is None:
        named = [cluster.group] if is_distributed else []
    elif not isinstance(named, list) or not all(isinstance(name, str) for name in named):
        raise JobError(
            f"{_GROUPS_KEY}: expected a JSON list of group names, but got {named!r}.",
            hyperparameter=_GROUPS_KEY,
        )
    elif cluster.groups and (unknown := set(named) - cluster.groups.keys()):
        raise JobError(
            f"{_GROUPS_KEY}: there is no group {min(unknown)!r}; "
            f"the job has {', '.join(cluster.groups)}.",
            hyperparameter=_GROUPS_KEY,
        )
    hosts = [
        host
        for name, group in cluster.groups.items()
        if name in named
        for host in in_rank_order(group["hosts"])
    ]
    return Team(tuple(named), tuple(hosts) or cluster.hosts)
