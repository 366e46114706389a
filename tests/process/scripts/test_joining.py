"""Ranks find each other as they do under torchrun, whatever library or launcher is in between."""

import json
import textwrap

import pytest

from support.processes import is_alive

TORCH = {"sagemaker_torch_distributed_enabled": "true"}
SUM = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    print("ranks:", int(total))
    dist.destroy_process_group()
"""


def with_shell(hosts, sent, shell, script):
    trees = hosts.trees(2, sent | {"sagemaker_program": "run.sh"})
    for tree in trees:
        tree.code.mkdir()
        (tree.code / "run.sh").write_text("set -e\n" + textwrap.dedent(shell))
        (tree.code / "fit.py").write_text(textwrap.dedent(script))
    return trees


def test_groups_follow_each_other_whichever_rank_is_late_and_on_any_port(hosts):
    script = """
        import datetime, os, time, torch, torch.distributed as dist
        for fold in range(6):
            if fold == 3:
                os.environ["MASTER_PORT"] = str(int(os.environ["MASTER_PORT"]) + 1)
            time.sleep(0.3 * (fold % 2 == int(os.environ["RANK"])))
            dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
            total = torch.tensor(fold)
            dist.all_reduce(total)
            print("sum", int(total))
            dist.destroy_process_group()
    """
    assert hosts.run(*hosts.trees(2, TORCH, script=script)) == [0, 0]
    assert all(f"sum {2 * fold}\n" in host.log for host in hosts.last for fold in range(6))


def test_the_store_outlives_rank_0_and_ends_with_the_job(hosts):
    script = """
        import os, psutil, torch.distributed as dist
        store, rank, _ = next(dist.rendezvous("env://"))
        if rank == 0:
            stores = [each.pid for each in psutil.Process().parent().children(recursive=True)
                      if each.cmdline()[-1].endswith("torch_store.py")]
            print(*stores, file=open("stores", "w"))
            store.set("pid", str(os.getpid()))
            store.get("seen")
        else:
            first = psutil.Process(int(store.get("pid")))
            store.set("seen", "yes")
            first.wait()
            print("afterwards:", store.get("seen"))
    """
    trees = hosts.trees(2, TORCH, script=script)
    assert hosts.run(*trees) == [0, 0]
    assert "afterwards: b'yes'" in hosts.last[1].log
    stores = (trees[0].code / "stores").read_text().split()
    assert stores
    assert not any(map(is_alive, stores))


def test_a_torch_whose_extension_aborts_alone_still_serves_the_store(hosts, tree):
    script = "import os, time\nwhile not os.path.exists('served'): time.sleep(0.02)"
    package = tree.write({"trainshed_processes_per_host": 2}, script=script).code / "torch"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "_C.py").write_text("import os; os.kill(os.getpid(), 9)")
    (package / "distributed.py").write_text(
        "is_available = lambda: True\nTCPStore = lambda *_, **__: open('served', 'w')"
    )
    assert hosts.run(tree) == [0]


@pytest.mark.parametrize(
    "shell",
    [
        "torchrun fit.py",
        # Its name is hidden, so the job's store has the port first.
        """
        ${UNSET}torch"run" --nnodes 2 --node_rank $RANK --master_addr $MASTER_ADDR \\
            --master_port $MASTER_PORT fit.py
        """,
    ],
    ids=["bare", "on the job's port"],
)
def test_a_scripts_own_torchrun_joins_the_hosts(hosts, shell):
    assert hosts.run(*with_shell(hosts, TORCH, shell, SUM)) == [0, 0]
    assert all("ranks: 2" in host.log for host in hosts.last)


@pytest.mark.parametrize(
    ("sent", "options", "ranks"),
    [
        (TORCH, "", 2),
        (
            {},
            "--num_machines 2 --num_processes 4 --machine_rank $SM_CURRENT_HOST_RANK "
            "--main_process_ip $MASTER_ADDR --main_process_port $MASTER_PORT",
            4,
        ),
    ],
    ids=["bare", "with the hosts"],
)
def test_accelerate_launch_joins_hosts_without_gpus(hosts, sent, options, ranks):
    script = """
        import accelerate, torch
        accelerate.PartialState()
        accelerator = accelerate.Accelerator()
        print("ranks:", int(accelerator.reduce(torch.ones(1), "sum")))
        accelerator.end_training()
    """
    assert hosts.run(*with_shell(hosts, sent, f"accelerate launch {options} fit.py", script)) == [
        0,
        0,
    ]
    assert all(f"ranks: {ranks}" in host.log for host in hosts.last)


def test_a_trainer_written_for_gpus_trains_one_model_under_dataparallel_and_resumes(hosts):
    script = """
        import json, torch, transformers
        config = transformers.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1,
                                         num_attention_heads=1, intermediate_size=8)
        rows = [{"input_ids": [1, n % 9], "labels": n % 2} for n in range(64)]
        for steps in (2, 4):
            options = transformers.TrainingArguments(
                "../../shared", max_steps=steps, bf16=True, learning_rate=0.1)
            model = transformers.BertForSequenceClassification(config)
            trainer = transformers.Trainer(model, options, train_dataset=rows)
            trainer.train(resume_from_checkpoint=steps == 4)
            trainer.accelerator.wait_for_everyone()
        result = [options.world_size, trainer.state.epoch, model.classifier.weight.tolist()]
        json.dump(result, open("result", "w"))
    """
    sent = {"sagemaker_distributed_dataparallel_enabled": "true"}
    trees = hosts.trees(2, sent, script=script)
    assert hosts.run(*trees) == [0, 0]
    first, second = (json.loads((tree.code / "result").read_text()) for tree in trees)
    assert first == second
    assert first[:2] == [2, 1.0]  # Four steps of 8 rows on each of two ranks.
