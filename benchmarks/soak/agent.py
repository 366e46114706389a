"""Runs the stand-in sync agent faster than `trainshed run` does, and watches its bucket."""

import random
import threading
from pathlib import Path

from trainshed.checkpoints.manifests import checkpoints_in
from trainshed.client.local import sync_agent


class Agent(threading.Thread):
    def __init__(self, disk, bucket, seed):
        super().__init__(daemon=True)
        self.disk, self.bucket = disk, bucket
        self.newest_whole = None
        """The step that an interruption would go back to."""
        self.has_lost_all = False
        self.most_on_disk = 0
        dice = random.Random(seed)
        longest = dice.choice([0.005, 0.1, 0.5])
        store = sync_agent.Store(bucket)
        self._agent = sync_agent.Agent(disk, store, lambda: dice.uniform(0, longest))
        self._ended = threading.Event()
        self.start()

    def end(self):
        """The uploads that are under way are lost."""
        self._ended.set()
        self.join()

    def run(self):
        while not self._ended.wait(0.002):
            self._agent.look()
            self._watch()  # Between the deletions and the uploads, the bucket has least.
            self._agent.upload()
            self._watch()

    def _watch(self):
        folders = {Path(name).parent for name in sync_agent.versions_in(self.disk)}
        self.most_on_disk = max(self.most_on_disk, len(folders))
        whole = [each.step for each in checkpoints_in(self.bucket) if not each.flaw]
        self.has_lost_all |= self.newest_whole is not None and not whole
        self.newest_whole = max(whole, default=self.newest_whole)
