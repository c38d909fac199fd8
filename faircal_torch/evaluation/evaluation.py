"""What `evaluate` returns: the results, with their words, pictures and files."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.files import FileKind, StrPath, atomic_folder
from ..data.table_writing import table_kind, write_table
from .frames import FRAMES, Frames
from .report import formats, tables, verdict
from .report.notes import collect_notes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FILES = {
    "report.html": FileKind.starting("a report", rb"\s*<!doctype html.*Made by faircal-torch"),
    "provenance.json": FileKind.starting("a report's record", rb'\{\s*"date".*"faircal-torch"'),
    "charts/*.svg": FileKind.starting("a report's chart", rb".*<dc:title>faircal-torch<"),
    "tables/*.tex": FileKind.starting("a report's table", rb"% Made by faircal-torch"),
    **{f"{name}.csv": table_kind("a report's table", header) for name, header in FRAMES.items()},
}


class Evaluation(Frames):
    """What `evaluate` found. `print` gives the finding and tables; `save` writes the report."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.notes += collect_notes(self)

    def __str__(self) -> str:
        return formats.as_text(self.finding, tables.main(self).values(), self.notes)

    @property
    def finding(self) -> list[str]:
        """The result in plain words: a headline, then paragraphs."""
        return verdict.describe(self)

    def plot(self) -> "Figure":
        """Each group's false match rate before and after, as a matplotlib figure."""
        from .report.charts import errors_by_group

        return errors_by_group(self, "fpr")

    def charts(self) -> dict[str, "Figure"]:
        """Every chart of the report as a matplotlib figure, by the name of its file."""
        from .report.charts import every_chart

        return {chart.name: chart.figure for chart in every_chart(self)}

    def save(self, folder: StrPath) -> Path:
        """Write `report.html`, and its tables and charts as files. Returns the page's path."""
        from .report.page import render

        page, pictures = render(self)
        texts = {
            "report.html": page,
            "provenance.json": json.dumps(self.provenance, indent=2, default=str),
        }
        texts |= {f"charts/{name}.svg": svg for name, svg in pictures.items()}
        texts |= {
            f"tables/{name}.tex": formats.as_latex(t) for name, t in tables.main(self).items()
        }
        with atomic_folder(folder, FILES) as scratch:
            for name, text in texts.items():
                (scratch / name).parent.mkdir(exist_ok=True)
                (scratch / name).write_text(text, encoding="utf-8", errors="backslashreplace")
            for name in FRAMES:
                write_table(getattr(self, name), scratch / f"{name}.csv")
        return Path(folder, "report.html")
