"""Metric curves as SVG. A metric's name is the user's text, so it stays out of the drawing."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import pygal
from markupsafe import Markup
from pygal.style import Style

from ..scores import SPLIT, prominence
from .evidence import Series

MAX_CHARTS = 60
PALETTE = (
    *("#2563eb", "#d97706", "#059669", "#9333ea", "#dc2626"),
    *("#0891b2", "#db2777", "#65a30d", "#78350f", "#475569"),
)
COLOURS = PALETTE[:4]
_MAX_POINTS = 600
_MOST_DOTS = 30
_NOT_PLOTTED = ("percent_done", "seconds_left", "epoch", "eval_samples", "eval_runtime")
_STYLE = Style(
    background="transparent",
    plot_background="transparent",
    foreground="#57606a",
    foreground_strong="#57606a",
    foreground_subtle="#d0d7de",
    guide_stroke_color="#e6e9ed",
    major_guide_stroke_color="#e6e9ed",
    font_family="system-ui, sans-serif",
    label_font_size=12,
    major_label_font_size=12,
    stroke_opacity=1,
    colors=PALETTE,
)


class Chart(NamedTuple):
    title: str
    axis: str
    figures: Mapping[str, float]
    """One for each curve, in the order of COLOURS: a metric's last, or a reading's mean."""
    svg: Markup | None
    """A constant, or a single point, is not drawn."""

    @property
    def is_throughput(self) -> bool:
        return self.title.endswith("_per_second")


def charts(metrics: Mapping[str, Series], axis: str) -> Iterator[Chart]:
    """loss, eval_loss and valid_loss share one."""
    families: dict[str, dict[str, Series]] = {}
    for name in sorted(metrics, key=prominence):
        if name not in _NOT_PLOTTED:
            title = SPLIT.sub("", name) or name
            is_full = len(families.get(title, ())) == len(COLOURS)
            families.setdefault(name if is_full else title, {})[name] = metrics[name]
    for title, family in families.items():
        last_values = {name: series[max(series)] for name, series in family.items()}
        varies = any(len(set(series.values())) > 1 for series in family.values())
        yield Chart(title, axis, last_values, draw(list(family.values())) if varies else None)


def thinned(series: Series) -> list[tuple[float, float]]:
    """Each stretch keeps its lowest and its highest point, so that no spike is lost."""
    points = sorted(series.items())
    if len(points) <= _MAX_POINTS:
        return points
    kept, width = {points[0], points[-1]}, -(-2 * len(points) // _MAX_POINTS)
    for start in range(0, len(points), width):
        stretch = sorted(points[start : start + width], key=lambda point: point[1])
        kept |= {stretch[0], stretch[-1]}
    return sorted(kept)


def draw(curves: Sequence[Series], from_zero: bool = False) -> Markup:
    chart = pygal.XY(
        width=480,
        height=250,
        margin=8,
        margin_right=24,
        style=_STYLE,
        show_legend=False,
        show_x_guides=False,
        max_scale=6,
        min_scale=3,
        truncate_label=-1,
        dots_size=2.5,
        js=[],
        range=(0, max(max(each.values()) for each in curves)) if from_zero else None,
        disable_xml_declaration=True,
        value_formatter=lambda value: f"{value:,.6g}",
        x_value_formatter=lambda value: f"{value:,.10g}",
    )
    for series in curves:
        points = thinned(series)
        chart.add("", points, show_dots=len(points) <= _MOST_DOTS, stroke_style={"width": 1.8})
    # Its script holds only settings for tooltips, which the page has no use for.
    return Markup(re.sub(r"<script.*?</script>|<!--.*?-->", "", chart.render(), flags=re.DOTALL))
