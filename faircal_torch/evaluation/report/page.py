"""The report: one HTML file that needs no network and runs no script."""

import io
import warnings
from base64 import b64encode
from importlib.resources import files

import jinja2
import matplotlib
from matplotlib.figure import Figure

from ..frames import Frames
from ..metrics import percent
from . import claims, curves, tables, verdict
from .charts import every_chart


def render(result: Frames) -> tuple[str, dict[str, str]]:
    """The report's HTML, and the SVG of each of its charts by name."""
    # Text stays text in the SVG, and a fixed salt makes one seed give one file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "faircal"}):
        charts = every_chart(result)
        pictures = {chart.name: _svg(chart.figure) for chart in charts}
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(source).render(
        result=result,
        finding=verdict.describe(result),
        rate=percent(result.fpr),
        tables=tables,
        charts=charts,
        encoded={name: b64encode(svg.encode()).decode() for name, svg in pictures.items()},
        least_change=percent(claims.LEAST_CHANGE),
        fewest_in_bin=curves.FEWEST_IN_BIN,
    )
    return page, pictures


def _svg(figure: Figure) -> str:
    svg = io.StringIO()
    with warnings.catch_warnings():
        # The browser draws the text, so a script that matplotlib's font lacks is no loss.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": "faircal-torch"})
    return svg.getvalue()
