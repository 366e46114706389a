"""Runs the tutorial's interrupted job, and draws the README's pictures of it: `make pictures`.

It needs Docker with the image, and Chromium. An argument names another image than trainshed:cpu.
"""

import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text
from tutorial import PROJECT, stand_in_for_the_clone, steps

PICTURES = PROJECT / "docs" / "pictures"
COMMAND = "trainshed run job.yaml --hosts 2 --fault spot --fault-on-line eval_accuracy"
_COLUMNS = 104
# The picture has only these lines of the log, each in the style of the first that it matches.
_STYLES = {
    r"^trainshed: (Fault|Resuming)": "yellow",
    r"^trainshed: (It resumed|Completed)": "bold green",
    r"^algo-1 .* auto_resume: ": "cyan",
    r"^algo-1 .*'eval_loss'.*'epoch': '(1|2|10)'": "",
    r"^algo-\d .* Starting train.py|^algo-1 .* Where this": "dim",
}


def run_the_job(folder: Path, image: str) -> str:
    stand_in_for_the_clone(folder)
    script = ""
    for step in steps():
        script += step.commands
        if "trainshed init" in step.commands:
            break
    script += f"{COMMAND} --output runs/spot --set image=$0 2>&1\ntrainshed report runs/spot"
    variables = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "XDG_STATE_HOME": str(folder / "state"),
    }
    return subprocess.check_output(
        ["bash", "-ec", script, image], cwd=folder, env=os.environ | variables, text=True
    )


def draw_the_log(log: str) -> None:
    console = Console(record=True, width=_COLUMNS, file=io.StringIO())
    console.print(Text(f"$ {COMMAND}", "bold"))
    for line in log.splitlines():
        styles = [style for pattern, style in _STYLES.items() if re.search(pattern, line)]
        if styles:
            console.print(Text(line, styles[0]), no_wrap=True, overflow="ellipsis")
    picture = console.export_svg(title="From the log of a rehearsal", unique_id="log")
    without_downloads = re.sub(r"@font-face \{.*?\}", "", picture, flags=re.S)
    (PICTURES / "run.svg").write_text(without_downloads, "utf-8")


def draw_the_report(page: Path, profile: Path) -> None:
    options = [
        *("--headless", "--no-sandbox", "--hide-scrollbars", "--disable-lcd-text"),
        *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"),
        f"--user-data-dir={profile}",
        "--window-size=1100,1110",
        "--force-device-scale-factor=0.8",
        f"--screenshot={PICTURES / 'report.png'}",
    ]
    subprocess.run(["chromium", *options, page.as_uri()], check=True, capture_output=True)


def main(image: str = "trainshed:cpu") -> None:
    PICTURES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        draw_the_log(run_the_job(folder, image))
        draw_the_report(folder / "reviews/runs/spot/report.html", folder / "chromium")


if __name__ == "__main__":
    main(*sys.argv[1:])
