"""The page about a run."""

import json
import shutil
import subprocess
import sys
import zipfile
from html.parser import HTMLParser
from pathlib import Path

import pytest

import trainshed
from support.trees import PROJECT
from trainshed.client.report.charts import thinned

MARKUP = "<script>alert(1)</script><img src=//example.invalid/x>\"'&amp;{{7*7}}"
SCRIPT = f"""
    import os, time
    if os.environ["RANK"] == "0":
        for step in range(1, 6):
            print(f"metrics: step={{step}} loss={{1 / step}} rows_per_second=40 <b>=1 odd=nan")
            print(f"accuracy is 0.{{step}}", os.environ["HF_TOKEN"], "\\x1b]0;title\\x07")
        open("../../printed", "w")
        time.sleep(600)
    while not os.path.exists("../../printed"):
        time.sleep(0.05)
    def load_batch():
        raise ValueError({MARKUP!r})
    load_batch()
"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += [name for name, _ in attributes]

    def handle_data(self, text):
        self.text += text


@pytest.fixture
def run(write):
    def run(script, **job):
        write({"src/main.py": script})
        return trainshed.run({"script": "main.py", "source": "src", **job}, engine="processes")

    return run


def test_a_failed_run_shows_its_curves_hosts_and_stack_and_text_stays_text(run, command):
    failed = run(
        SCRIPT,
        hosts=2,
        distribution="torch",
        environment={"HF_TOKEN": "hf_abcdefgh"},
        sagemaker={"metrics": {MARKUP: r"accuracy is (\S+)"}},
    )
    assert (failed.status().state, failed.status().exit_code) == ("Failed", 1)
    page = Page(command("report", failed.path).stdout.strip())
    assert page.text.split("Use of the machines")[0].count(" by ") == 2  # The rest are constant.
    for text in (
        "loss 0.2",
        "rows_per_second40",
        "<b>1",
        f"{MARKUP} 0.5",
        "Connected to 127.0.0.2",
    ):
        assert text in page.text
    assert f"ValueError: {MARKUP} [127.0.0.2, rank 1]" in page.text
    assert "line 11, in load_batch" in page.text
    assert page.text.count(" MiB") == 2
    assert "accuracy is 0.5 ****** \\x1b]0;title\\x07" in page.text
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    assert not {"src", "href", "xlink:href"} & set(page.attributes)


def test_a_hung_run_shows_where_it_stood(run):
    hung = run("import time\ndef stuck(): time.sleep(600)\nstuck()", settings={"hang_timeout": 1})
    stacks = Page(hung.report("page.html")).text.split("when the job was found hung")[1]
    assert "stuck" in stacks.split("Metrics")[0]


def test_files_that_a_script_has_garbled_get_a_note(run, tmp_path):
    ended = run("")
    output = next((ended.path / "hosts").iterdir()) / "output" / "data"
    rows = [{"step": 1, "flat": 0, "text": "a"}, {"step": 2, "flat": 0, "huge": 1e308}, [1], {}]
    (output / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)) + '\n{"step": 3, "fl')
    (output / "trainshed" / "other.json").write_text('{"format": 2}')
    (tmp_path / "private.json").write_text('{"salary": 5}')
    (output / "results.json").symlink_to(tmp_path / "private.json")
    (ended.path / "output" / "results.json").symlink_to(tmp_path / "private.json")
    page = Page(ended.report("page.html"))
    assert "svg" not in page.tags and "flat0" in page.text
    assert "Lines of metrics.jsonl that are not JSON with a step: 3." in page.text
    assert "trainshed/other.json is left out" in page.text
    assert "salary" not in page.text


def test_findings_time_use_and_flames_are_shown_and_the_score_leads(run):
    ended = run("print('metrics: step=1 loss=3 lr=1 eval_f1=.5\\nmetrics: step=2 loss=2 lr=2')")
    path = next(ended.path.glob("hosts/*/output/data/trainshed/*.json"))
    record = json.loads(path.read_text())
    now = record["timeline"][0]["time"]
    finding = {"time": now, "kind": "x", "text": MARKUP, "host": "", "ranks": [], "function": ""}
    parts = {"computing": 75, "data": 25}
    record |= {
        "findings": [finding],
        "account": {"seconds": 100, "parts": parts, "is_exact": True, "mfu": 0.41},
        "usage": {"time": [now, now + 5], "cpu_cores": [1, 3], "disk_gib": [9, 9.01]},
        "profile": {"computing;main (a.py)": 3, "data;main (a.py);<lambda> (a.py)": 1},
    }
    for number in range(2, 7):
        path.with_name(f"{number}.json").write_text(json.dumps(record | {"host": f"algo-{number}"}))
    path.write_text(json.dumps(record))
    page = Page(ended.report("page.html"))
    text = " ".join(page.text.split())
    in_order = ["eval_f1 0.5", MARKUP, "MFU 41.0%", "waiting for data 25%", "loss by step", "lr by"]
    in_order += ["Disk, GiB9", "busy cores by minute", "highest host", "<lambda> (a.py)"]
    assert sorted(in_order, key=text.index) == in_order
    assert (text.count(MARKUP), text.count("MFU"), page.tags.count("svg")) == (1, 6, 3)


def test_a_language_models_answers_are_shown_as_text(run):
    entry = {"prompt": "Why?", "expected": "Because."}
    entry["before"] = {"text": MARKUP, "has_ended": False}
    entry["after"] = {"text": "That is why.", "has_ended": True}
    ended = run(f"""
        import json, os
        with open(os.environ["SM_OUTPUT_DATA_DIR"] + "/generations.json", "w") as file:
            json.dump([{entry!r}], file)
    """)
    page = Page(ended.report("page.html"))
    shown = " ".join(page.text.split("Answers before and after")[1].split())
    assert f"{MARKUP} (cut off at the limit) That is why. Because." in shown
    assert "script" not in page.tags


def test_a_long_curve_keeps_its_spikes_and_its_ends():
    series = dict.fromkeys(range(100_000), 1.0) | {31_337: 50.0, 77_777: -3.0}
    points = thinned(series)
    assert len(points) < 700
    assert {(0, 1.0), (31_337, 50.0), (77_777, -3.0), (99_999, 1.0)} <= set(points)


def test_the_wheel_has_the_pages_template(tmp_path):
    for name in ("trainshed", "entrypoints"):
        shutil.copytree(PROJECT / name, name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(PROJECT / "pyproject.toml", ".")
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", *offline, "."], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wanted = {"client/report/page.html", "client/report/page.css", "py.typed"}
        assert {f"trainshed/{name}" for name in wanted} <= set(wheel.namelist())
