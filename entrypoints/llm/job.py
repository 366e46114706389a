"""The llm job from start to end: tokens, the model, training, and its answers before and after."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trainshed.checkpoints.recipes import digest
from trainshed.contract.errors import JobError

from ..shared.hugging_face.arguments import require_metric
from ..shared.hugging_face.hardware import Hardware
from ..shared.hugging_face.phases import run_phases
from ..shared.hugging_face.replica import Replica
from ..shared.hugging_face.reports import Reports
from ..shared.hugging_face.task import identity_of
from ..shared.run import Run
from ..shared.shards import complete_channels
from ..shared.torch_ranks import Ranks
from . import memory
from .adapter import add_adapter
from .base import DTYPES, BaseModel
from .data import Data, prepare_data
from .export import export_adapter, export_model
from .network import Network, NetworkReplica
from .options import LlmOptions
from .samples import Samples
from .tasks import Preferences, Supervised

_LEARNING_RATES = {("sft", True): 1e-4, ("dpo", False): 1e-6, ("dpo", True): 1e-5}
"""By the method and use_peft, where the option's own default does not suit."""


def fine_tune(run: Run, options: LlmOptions) -> None:
    hardware = Hardware(run, options)
    ranks = Ranks(run, hardware.has_gpu)
    complete_channels(run, ranks)
    options = replace(options, do_train=options.do_train is not False)
    base = BaseModel(run, options)
    if options.max_length > base.positions:
        run.say(f"max_length is lowered to {base.positions}, which is all that the model takes.")
        options = replace(options, max_length=base.positions)
    data = prepare_data(run, ranks, options, base.encoder)
    if data.train.tokens.summary.has_chats:
        base.adopt_template(data.train.tokens.summary.has_tools)
    options = _suited_to_data(run, options, data)
    if hardware.has_gpu:
        _say_memory(run, options, base, hardware)

    network, adapter = _build_network(run, options, base, hardware)
    identity = _identity(network.model, options)
    replica = NetworkReplica(run, options, ranks, hardware, network)

    def export(replica: Replica, folder: Path) -> None:
        if run.is_main or replica.is_sharded:
            _export(replica, options, base, adapter, folder)

    task_class = Preferences if options.method == "dpo" else Supervised
    task = task_class(options, data, identity, export)
    samples = Samples(base, data.validation or data.train, options)
    before = samples.generate(replica)  # A checkpoint has not been loaded yet.

    def show_answers(reports: Reports) -> None:
        if before:
            after = samples.generate(replica) if options.do_train else before
            reports.write("generations.json", samples.as_json(before, after))

    how = str(options.method).upper() + " and LoRA" * options.use_peft
    subject = f"{type(network.model).__name__}, fine-tuned with {how}."
    run_phases(task, replica, "text-generation", subject, show_answers)


def _suited_to_data(run: Run, options: LlmOptions, data: Data) -> LlmOptions:
    method = "dpo" if data.train.tokens.summary.is_preference else "sft"
    options = replace(options, method=method)
    if "learning-rate" not in run.options.spelling:
        rate = _LEARNING_RATES.get((method, options.use_peft), options.learning_rate)
        options = replace(options, learning_rate=rate)
    if method == "dpo":
        names = ("packing", "packing-strategy", "assistant-only-loss", "completion-only-loss")
        run.say_not_needed(names, "DPO scores the whole answers of each pair")
        options = replace(options, packing=False)
        require_metric(options, ("perplexity", "reward_accuracy", "reward_margin"))
    else:
        run.say_not_needed(["beta"], "the data has no preferences")
        require_metric(options, ("perplexity",))
    if options.metric_for_best_model == "perplexity":
        options = replace(options, greater_is_better=False)
    evaluates = options.do_eval or options.eval_strategy != "no" or options.eval_on_start
    if data.validation is None and (evaluates or not options.do_train):
        raise JobError("There is nothing to evaluate on. Add a channel named validation.")
    return replace(options, do_eval=bool(data.validation) and options.do_eval is not False)


def _say_memory(run: Run, options: LlmOptions, base: BaseModel, hardware: Hardware) -> None:
    if shape := memory.shape_of(base.config.to_dict()):
        estimate = memory.estimate(shape, options, run.world_size, options.method == "dpo")
        run.say(estimate.describe())
        if warning := estimate.warning(torch.cuda.mem_get_info(hardware.device)[1]):
            run.warn(warning)


def _build_network(
    run: Run, options: LlmOptions, base: BaseModel, hardware: Hardware
) -> tuple[Network, Any]:
    """With the adapter's configuration, if there is one."""
    model, adapter, reference = base.load_model(hardware), None, None
    if options.use_peft:
        if base.has_new_stop_token:
            run.say("The head gets an adapter too, so that it can learn the template's stop token.")
        adapter = add_adapter(model, options, also_on_head=base.has_new_stop_token)
        adapter.base_model_name_or_path = options.model_name_or_path
    if options.method == "dpo":
        is_base_kept = options.use_peft and not options.lora_modules_to_save
        reference = model if is_base_kept else base.load_model(hardware)
    network = Network(model, reference, with_router_loss=options.router_aux_loss_coef > 0)
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    run.say(
        f"The method is {options.method}, on {trained:,} weights, at a learning rate of "
        f"{options.learning_rate:g}."
    )
    if network.scorer.needs_padding:
        run.say(f"In a {model.config.model_type} model, each example gets a padded row of its own.")
    return network, adapter


def _identity(model: Any, options: LlmOptions) -> dict[str, Any]:
    named = model.named_parameters()
    trained = [f"{name} {list(each.shape)}" for name, each in named if each.requires_grad]
    return identity_of(model, options.method) | {"set of trained weights": digest(trained)}


def _export(
    replica: Replica, options: LlmOptions, base: BaseModel, adapter: Any, folder: Path
) -> None:
    run, model = replica.run, replica.module.model
    if run.is_main:
        base.save_all_but_weights(folder)
    if adapter:
        place = run.output_folder / "adapter" if options.merge_weights else folder
        export_adapter(model, adapter, place if run.is_main else None)
    if options.merge_weights:
        asked = options.export_dtype
        dtype = getattr(torch, asked) if asked else DTYPES[replica.hardware.precision]
        export_model(model, dtype, folder if run.is_main else None)
