from trainshed.contract.values import number
from trainshed.dispatch.declaration import ChannelUse, Model, Option

from ..shared.metric_names import metric_regexes

MODEL = Model(
    name="mean",
    framework="torch",  # whose environment it gets
    engine="torch",  # or "mpi"
    telltale_keys=frozenset({"unit"}),  # a job with these needs no trainshed_model
    channels=(ChannelUse("training", "numbers.txt, with a number on each line."),),
    options=(Option("unit", number(0, exclusive=True), 1.0, "The numbers are divided by this."),),
    metrics=metric_regexes("mean"),
)
