"""Works out where the parts of the pipeline graph and of the timeline of runs go. The templates draw them as SVG."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from graphlib import CycleError, TopologicalSorter
from statistics import fmean

import statemachine as sm
from statemachine.model.overview.details import Pipeline

_WIDTH, _HEIGHT, _COLUMN_GAP, _ROW_GAP, _MARGIN = 184, 52, 56, 16, 3
_THINNEST_BAR = 0.8


@dataclass
class Graph:
    """A pipeline laid out from left to right. Each box is a job with its top left corner, and each arrow a path."""

    boxes: list[tuple[sm.JobInfo, int, int]]
    arrows: list[str]
    width: int
    height: int
    box_size = _WIDTH, _HEIGHT


def graph(pipeline: Pipeline) -> Graph:
    """Put each job one column after its latest dependency, in a row near those of its dependencies."""
    earlier: dict[str, list[str]] = {job.name: [] for job in pipeline.stages}
    for source, target in pipeline.edges:
        earlier[target].append(source)
    columns: dict[str, int] = {}
    try:
        order = list(TopologicalSorter(earlier).static_order())
    except CycleError:  # A job that waits keeps the edges of its earlier spec, beside those of an edit.
        order = sorted(earlier)
    for name in order:
        columns[name] = 1 + max((columns.get(each, -1) for each in earlier[name]), default=-1)
    sizes = Counter(columns.values())
    tallest, corners = max(sizes.values()), dict[str, tuple[int, int]]()
    for column in sorted(sizes):
        names = [name for name in earlier if columns[name] == column]
        names.sort(
            key=lambda name: (fmean([corners[each][1] for each in earlier[name] if each in corners] or [0]), name)
        )
        for row, name in enumerate(names):
            top = (row + (tallest - len(names)) / 2) * (_HEIGHT + _ROW_GAP)
            corners[name] = _MARGIN + column * (_WIDTH + _COLUMN_GAP), _MARGIN + round(top)
    return Graph(
        [(job, *corners[job.name]) for job in sorted(pipeline.stages, key=lambda job: corners[job.name])],
        [_arrow(corners[source], corners[target]) for source, target in pipeline.edges],
        max(x for x, _ in corners.values()) + _WIDTH + _MARGIN,
        max(y for _, y in corners.values()) + _HEIGHT + _MARGIN,
    )


def _arrow(source: tuple[int, int], target: tuple[int, int]) -> str:
    x1, y1, x2, y2 = source[0] + _WIDTH, source[1] + _HEIGHT // 2, target[0] - 2, target[1] + _HEIGHT // 2
    bend = _COLUMN_GAP // 2
    return f"M{x1} {y1}C{x1 + bend} {y1} {x2 - bend} {y2} {x2 - 6} {y2}H{x2}m-5 -4l5 4l-5 4"


@dataclass
class Timeline:
    """Runs on one axis of time. Each bar is a run with its offset and its length, as percentages of the axis."""

    bars: list[tuple[sm.IterationInfo, float, float]]
    start: datetime
    end: datetime


def timeline(runs: Sequence[sm.IterationInfo], now: datetime) -> Timeline:
    """Lay out runs between the first start and the last end. A run that has not started has no length."""
    spans = [(run.started_at, run.ended_at or now) if run.started_at else None for run in runs]
    start = min((span[0] for span in spans if span), default=now)
    end = max((span[1] for span in spans if span), default=now)
    scale = (100 - _THINNEST_BAR) / max((end - start).total_seconds(), 0.001)
    bars = []
    for run, span in zip(runs, spans, strict=True):
        offset = (span[0] - start).total_seconds() * scale if span else 0
        length = max((span[1] - span[0]).total_seconds() * scale, _THINNEST_BAR) if span else 0
        bars.append((run, round(offset, 2), round(length, 2)))
    return Timeline(bars, start, end)
