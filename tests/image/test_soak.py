"""A slice of the soak, with one job for each kind of fault."""

import pytest

from support.trees import PROJECT


@pytest.mark.container
def test_fifteen_jobs_with_random_faults_end_as_promised(network, tree):
    options = ["--init", "--volume", f"{PROJECT / 'benchmarks' / 'soak'}:/soak:ro"]
    soak = network.start(
        tree.write(), command=["python", "/soak/soak.py", "15"], options=options, root=True
    )
    assert soak.wait() == 0
    assert "15 of 15 jobs ended as promised" in soak.log
