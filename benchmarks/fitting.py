"""`fit`, and one pair at a time, beside scikit-learn with betacal."""

from collections.abc import Iterator
from unittest.mock import patch

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from faircal_torch import CohortCal, FairCal
from faircal_torch.calibrators import Calibrator

from .harness import Options, Row, race
from .inputs import labelled
from .peers import Scikit

SEEDS = 5  # one k-means run's held-out loss varies by a few percent
CALLS = 500


def rows(options: Options) -> Iterator[Row]:
    data = labelled(options.lfw, 512)
    table, train = data.table.to(options.device), (data.pairs[data.train], data.same[data.train])
    arrays = [tensor.numpy() for tensor in (data.table, *train)]
    ours = {
        "shrinkage=0": lambda seed: FairCal(100, shrinkage=0, seed=seed),
        "default": lambda seed: FairCal(seed=seed),
        "CohortCal": lambda seed: CohortCal(seed=seed),
    }
    peers: list[Scikit] = []
    fitted: dict[str, list[Calibrator]] = {name: [] for name in ours}

    def fit(name: str) -> None:
        fitted[name].append(ours[name](len(fitted[name])).to(options.device).fit(table, *train))

    (peer_seconds, *times), _ = race(
        lambda: peers.append(Scikit(100, len(peers)).fit(*arrays)),
        *(lambda name=name: fit(name) for name in ours),
        rounds=SEEDS,
    )

    def held_out_loss(cal: Calibrator) -> float:
        scores = cal.score_pairs(table, data.pairs[~data.train], log_odds=True).cpu()
        return 100 * float(binary_cross_entropy_with_logits(scores, data.same[~data.train].float()))

    twin = FairCal(100, shrinkage=0).fit(data.table, *train)
    peer_loss = sum(held_out_loss(peer.as_faircal(twin)) for peer in peers) / len(peers)
    for (name, cals), seconds in zip(fitted.items(), times, strict=True):
        loss = sum(map(held_out_loss, cals)) / len(cals)
        note = f"held-out log loss x100: {loss:.2f}, peer {peer_loss:.2f}"
        work = f"fit, {name}, {len(train[0]):,} {data.source} pairs"
        yield Row(work, seconds, None, "KMeans + betacal", peer_seconds, note)

    # `twin` now holds the last peer's parameters, so the two must give the same probabilities.
    singles = [(data.table[i : i + 1], data.table[j : j + 1]) for i, j in data.pairs[:CALLS]]
    as_arrays = [(z1.numpy(), z2.numpy()) for z1, z2 in singles]
    for is_warm in (False, True):
        with patch("faircal_torch.kernels.dispatch._compiled", set()):
            if is_warm:
                twin.warm_up()
            (seconds, peer_seconds), (scores, expected) = race(
                lambda: [twin(*pair) for pair in singles],
                lambda: [peers[-1].one_pair(*pair) for pair in as_arrays],
            )
        torch.testing.assert_close(torch.cat(scores).tolist(), expected, atol=1e-4, rtol=0)
        note = f"{1e6 * seconds / CALLS:.0f} microseconds; all within 1e-4"
        work = "One pair, CPU, " + ("after warm_up()" if is_warm else "with no kernel compiled")
        yield Row(work, seconds / CALLS, 1, "KMeans + betacal", peer_seconds / CALLS, note)
