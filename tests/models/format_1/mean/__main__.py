from trainshed.contract.errors import JobError

from ..shared.channels import Search
from ..shared.metrics import Metrics
from ..shared.run import Run, run_model
from ..shared.text import read_lines
from ..shared.torch_ranks import Ranks
from .declaration import MODEL


def main(run: Run) -> None:
    search = Search("training", lambda file: file.name == "numbers.txt", "numbers.txt")
    file, own = search.open(run) / "numbers.txt", []
    for number, line in enumerate(read_lines(file), 1):
        if line.strip() and number % run.world_size == run.rank:
            try:
                own.append(float(line) / run.options.own["unit"])
            except ValueError:
                raise JobError(f"{file}, line {number}: expected a number.") from None
    total, count = Ranks(run, use_gpu=False).sum(sum(own), len(own))
    metrics = Metrics(run, step=0, resumed_from=None)
    metrics.log(1, {"mean": total / count})
    metrics.write_results(1, ("mean",), {})
    metrics.close()
    if run.is_main:
        (run.model_folder / "mean.txt").write_text(f"{total / count}\n")


run_model(MODEL, main)
