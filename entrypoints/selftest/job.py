"""The selftest job: each device, then the whole cluster, then each link."""

import contextlib
import json
import os

import torch

from trainshed.contract.errors import JobError

from ..shared.metrics import Metrics
from ..shared.run import Run
from ..shared.torch_ranks import Ranks
from .bandwidth import measure_allreduce, measure_links
from .declaration import SelftestOptions
from .device import check_arithmetic, check_memory, device_name, measure_gflops
from .findings import Measured, slow_hosts

FORMAT = 1


def test_cluster(run: Run) -> None:
    options = run.options.read(SelftestOptions)
    has_gpu = torch.cuda.is_available()
    ranks = Ranks(run, has_gpu)
    device = torch.device("cuda", run.local_rank) if has_gpu else torch.device("cpu")
    firsts = [rank for rank, local in enumerate(ranks.gather(run.local_rank)) if local == 0]
    measurements = 1 + (run.world_size > 1) + (len(firsts) > 1)
    seconds = options.seconds / measurements
    check_arithmetic(device)
    checked = check_memory(device)
    ranks.wait_for_all()  # All are measured under the same load.
    run.say(f"Every device computes correctly. Measuring for {options.seconds:g} s.")
    gflops = measure_gflops(device, seconds)
    run.report_step(1)
    figures, links = {}, []
    if run.world_size > 1:
        megabytes = options.megabytes or (512 if has_gpu else 16)
        message = torch.empty(int(megabytes * 2**20) // 4, device=device)
        figures["allreduce_gb_per_second"] = measure_allreduce(message, seconds)
        links = measure_links(message, seconds, firsts)
    host = os.environ["SM_CURRENT_HOST"]
    measured = ranks.gather(Measured(run.rank, host, device_name(device), checked, gflops, links))
    if run.is_main:
        _report(run, options, measured, figures)


def _report(
    run: Run, options: SelftestOptions, measured: list[Measured], figures: dict[str, float]
) -> None:
    for each in measured:
        links = "".join(f", a link of {speed:.3g} GB/s" for speed in each.links_gb_per_second)
        run.say(
            f"Rank {each.rank} on {each.host}, {each.device}: {each.gflops:,.0f} GFLOP/s{links}."
        )
    slow = slow_hosts(measured, options.slow_ratio)
    figures |= {"gflops": min(each.gflops for each in measured), "slow_hosts": len(slow)}
    if links_speeds := [speed for each in measured for speed in each.links_gb_per_second]:
        figures["link_gb_per_second"] = min(links_speeds)
    with contextlib.closing(Metrics(run, 0, None)) as metrics:
        metrics.log(1, figures)
        metrics.write_results(1, (), figures)
    details = {"format": FORMAT, "slow_hosts": slow, "ranks": [each._asdict() for each in measured]}
    (run.model_folder / "selftest.json").write_text(json.dumps(details, indent=2) + "\n")
    findings = "\n".join(f"{host} is slow: {what}." for host, what in slow.items())
    if slow and options.fail_if_slow:
        raise JobError(f"{findings}\nStart the job again, to get other hosts.")
    run.say(f"Warning: {findings}" if slow else "No host is slow.")
