"""The table of scores: a pair list with the calibrator's verdicts beside it."""

from functools import partial

import polars as pl

from ..calibrators import Calibrator
from ..kernels import dispatch
from ..kernels.cosines import pair_cosines
from .pair_list import PairList
from .table_writing import table_kind
from .tables import unused_name

COLUMNS = ("cosine", "probability", "log_odds", "accept")
SCORES_FILE = table_kind("a table of scores", ".*,cosine,probability,log_odds(,accept)?")


def score_table(
    cal: Calibrator, listed: PairList, *, fpr: float | None = None, prior: float | None = None
) -> pl.DataFrame:
    """The list's own columns, then `cosine`, `probability`, `log_odds` and, with `fpr`, `accept`.

    A pair with a failed photo has null scores and is not accepted. A column of the list that has
    one of these names is kept as `input_cosine` and so on.
    """
    faces, pairs = listed.faces, listed.pairs
    with dispatch.compiling_from(dispatch.HUGE):  # a list is scored once
        score = partial(cal.score_pairs, faces, pairs, log_odds=True)
        fitted = score()
        log_odds = fitted if prior is None else score(prior=prior)
    scores = [pair_cosines(faces.embeddings.to(cal.device), pairs), log_odds.sigmoid(), log_odds]
    added = [pl.Series(score.float().numpy(force=True), nan_to_null=True) for score in scores]
    if fpr is not None:
        # Decided without the prior, so that not even its rounding can move a decision.
        accept = fitted >= cal.threshold(fpr, log_odds=True)  # false for NaN
        added.append(pl.Series(accept.byte().numpy(force=True)))

    own = listed.table.columns
    kept = listed.table.rename({n: unused_name(f"input_{n}", own) for n in own if n in COLUMNS})
    return kept.hstack([column.alias(name) for column, name in zip(added, COLUMNS, strict=False)])
