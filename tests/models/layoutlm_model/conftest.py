import functools

import pytest

from support.documents import invoices, write_model


@pytest.fixture(scope="session")
def pages(tmp_path_factory):
    """The channels of 24 invoices to train on, and 7 to evaluate."""
    folder = tmp_path_factory.mktemp("invoices")
    invoices.write_invoices(folder)
    return {name: folder / name for name in ("textract", "images", "train", "validation")}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The channel of a tiny model."""

    @functools.cache
    def channel(family, dropout=0.0):
        return {"model_name_or_path": write_model(tmp_path_factory.mktemp(family), family, dropout)}

    return channel
