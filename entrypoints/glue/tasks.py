"""The nine GLUE tasks."""

from dataclasses import dataclass

SINGLE_LABEL = "single_label_classification"
MULTI_LABEL = "multi_label_classification"
PAIR = (("sentence1",), ("sentence2",))


@dataclass(frozen=True)
class GlueTask:
    texts: tuple[tuple[str, ...], ...]
    """For each text, the names that its column has in the original files and on the Hub."""
    labels: tuple[str, ...]
    """In the Hub's order. A regression has none."""
    metrics: tuple[str, ...] = ("accuracy",)


_ENTAILMENT = ("entailment", "not_entailment")
TASKS = {
    "cola": GlueTask((("sentence",),), ("unacceptable", "acceptable"), ("matthews_correlation",)),
    "sst2": GlueTask((("sentence", "text"),), ("negative", "positive")),
    "mrpc": GlueTask(
        (("sentence1", "#1 string"), ("sentence2", "#2 string")),
        ("not_equivalent", "equivalent"),
        ("accuracy", "f1"),
    ),
    "qqp": GlueTask(
        (("question1",), ("question2",)), ("not_duplicate", "duplicate"), ("accuracy", "f1")
    ),
    "stsb": GlueTask(PAIR, (), ("pearson", "spearmanr")),
    "mnli": GlueTask(
        (("premise", "sentence1"), ("hypothesis", "sentence2")),
        ("entailment", "neutral", "contradiction"),
    ),
    "qnli": GlueTask((("question",), ("sentence",)), _ENTAILMENT),
    "rte": GlueTask(PAIR, _ENTAILMENT),
    "wnli": GlueTask(PAIR, _ENTAILMENT[::-1]),
}


def task_name(text: str) -> str:
    """As the Hub spells it, from that or from the name of GLUE's folder."""
    name = text.strip().lower().replace("-", "").replace("_", "")
    if name not in TASKS:
        raise ValueError("one of " + ", ".join(TASKS))
    return name
