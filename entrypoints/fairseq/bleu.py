"""Translates the scored split, spread over the ranks, and measures sacreBLEU on plain text."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from fairseq import utils
from fairseq.data import data_utils
from sacrebleu.metrics import BLEU

from ..shared.run import Run
from ..shared.text import read_lines
from ..shared.torch_ranks import Ranks
from .binarise import REFERENCES, build_tokenizer
from .corpus import Corpus
from .declaration import FairseqOptions

UNKNOWN = "UNKNOWN"
_SAMPLES_SHOWN = 3


def measure_bleu(
    run: Run, ranks: Ranks, trainer: Any, corpus: Corpus, data: Path
) -> dict[str, float]:
    """The result on rank 0, and nothing on the others."""
    task, cfg = trainer.task, trainer.cfg
    mine = _translate(trainer, corpus)
    translated = sorted(pair for share in ranks.gather(mine) for pair in share)
    if not run.is_main:
        return {}
    tokenizer = build_tokenizer(run.options.read(FairseqOptions), corpus.source, corpus.target)
    is_chosen = "tokenizer" in run.options.spelling
    decode = build_decoder(cfg, task.target_dictionary, tokenizer, corpus.is_binary, is_chosen)
    dataset = task.dataset(corpus.scored)
    if corpus.is_binary:
        references = [decode(dataset.tgt[i].tolist(), "UNKNOWNINREFERENCE") for i, _ in translated]
    else:
        lines = list(read_lines(data / REFERENCES))
        references = [lines[index] for index, _ in translated]
    hypotheses = [decode(tokens, UNKNOWN) for _, tokens in translated]
    # A sentence that was skipped for its length keeps its line, empty.
    by_index = dict(zip((index for index, _ in translated), hypotheses, strict=True))
    text = "".join(f"{by_index.get(index, '')}\n" for index in range(len(dataset)))
    (run.output_folder / f"translations.{corpus.target}").write_text(text, "utf-8")
    if not cfg.common_eval.quiet:
        for hypothesis, reference in zip(hypotheses[:_SAMPLES_SHOWN], references, strict=False):
            run.say(f"Translation: {hypothesis}\n  Reference: {reference}")
    metric = BLEU(tokenize="zh" if corpus.target.lower().startswith("zh") else "13a")
    score = metric.corpus_score(hypotheses, [references])
    run.say(f"On {corpus.scored}: {score} ({metric.get_signature()})")
    return {"bleu": round(score.score, 2), "bleu_sentences": len(hypotheses)}


def _translate(trainer: Any, corpus: Corpus) -> list[tuple[int, list[int]]]:
    task, cfg, model = trainer.task, trainer.cfg, trainer.get_model()
    batches = trainer.get_valid_iterator(corpus.scored, disable_iterator_cache=True)
    model.eval()
    model.prepare_for_inference_(cfg)
    generator = task.build_generator([model], cfg.generation)
    utils.set_torch_seed(cfg.common.seed)  # For sampling.
    translated = []
    for sample in batches.next_epoch_itr(shuffle=False, set_dataset_epoch=False):
        if not sample:  # The filling that gives all ranks equally many batches.
            continue
        sample = utils.move_to_cuda(sample) if trainer.cuda else sample
        with torch.no_grad():
            beams = task.inference_step(generator, [model], sample)
        for index, beam in zip(sample["id"].tolist(), beams, strict=True):
            translated.append((index, beam[0]["tokens"].tolist()))
    return translated


def build_decoder(
    cfg: Any, dictionary: Any, tokenizer: Any, is_binary: bool, is_chosen: bool
) -> Callable[[list[int], str], str]:
    """Unknown tokens are spelled differently on the two sides, so that they never match.

    `is_binary` says that the data was a data-bin, and `is_chosen` that the job named its tokenizer.
    """
    is_sentencepiece = is_binary and any(s.startswith("▁") for s in dictionary.symbols)
    subwords = cfg.common_eval.post_process or (
        "sentencepiece" if is_sentencepiece else "subword_nmt"
    )
    # SentencePiece restores the spaces itself.
    detokenise = subwords != "sentencepiece" or is_chosen

    def decode(tokens: list[int], unknown: str) -> str:
        text = data_utils.post_process(dictionary.string(tokens, unk_string=unknown), subwords)
        return str(tokenizer.decode(text) if detokenise else text)

    return decode
