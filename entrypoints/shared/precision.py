"""Which half precision a GPU trains in, unless the job chooses."""

_FIRST_BF16_GENERATION = 8


def half_precision(capability: tuple[int, int]) -> str:
    return "bf16" if capability[0] >= _FIRST_BF16_GENERATION else "fp16"
