import functools

import pytest
from make_data import write_tables

from support.classifiers import COMPARABLE, write_model
from support.processes import Hosts
from support.trees import Tree


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reviews")
    write_tables(folder)
    return folder


@pytest.fixture(scope="session")
def channels(tmp_path_factory, reviews):
    @functools.cache
    def for_model(family="bert", dropout=False):
        model = write_model(tmp_path_factory.mktemp(family), family, dropout)
        return {"training": reviews, "model_name_or_path": model}

    return for_model


@pytest.fixture(scope="session")
def unsplit(tmp_path_factory, channels):
    """One process's run of COMPARABLE."""

    @functools.cache
    def for_model(family="bert"):
        folder = tmp_path_factory.mktemp("unsplit")
        sent = COMPARABLE | {"per_device_train_batch_size": 16}
        tree = Tree(folder / "ml").write(sent, channels=channels(family))
        assert Hosts(folder).run(tree) == [0]
        return tree

    return for_model
