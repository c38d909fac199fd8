"""The photos that gave no usable embedding, or the pairs that gave no score, by group."""

from collections.abc import Mapping

import polars as pl
import torch
from torch import Tensor

from .groups import Groups


def count_failures(
    groups: Groups,
    codes: Mapping[str, Tensor],
    unit: str,
    failed: Tensor,
    poor: Tensor | None = None,
    ambiguous: Tensor | None = None,
) -> pl.DataFrame:
    """A row for each group of each given attribute, and one for those in no group.

    Args:
        codes: By attribute, the `[M]` groups of the photos or pairs.
        unit: What is counted: "photos" or "pairs".
        failed: `[M]`, true where there is no result.
        poor: `[M]`, true for an image of poor quality, if that is known.
        ambiguous: `[M]`, true for an image that is left out because its primary face is ambiguous.
    """
    rows: list[tuple] = []
    for attribute in groups.given or [""]:
        names = [*(groups.of(attribute) if attribute else []), None]
        group = codes[attribute] % len(names) if attribute else torch.zeros(len(failed)).long()
        columns = (
            [None] * len(names) if kept is None else group[kept].bincount(None, len(names)).tolist()
            for kept in (slice(None), failed, poor, ambiguous)
        )
        rows += zip(names, *columns, [attribute or None] * len(names), strict=True)
    counts = dict.fromkeys([unit, "failed", "poor", "ambiguous"], pl.Int64)
    frame = pl.DataFrame(rows, {"group": pl.String, **counts, "attribute": pl.String}, orient="row")
    return frame.filter(pl.col(unit) > 0).select(
        "group",
        unit,
        "failed",
        failed_percent=100 * pl.col("failed") / pl.col(unit),
        poor="poor",
        poor_percent=100 * pl.col("poor") / pl.col(unit),
        ambiguous="ambiguous",
        ambiguous_percent=100 * pl.col("ambiguous") / pl.col(unit),
        attribute="attribute",
    )
