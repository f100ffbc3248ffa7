"""One page that needs no other file, no network and no script."""

import time
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from validator.core.paths import shown
from validator.core.results import ModelResult, Report, Verdict
from validator.core.text import printable, spans
from validator.report import charts
from validator.report.charts import CloseUp, close_up
from validator.report.replay import check_command
from validator.report.wording import (
    WORST_FIRST,
    agreed,
    by_size,
    cap_advice,
    coverage,
    figure,
    left_out,
    likeness,
    tally,
    title,
    verdict_label,
    why_unchecked,
)


@dataclass(frozen=True)
class _ShapeCharts:
    shape: str
    errors: charts.ErrorChart
    rows: charts.RowMap | None


@dataclass(frozen=True)
class _Section:
    result: ModelResult
    shapes: tuple[_ShapeCharts, ...]
    close_up: CloseUp | None
    commands: tuple[tuple[str, str], ...]


def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("validator.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"agreed": agreed, "coverage": coverage, "figure": figure, "model_title": title}
    environment.filters["likeness"] = likeness
    environment.filters |= {"cap_advice": cap_advice, "shown": shown, "spans": spans, "verdict_label": verdict_label}
    environment.globals["area"] = charts
    return environment


def html_page(report: Report) -> str:
    results = sorted(report.models, key=lambda result: WORST_FIRST.index(result.verdict))
    finished = max((result.finished_at for result in results), default=0)
    return (
        templates()
        .get_template("page.html")
        .render(
            left_out=left_out(report),
            report=report,
            sections=[_section(result, report) for result in results],
            tally=tally(results),
            has_agreement=any(result.agreement for result in results),
            has_baseline=any(result.against_baseline for result in results),
            problem=why_unchecked(report),
            finished=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(finished)) if finished else None,
        )
    )


def _as_text(value: Any) -> Any:
    return value if isinstance(value, Markup) else printable(str(value))


def _section(result: ModelResult, report: Report) -> _Section:
    cap = result.safe_batch_size if result.verdict is Verdict.BATCH_DIVERGENT else None
    groups = {
        shape: by_size(measurement for measurement in result.measurements if measurement.shape == shape)
        for shape in dict.fromkeys(measurement.shape for measurement in result.measurements)
    }
    shapes = tuple(
        _ShapeCharts(shape, charts.error_chart(sizes, cap), charts.row_map(sizes))
        for shape, sizes in sorted(groups.items(), key=lambda group: not any(at.over_limit for at in group[1]))
    )
    commands = [("Build a right engine", result.next_step)] if result.next_step else []
    if result.seed is not None and result.verdict is not Verdict.HEALTHY:
        again = check_command(result, report.triton, report.versions.get("image"))
        commands.append((again.purpose, again.line))
    return _Section(result, shapes, close_up(result.evidence) if result.evidence else None, tuple(commands))
