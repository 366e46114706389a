"""The flags that mean something else here than to fairseq-train."""

import re
from collections.abc import Mapping

from trainshed.contract.errors import JobError, suggest


def _each(reason: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), reason)


NOT_NEEDED = {
    **_each(
        "`train` starts and connects the processes",
        "distributed_rank distributed_init_method distributed_port distributed_num_procs "
        "distributed_no_spawn device_id nprocs_per_node",
    ),
    **_each(
        "rank 0 keeps the checkpoints that it needs in the checkpoint folder",
        "save_dir keep_interval_updates keep_interval_updates_pattern keep_last_epochs "
        "keep_best_checkpoints no_epoch_checkpoints no_last_checkpoints no_save_optimizer_state "
        "checkpoint_suffix checkpoint_shard_count load_checkpoint_on_all_dp_ranks "
        "write_checkpoints_asynchronously",
    ),
    **_each(
        "BLEU is measured on the best translation of every sentence, made without the reference",
        "path model_overrides results_path nbest score_reference prefix_size print_alignment "
        "print_step replace_unk retain_iter_history num_shards shard_id scoring sacrebleu "
        "decoding_format eos_token",
    ),
    **_each("the metrics are in the log and in metrics.jsonl", "log_file reset_logging"),
    **_each("fairseq no longer uses it", "no_early_stop fast_stat_sync"),
    "dataset_impl": "the data's format is detected",
    "fix_batches_to_gpus": "the data is memory-mapped, so no rank has to read it again",
    "suppress_crashes": "a crash always fails the job",
}
"""By fairseq's own attribute name. Such a flag is logged with its reason, and has no effect."""

LEAVE_THE_RESULT = re.compile(
    r"help|scoring|max_epoch|max_update|total_num_update|stop_.*|patience"  # limits
    r"|max_tokens|batch_size|update_freq"  # compared as one batch size
    r"|.*_path|ema_seed_model|restore_file|continue_once|finetune_from_model|.*_subsets?"  # places
    r"|reset_.*|no_save|save_.*|validate_.*|.*_valid|skip_invalid_.*|eval_.*|report_accuracy"
    r"|num_workers|data_buffer_size|use_old_adam|fp16_.*|.*_activations|min_params_to_wrap"
)
"""The flags of training that may change from one run of a job to the next."""

REFUSED = {
    "tpu": "SageMaker has no TPUs",
    **_each(
        "only plain data-parallel training is supported",
        "pipeline_model_parallel model_parallel_size zero_sharding cpu_offload use_sharded_state",
    ),
    "use_plasma_view": "it needs a library that no longer exists",
    "quantization_config_path": "a model that is being quantised cannot be resumed",
    "profile": "run fairseq-train itself to profile it",
    "constraints": "the test set has no constraints",
    **_each(
        "building a model from a checkpoint's own options can run its code", "lm_path lm_weight"
    ),
}

TASKS = (
    *("translation", "translation_lev"),
    *("translation_from_pretrained_bart", "translation_from_pretrained_xlm"),
)
_REFUSED_ARCHITECTURES = {
    r"(levenshtein|insertion)_transformer.*": "it needs libnat, which this fairseq lacks",
    r"(transformer|fconv|lstm|lightconv)_u?lm(_.*)?|hf_gpt2.*|dummy_model": (
        "it is a language model, and only translation is supported"
    ),
    r"masked_lm|(bert|xmod)_(base|large).*|(roberta|xlm)(_base|_large|_prenorm)?": (
        "it is only an encoder, and only translation is supported"
    ),
    r"(wav2vec|hubert|tacotron|tts_|fastspeech|s2t_|s2ut_|s2spect_|convtransformer|xm_).*": (
        "it is for speech, and only the translation of text is supported"
    ),
    r"multilingual_transformer.*": "only one pair of languages is supported",
    r"model_parallel_.*|.*_pipeline_parallel": "only plain data-parallel training is supported",
}


def refuse_unsupported(flags: Mapping[str, str]) -> None:
    task, arch = flags.get("task", TASKS[0]), flags.get("arch", "")
    if task not in TASKS:
        raise JobError(
            f"Hyperparameter 'task': {task} is not supported.{suggest(task, TASKS)}\n"
            f"This model only translates text. The choices are: {', '.join(TASKS)}.",
            hyperparameter="task",
        )
    for pattern, reason in _REFUSED_ARCHITECTURES.items():
        if re.fullmatch(pattern, arch):
            raise JobError(
                f"Hyperparameter 'arch': {arch} is not supported: {reason}.", hyperparameter="arch"
            )
