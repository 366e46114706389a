"""Public inference.py files, unchanged, under our server and under AWS's toolkits.

    python benchmarks/serving/published_handlers.py TOOLKITS TRANSFORMERS_4 EXAMPLES DISTILBERT T5

servers.py says what TOOLKITS is. The Hugging Face toolkit needs transformers 4, so its side runs
with TRANSFORMERS_4, a folder from `pip install --target`. EXAMPLES is a clone of
aws/amazon-sagemaker-examples, on its branch `main`. DISTILBERT is a folder of a text classifier,
and T5 one of t5-small.
"""

import io
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from servers import HUGGING_FACE, OURS, TORCHSERVE, first_answer, model_root, running

JSON, NPY, CSV = "application/json", "application/x-npy", "text/csv"
DIGITS = np.random.default_rng(0).random((2, 1, 28, 28), np.float32)


class Case(NamedTuple):
    files: list[str]
    """The handler first."""
    toolkit: str
    requests: list[tuple[bytes | str, str, str]]
    weights: Path | None = None
    needs_transformers_4: bool = False


def cases(distilbert, t5):
    np.save(array := io.BytesIO(), DIGITS)
    digits = json.dumps({"inputs": DIGITS.tolist()})
    mnist = "training/distributed_training/pytorch/data_parallel/mnist/code"
    translate = {"inputs": "translate English to German: The house is small."}
    beams = {"parameters_list": [{"num_beams": 2, "max_length": 12}]}
    return [
        Case(["frameworks/pytorch/code/inference.py"], TORCHSERVE, [(digits, JSON, JSON)]),
        Case(
            [f"{mnist}/inference.py", f"{mnist}/model_def.py"],
            TORCHSERVE,
            [(array.getvalue(), NPY, NPY), (json.dumps(DIGITS.tolist()), JSON, JSON)],
        ),
        Case(
            ["advanced_functionality/huggingface_byo_scripts_and_data/source/inference.py"],
            HUGGING_FACE,
            [(json.dumps(translate), JSON, JSON), (json.dumps(translate | beams), JSON, JSON)],
            t5,
        ),
        Case(
            ["sagemaker-inference-recommender/huggingface-inference-recommender/code/inference.py"],
            HUGGING_FACE,
            [("A fine film.\nA dull one.", CSV, JSON)],
            distilbert,
            needs_transformers_4=True,  # Version 5 ignores its return_all_scores.
        ),
    ]


def lay_out(case, examples, model):
    (model / "code").mkdir()
    namespace = {"__name__": "network"}
    for name in case.files:
        text = subprocess.check_output(["git", "-C", examples, "show", f"HEAD:{name}"])
        (model / "code" / Path(name).name).write_bytes(text)
    if not case.weights:
        exec(text, namespace)
        torch.manual_seed(0)
        torch.save(namespace["Net"]().state_dict(), model / "model.pth")


def answers(name, case, root, toolkits, libraries):
    with running(name, root, toolkits, libraries=libraries) as server:
        for request in case.requests:
            status, body = first_answer(server, *request)
            assert status == 200, (name, body, server.log.read_text()[-2000:])
            yield np.load(io.BytesIO(body)).tolist() if request[2] == NPY else json.loads(body)


def are_equal(ours, theirs):
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return are_equal(sorted(ours.items()), sorted(theirs.items()))
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(are_equal, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, abs_tol=1e-6)
    return ours == theirs


def main(toolkits, transformers_4, examples, distilbert, t5):
    differing = 0
    for case in cases(distilbert, t5):
        with model_root(None, case.weights) as root:
            lay_out(case, examples, root / "model")
            theirs_need = transformers_4 if case.toolkit == HUGGING_FACE else None
            ours_need = transformers_4 if case.needs_transformers_4 else None
            ours = list(answers(OURS, case, root, toolkits, ours_need))
            theirs = list(answers(case.toolkit, case, root, toolkits, theirs_need))
        is_equal = are_equal(ours, theirs)
        differing += not is_equal
        print(f"{case.files[0]}: {'the same as' if is_equal else 'NOT as'} under {case.toolkit}.")
        print(f"  {str(ours)[:200]}" + ("" if is_equal else f"\n  {str(theirs)[:200]}"), flush=True)
    return differing


if __name__ == "__main__":
    sys.exit(main(*(Path(each).resolve() for each in sys.argv[1:])))
