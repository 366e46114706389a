"""A model's options are declared once, as a dataclass."""

import dataclasses

import pytest

from trainshed.contract.errors import JobError
from trainshed.contract.values import number, whole_number
from trainshed.dispatch.declaration import Model, option, options_of, result_options_of


@dataclasses.dataclass(frozen=True)
class Shared:
    seed: int = option(whole_number(0), 0, "For new weights.", shapes_result=True)
    log_steps: int = option(whole_number(1), 50, "Steps between lines.")


@dataclasses.dataclass(frozen=True)
class Own(Shared):
    log_steps: int = option(whole_number(1), 10, "Steps between lines.")
    learning_rate: float = option(number(0), 0.1, "The peak.", older_names=("lr",))


MODEL = Model("toy", "torch", "torch", (), options_of(Own), {}, frozenset(), passes_on_options=True)


def test_hyperparameters_fill_the_dataclass_and_its_base():
    options = MODEL.parse_options([("lr", "1e-3"), ("seed", "7")])
    assert options.read(Own) == Own(seed=7, log_steps=10, learning_rate=0.001)
    assert options.read(Shared) == Shared(seed=7, log_steps=10)


def test_the_declaration_lists_a_models_own_options_first():
    assert [each.name for each in MODEL.options] == ["learning-rate", "seed", "log-steps"]
    assert result_options_of(Own) == ("seed",)


def test_options_that_are_passed_on_are_refused_as_the_user_spelled_them():
    options = MODEL.parse_options([("max_epoch", "many")])
    assert str(options.unknown("max-epoch", ["max-epochs"])) == (
        "Hyperparameter 'max_epoch' is not an option of the toy model. Did you mean 'max-epochs'?"
    )
    with pytest.raises(JobError, match="'max_epoch': expected a whole number of at least 1"):
        options.parse("max-epoch", whole_number(1))
