"""`Gallery.search`, beside the top 10 of bare cosines by faiss, numpy or torch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from faircal_torch import Calibrator, CohortCal, FairCal, Gallery

from .harness import Options, Row, apart, race
from .inputs import labelled

WIDTH, K, PROBES = 512, 10, 1000
CHECKED = 8  # probes whose hits are compared with the whole of `score_matrix`
PRODUCTS = 1 << 23  # that numpy holds at once


def rows(options: Options) -> Iterator[Row]:
    sizes = (200_000, 1_000_000) if options.full or options.device.type == "cuda" else (200_000,)
    for kind in (_lifelike, _random):
        name, draw, fit = kind(options)
        calibrators = [fit(make().to(options.device)) for make in (CohortCal, FairCal)]
        for size in sizes:
            table = torch.empty(size, WIDTH, device=options.device)
            for part in table.split(10_000):
                part.copy_(draw(len(part)))
            table, peers = (_gpu_peers if table.is_cuda else _cpu_peers)(table)
            probes = draw(PROBES).to(options.device)
            for cal in calibrators:
                yield from _time(f"{size:,} {name} faces", cal, table, probes, peers)
            del table, part, peers


def _lifelike(options: Options) -> tuple[str, Callable, Callable]:
    """New faces near real ones, varying as those do: clustered, and of low rank."""
    data, generator = labelled(options.lfw, WIDTH), torch.Generator().manual_seed(0)
    unit = normalize(data.table)

    def draw(count: int) -> Tensor:
        a, b, c = unit[torch.randint(len(unit), (3, count), generator=generator)]
        return normalize(a + (b - c) / 2)

    pairs = data.pairs[data.train], data.same[data.train]
    return f"{data.source}-like", draw, lambda cal: cal.fit(unit, *pairs)


def _random(options: Options) -> tuple[str, Callable, Callable]:
    """Faces that use every direction alike, which are the hardest to screen."""
    generator = torch.Generator().manual_seed(0)

    def draw(count: int) -> Tensor:
        return normalize(torch.randn(count, WIDTH, generator=generator))

    people = torch.arange(1000).repeat_interleave(3)
    photos = draw(1000)[people] + (0.8 + 2 * torch.rand(3000, 1, generator=generator)) * draw(3000)
    return "random", draw, lambda cal: cal.fit(photos, identities=people)


def _gpu_peers(table: Tensor) -> tuple[Tensor, dict[str, Callable]]:
    return table, {"torch.topk of a float32 product": lambda probes: (probes @ table.T).topk(K)}


def _cpu_peers(table: Tensor) -> tuple[Tensor, dict[str, Callable]]:
    """The peers, and the table again, now in the memory of faiss, which saves a copy."""
    import faiss

    index = faiss.IndexFlatIP(WIDTH)
    index.add(table.numpy())
    array = faiss.rev_swig_ptr(index.get_xb(), table.numel()).reshape(table.shape)

    def with_numpy(probes: Tensor) -> Any:
        size, values, places = PRODUCTS // len(probes), [], []
        for start in range(0, len(array), size):
            best = torch.from_numpy(probes.numpy() @ array[start : start + size].T).topk(K)
            values.append(best.values)
            places.append(best.indices + start)
        best = torch.cat(values, 1).topk(K)
        return best.values, torch.cat(places, 1).gather(1, best.indices)

    peers = {"faiss IndexFlatIP": lambda probes: index.search(probes.numpy(), K)}
    return torch.from_numpy(array), peers | {"numpy + topk": with_numpy}


def _time(
    name: str, cal: Calibrator, table: Tensor, probes: Tensor, peers: dict[str, Callable]
) -> Iterator[Row]:
    gallery = Gallery(cal, table).warm_up()
    exact = cal.score_matrix(probes[:CHECKED], table, log_odds=True).topk(K).values
    for some in (probes, probes[:1]):
        runners = [partial(gallery.search, k=K), *peers.values()]
        rounds = 15 if len(some) == 1 or table.is_cuda else 3 if len(table) < 500_000 else 1
        timer = apart if len(some) == 1 else race
        (seconds, *times), (hits, *_) = timer(
            *(partial(run, some) for run in runners), rounds=rounds
        )
        torch.testing.assert_close(hits.log_odds[:CHECKED], exact[: len(some)], atol=2e-3, rtol=0)
        (best, peer), *slower = sorted(zip(times, peers, strict=True))
        note = "; ".join(["exact", *(f"{other} {taken:.3g} s" for taken, other in slower)])
        work = f"search, top {K} of {name}, {len(some):,} probes, {type(cal).__name__}"
        yield Row(work, seconds, len(some) * len(table), peer, best, note)
