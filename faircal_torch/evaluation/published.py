"""The figures that the FairCal paper reports on RFW and BFW.

`published.csv` is from Salvador, Cairns, Voleti, Marshall and Oberman, "FairCal: Fairness
Calibration for Face Verification", ICLR 2022. Its values are in percent.
"""

from importlib.resources import files

import polars as pl

from ..core.errors import InputError
from ..core.origin import Origin

# No polars query may run at import: it starts threads, and polars then deadlocks after a fork.
_CSV = files(__package__).joinpath("published.csv").read_bytes()
_HEADERS = _CSV.decode().splitlines()[0].split(",")
PAPER_COLUMNS = _HEADERS[_HEADERS.index("method") + 1 :]
PAPER_GROUPS = {"rfw": 4, "bfw": 8}
OVERALL_COLUMNS = ("auroc", "tpr@0.1%", "tpr@1%")


def published_figures(
    dataset: str | None, origin: Origin | None, stated: str | None, n_groups: int
) -> pl.DataFrame:
    """The paper's rows for this data set and backbone; none unless both are the paper's.

    Args:
        dataset: The data set that the pair list was recognised as.
        origin: The backbone that the embeddings record.
        stated: The backbone that the user says made them.
        n_groups: Figures that compare groups are left out unless the groups are the paper's.
    """
    table = pl.read_csv(_CSV)
    rows = table.filter(pl.col("dataset") == (dataset or ""))
    recorded = origin.backbone if origin else ""
    if stated is not None:
        from ..faces import BACKBONES

        if stated not in rows["backbone"]:
            known = table.select(pl.format("{} on {}", "backbone", "dataset")).to_series()
            raise InputError(
                f"the paper has no figures for {stated!r} on this pair list; it has "
                f"{', '.join(known.unique(maintain_order=True))}"
            )
        if recorded != stated and recorded in BACKBONES:
            raise InputError(f"the embeddings were made by {recorded}, not by {stated}")
    rows = rows.filter(pl.col("backbone") == (stated or recorded))
    if n_groups != PAPER_GROUPS.get(dataset or ""):
        return rows.select("dataset", "backbone", "method", *OVERALL_COLUMNS)
    return rows
