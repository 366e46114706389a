"""The stand-in for SageMaker's checkpoint agent that `trainshed run` uses."""

import contextlib
import os
import tempfile
from pathlib import Path

from trainshed.checkpoints.manifests import checkpoints_in
from trainshed.client.local import sync_agent
from trainshed.client.local.folder import files_in, merge
from trainshed.client.local.following import Syncing
from trainshed.client.local.processes import start_agent
from trainshed.client.local.sync_agent import Store, versions_in


def whole_in(folder):
    """The steps of the checkpoints there that can be resumed."""
    return sorted(each.step for each in checkpoints_in(folder) if not each.flaw)


@contextlib.contextmanager
def on_new_hosts(trees):
    """The trees keep only their inputs and get the store, which a live agent then fills.

    A model's hosts must not write different things under one name.
    """
    store = Store(trees[0].root.with_name("store"))
    store.folder.mkdir(exist_ok=True)
    for tree in trees:
        for folder in filter(Path.exists, (tree.model, tree.output, tree.checkpoints)):
            folder.rename(tempfile.mkdtemp(dir=tree.root))  # Its files may be root's.
        store.restore(tree.checkpoints)
    restored = versions_in(store.folder)
    agent = start_agent([store.folder, *(tree.checkpoints for tree in trees)], None)
    syncing = Syncing(agent)
    try:
        yield
    finally:
        syncing.finish()
    assert not syncing.problem
    written = [versions_in(tree.checkpoints).items() - restored.items() for tree in trees]
    names = [name for files in written for name, _ in files]
    assert len(names) == len(set(names))
    assert not merge(files_in(tree.model) for tree in trees).clashes
    assert not merge(files_in(tree.output_data) for tree in trees).clashes


class Agent(sync_agent.Agent):
    """One that a test moves on a file at a time."""

    def __init__(self, disk, bucket, leaves_markers=True):
        """It begins as a job does, by restoring the bucket."""
        self.disk, self.bucket, self._leaves_markers = disk, bucket, leaves_markers
        bucket.mkdir(exist_ok=True)
        for name in versions_in(bucket):
            os.utime(bucket / name)  # S3 does not say when a file was written.
        Store(bucket).restore(disk)
        super().__init__(disk, Store(bucket), lambda: 0)

    def waiting(self):
        """Passes the deletions on, and returns the files that the bucket lacks."""
        self.look()
        self.look()  # Only the second shows that a file is no longer being written.
        return sorted(Path(name) for name in self.uploads if not (self.bucket / name).exists())

    def begin(self, name):
        super().begin_upload(str(name))

    def send(self, *names):
        for name in names:
            self.end_upload(str(name))

    def begin_upload(self, name):
        """Not until the test says so."""

    def mark(self, name, add="", remove=()):
        if self._leaves_markers:
            super().mark(name, add, remove)
