"""docker/install-efa.sh against a stand-in archive. AWS's own installer has not been run."""

import hashlib
import tarfile

import pytest

from support.hardware import write_program
from support.trees import PROJECT

pytestmark = pytest.mark.container

STAND_IN = """
set -e
echo "stand-in installer got: $*"  # It knows --disable-ngc, as AWS's does from 1.48.
efa=/opt/amazon/efa plugins=/opt/amazon/ofi-nccl/lib/x86_64-linux-gnu
mkdir -p $efa/bin $efa/lib $plugins
library() { echo "$1" | gcc -shared -fPIC -x c - -x none -o $2 -Wl,-soname,${2##*/} $3; }
library 'int fi_version() { return 2; }' $efa/lib/libfabric.so.1
library 'int fi_version(); int net() { return fi_version(); }' \\
    $plugins/libnccl-net-ofi.so $efa/lib/libfabric.so.1
printf '#!/bin/sh\\nprintf "efa:\\\\ntcp:\\\\n"' >$efa/bin/fi_info
chmod +x $efa/bin/fi_info
"""


def install(network, tree, fault):
    installer = write_program(tree.root / "efa_installer.sh", STAND_IN + fault)
    with tarfile.open(tree.root / "stand-in.tar.gz", "w:gz") as tar:
        tar.add(installer, "aws-efa-installer/efa_installer.sh")
    url = f"file:///opt/ml/{'absent' if fault == '# absent' else 'stand-in'}.tar.gz"
    content = b"" if fault == "# changed" else (tree.root / "stand-in.tar.gz").read_bytes()
    command = ["/opt/ml/input/data/docker/install-efa.sh", url, hashlib.sha256(content).hexdigest()]
    container = network.start(
        tree, mounts={"docker": PROJECT / "docker"}, command=command, root=True
    )
    return container.wait(), container.log


def test_a_complete_stand_in_passes(network, tree):
    exit_code, log = install(network, tree.write(channels={"docker": None}), "")
    assert exit_code == 0
    assert "got: -y --skip-kmod --skip-limit-conf --no-verify --skip-mpi --disable-ngc\n" in log


def test_an_archive_with_another_checksum_is_not_run(network, tree):
    exit_code, log = install(network, tree.write(channels={"docker": None}), "# changed")
    assert exit_code == 1
    assert f"not {hashlib.sha256().hexdigest()}, so it is not run" in log
    assert "stand-in installer got" not in log


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("# absent", "could not be fetched"),
        ("exit 3", "AWS's installer failed"),
        ("rm $plugins/*", "left no NCCL plugin"),
        ("sed -i s/efa/udp/ $efa/bin/fi_info", "no efa provider"),
        (
            "library 'int gone(); int net() { return gone(); }' $plugins/libnccl-net-ofi.so",
            "undefined symbol: gone",
        ),
        ("rm $efa/lib/*", "and not AWS's libfabric"),
    ],
)
def test_a_faulty_stand_in_fails_the_build(network, tree, fault, cause):
    exit_code, log = install(network, tree.write(channels={"docker": None}), fault)
    assert exit_code == 1
    assert cause in log
    assert "--no-efa" in log
