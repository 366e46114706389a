"""The glue model's options."""

from dataclasses import dataclass

from trainshed.contract.values import boolean, number, one_of, whole_number
from trainshed.dispatch.declaration import option

from ..shared.hugging_face.options import Arguments
from .parallelism import Parallelism, parse_parallelism
from .tasks import MULTI_LABEL, SINGLE_LABEL, TASKS
from .tasks import task_name as parse_task_name


def _columns(text: str) -> tuple[str, ...]:
    names = tuple(name.strip(" \"'[]").lower() for name in text.split(","))
    if len(names) > 2 or not all(names):
        raise ValueError("one column's name, or two with a comma between them")
    return names


@dataclass(frozen=True)
class GlueOptions(Arguments):
    task_name: str | None = option(
        parse_task_name,
        None,
        "One of " + ", ".join(f"`{name}`" for name in TASKS) + ". Leave it out for your own data.",
    )
    do_predict: bool | None = option(boolean, None, "Write predictions for the test files.")
    max_seq_length: int = option(
        whole_number(4, 2**16),
        128,
        "Longer examples are cut, and counted in the log.",
        shapes_result=True,
    )
    pad_to_max_length: bool = option(
        boolean, False, "Pad every batch to that length, which is slower."
    )
    max_predict_samples: int | None = option(
        whole_number(1), None, "Predict only the first so many.", older_names=("max-test-samples",)
    )
    train_file: str | None = option(
        str, None, "One file to train on: a path, or a name in a channel."
    )
    validation_file: str | None = option(str, None, "One file to evaluate on.")
    validation_split_percentage: float | None = option(
        number(0, 99),
        None,
        "Held out if there is no validation data. By default 10, and at most 10,000 texts.",
        shapes_result=True,
    )
    test_file: str | None = option(str, None, "One file to predict.")
    text_columns: tuple[str, ...] | None = option(
        _columns, None, "One or two names, with a comma between them."
    )
    label_column: str | None = option(
        lambda text: text.strip().lower(), None, "By default `label`, or GLUE's name for it."
    )
    problem_type: str | None = option(
        one_of(SINGLE_LABEL, MULTI_LABEL, "regression"),
        None,
        f"`single_label_classification`, `{MULTI_LABEL}` or `regression`. By default, the "
        "labels decide.",
    )
    dataset_name: str = option(
        str,
        "nyu-mll/glue",
        "The Hub's data set, as Parquet files, for a job without data channels.",
    )
    dataset_config_name: str | None = option(str, None, "Its folder there. By default, the task's.")
    mp_parameters: Parallelism | None = option(
        parse_parallelism, None, "Divides the model into pipeline stages."
    )
