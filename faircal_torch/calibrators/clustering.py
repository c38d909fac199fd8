"""k-means and nearest-centroid assignment: by faiss, or in torch where it cannot be used."""

import sys
import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import InputError
from ..core.pairs import LabelledPairs
from ..core.people import guess_people, person_means
from ..kernels.formula import exact_product, planes

ITERATIONS = 12
SKETCH_WIDTH = 64  # k-means runs in this many principal directions: faces cluster in the first few
SKETCH_SAMPLE = 2048  # points that those directions are estimated from
PEOPLE_PER_CENTRE = 5
# A centre of n people in r directions gets BLUR * r^1.25 / n^0.75 - BLUR_ALLOWED times its sampling
# variance as noise. The rule is empirical: a photo then picks out under 5% of 1,000 people.
BLUR, BLUR_ALLOWED = 0.5, 2.5
MERGED_TOGETHER = 1024  # people who are compared with each other at a time
POINTS_PER_CENTROID = 256  # more add nothing to the iterations
DISTANCES_AT_ONCE = 1 << 24
# Multiply-adds that take one core about 5 s. faiss can take longer than that to start on a GPU.
MIN_GPU_OPERATIONS = 10**11

_gpu_lock = threading.Lock()  # faiss aborts if two threads use one set of GPU resources


def faiss_device(device: torch.device, operation_count: int = 0) -> torch.device | None:
    """Where faiss runs `operation_count` multiply-adds for a module on `device`.

    That GPU from `MIN_GPU_OPERATIONS` on, if faiss can use it; else the CPU. None where torch does
    its work: if faiss cannot be imported, and on macOS, where it and torch each bring an OpenMP
    runtime and loading both crashes.
    """
    if sys.platform == "darwin":
        return None
    try:
        import faiss
    except (ImportError, RuntimeError):  # the latter if its CUDA libraries do not load
        return None
    if device.type == "cuda" and operation_count >= MIN_GPU_OPERATIONS:
        index = torch.cuda.current_device() if device.index is None else device.index
        if index < faiss.get_num_gpus():
            return torch.device("cuda", index)
    return torch.device("cpu")


def kmeans(
    points: Tensor, n_clusters: int, seed: int = 0, device: torch.device | None = None
) -> Tensor:
    """`[K, D]` Euclidean k-means centroids, worked out on `device` (default: the points')."""
    if not 1 <= n_clusters <= len(points):
        raise InputError(f"n_clusters must be from 1 to the {len(points)} faces, not {n_clusters}")
    # Distances come from |x|^2 + |c|^2 - 2 x.c, which cancels badly far from zero.
    mean = points.float().mean(0)
    centred = points.detach().float() - mean
    axes = _principal_subspace(centred, seed)
    sketch = centred @ axes

    found = _iterate(sketch, n_clusters, seed, device or points.device)

    # The last step is in full width and on all points. An empty cluster stays where it was.
    cluster = nearest_centroid(sketch, found, device).cpu()
    sizes = cluster.bincount(minlength=n_clusters)[:, None]
    sums = torch.zeros(n_clusters, len(axes), dtype=torch.float32).index_add_(
        0, cluster, centred.cpu()
    )
    return torch.where(sizes > 0, sums / sizes, found @ axes.cpu().T).to(points.device) + mean


def nearest_centroid(
    points: Tensor, centroids: Tensor, device: torch.device | None = None
) -> Tensor:
    """`[N]`: the row of the centroid nearest to each point."""
    device = device or points.device
    mean = centroids.float().mean(0)
    centred, centroids = points.float() - mean.to(points.device), centroids.float() - mean
    if (where := faiss_device(device, len(points) * centroids.numel())) is None:
        return _nearest_in_torch(centred.to(device), centroids.to(device)).to(points.device)

    def search(index: Any) -> np.ndarray:
        index.add(_host(centroids))
        return index.search(_host(centred), 1)[1][:, 0]

    return torch.from_numpy(_run_with_fallback(search, points.shape[1], where)).to(points.device)


def anonymous_centres(
    means: Tensor,
    n_clusters: int,
    same_person: float | None = None,
    seed: int = 0,
    device: torch.device | None = None,
) -> Tensor:
    """At most `n_clusters` centres of people's `means`, each a blurred average of five or more.

    Clusters of fewer people are dropped. If that leaves one or none, the centre is zero.
    `same_person` is as for `merge_duplicates`.
    """
    n_clusters = min(n_clusters, len(means) // PEOPLE_PER_CENTRE)
    if n_clusters > 1:
        cluster = nearest_centroid(means, kmeans(means, n_clusters, seed, device), device)
        _, means, cluster = merge_duplicates(means, cluster, same_person)
        if len(centers := compute_private_centers(means, cluster, seed)) > 1:
            return centers
    return means.new_zeros(1, means.shape[1])


def compute_private_centers(means: Tensor, cluster: Tensor, seed: int) -> Tensor:
    """Return the centers, with privacy noise, of clusters of at least `PEOPLE_PER_CENTRE` rows.

    The rows of `means` `[N, D]` that share a value of `cluster` `[N]` must be distinct identities.
    """
    sizes = cluster.bincount()
    is_large = sizes >= PEOPLE_PER_CENTRE
    noise = blur(means - means.mean(0), sizes[is_large], seed)
    return person_means(means, cluster)[is_large] + noise


def blur(centred: Tensor, sizes: Tensor, seed: int) -> Tensor:
    """`[K, D]` noise for the centres of clusters of `sizes`, so that none points at its members.

    The fewer a centre's people, and the more directions that the people `centred` `[N, D]` vary
    in, the more it leans toward each of them. The noise is seeded by the people themselves, so
    that no one else can work it out and take it away.
    """
    variances, axes = torch.linalg.eigh((centred.T @ centred).double().cpu() / len(centred))
    variances = variances.clamp(min=1e-30)
    directions = variances.sum().square() / variances.square().sum()
    share = (BLUR * directions**1.25 / sizes.cpu() ** 0.75 - BLUR_ALLOWED).clamp(
        min=0
    ) / sizes.cpu()
    # Flatter than the people's own spectrum, since an attacker would look where they vary least.
    spectrum = variances.sqrt() * variances.sum() / variances.sqrt().sum()
    secret = np.random.default_rng([seed, *(centred[:256, 0] > 0).tolist()])
    noise = torch.from_numpy(secret.standard_normal((len(sizes), len(axes))))
    return (noise * share[:, None].sqrt() @ (axes * spectrum.sqrt()) @ axes.T).to(centred)


def same_person_cosine(data: LabelledPairs, cosine: Tensor) -> float | None:
    """A cosine above which two supposed people are likely one; None if they were named."""
    if data.named:
        return None
    impostor = np.quantile(cosine[~data.same].numpy(), 0.999)
    genuine = np.quantile(cosine[data.same].numpy(), 0.25)
    return float(max(impostor, (impostor + genuine) / 2))


def merge_duplicates(
    means: Tensor, cluster: Tensor, same_person: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Merge the people of each cluster who are at least `same_person` alike, in cosine.

    Without identities, one person's unlinked photos pass for many people, and could fill a cluster.
    With None, people are known to be distinct.

    Returns:
        Each person's new number, and the means and clusters by those numbers.
    """
    merged = torch.arange(len(means))
    if same_person is None:
        return merged, means, cluster
    count = 0
    for members in cluster.argsort(stable=True).split(cluster.bincount().tolist()):
        for some in members.split(MERGED_TOGETHER) if len(members) else ():
            merged[some] = count + guess_people(means[some], same_person)
            count = int(merged[some].max()) + 1
    return merged, person_means(means, merged), merged.new_empty(count).scatter_(0, merged, cluster)


def shared_directions(people: Tensor, directions: Tensor) -> Tensor:
    """Those of the `[R, D]` directions along which no one person gives half of the variance."""
    parts = (people @ directions.T).square()
    return directions[parts.amax(0) < parts.sum(0) / 2]


def _principal_subspace(centred: Tensor, seed: int) -> Tensor:
    """`[D, at most SKETCH_WIDTH]` orthonormal columns, by randomised subspace iteration."""
    width = centred.shape[1]
    if width <= 2 * SKETCH_WIDTH:  # too little to save
        return torch.eye(width).to(centred)
    generator = torch.Generator().manual_seed(seed)
    sample = centred[torch.randperm(len(centred), generator=generator)[:SKETCH_SAMPLE]]
    axes = torch.randn(width, SKETCH_WIDTH, generator=generator).to(centred)
    for _ in range(3):
        axes = torch.linalg.qr(sample.T @ (sample @ axes)).Q
    return axes


def _iterate(points: Tensor, n_clusters: int, seed: int, device: torch.device) -> Tensor:
    """`[K, D]` on the CPU: Lloyd's iterations on a sample, starting from some of the points."""
    sample_size = min(len(points), POINTS_PER_CENTROID * n_clusters)
    operation_count = ITERATIONS * sample_size * n_clusters * points.shape[1]
    if (where := faiss_device(device, operation_count)) is None:
        order = torch.randperm(len(points), generator=torch.Generator().manual_seed(seed))
        sample = points[order[:sample_size]].cpu()
        centroids, moved = sample[:n_clusters], sample.to(device)
        for _ in range(ITERATIONS):  # summed on the CPU, where the order of a sum is fixed
            cluster = _nearest_in_torch(moved, centroids.to(device)).cpu()
            sizes = cluster.bincount(minlength=n_clusters)[:, None]
            sums = torch.zeros_like(centroids).index_add_(0, cluster, sample)
            centroids = torch.where(sizes > 0, sums / sizes, centroids)
        return centroids

    import faiss

    def train(index: Any) -> np.ndarray:
        clustering = faiss.Clustering(points.shape[1], n_clusters)
        clustering.niter, clustering.max_points_per_centroid = ITERATIONS, POINTS_PER_CENTROID
        clustering.seed = seed % 2**31  # faiss takes a negative seed to mean the clock
        clustering.min_points_per_centroid = 1  # or it prints a warning that Python cannot filter
        clustering.train(_host(points), index)
        return faiss.vector_to_array(clustering.centroids)

    return torch.from_numpy(_run_with_fallback(train, points.shape[1], where)).view(n_clusters, -1)


def _nearest_in_torch(points: Tensor, centroids: Tensor) -> Tensor:
    normals, offsets = planes(centroids)
    parts = points.split(max(1, DISTANCES_AT_ONCE // len(centroids)))
    return torch.cat([exact_product(part, normals, offsets).argmax(1) for part in parts])


def _host(points: Tensor) -> np.ndarray:
    return points.detach().float().cpu().contiguous().numpy()


def _run_with_fallback[Result](
    function: Callable[[Any], Result], width: int, where: torch.device
) -> Result:
    """`run_with_flat_index`, repeated on the CPU if it fails on a GPU."""
    if where.type == "cuda":
        try:
            return run_with_flat_index(function, width, where)
        except (MemoryError, RuntimeError) as error:
            message = f"faiss failed on {where}, so it runs on the CPU: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return run_with_flat_index(function, width, torch.device("cpu"))


def run_with_flat_index[Result](
    function: Callable[[Any], Result], width: int, where: torch.device
) -> Result:
    """`function(index)`, with an empty faiss L2 index of this `width` on the device `where`."""
    import faiss

    if where.type == "cpu":
        return function(faiss.IndexFlatL2(width))
    with _gpu_lock:
        # faiss allocates outside torch's cache, and aborts if cuBLAS finds no memory.
        torch.cuda.empty_cache()
        resources = _gpu_resources(where.index)
        index = faiss.index_cpu_to_gpu(resources, where.index, faiss.IndexFlatL2(width))
        try:
            return function(index)
        finally:
            index.reset()  # its destructor would free the memory outside the lock


@cache
def _gpu_resources(gpu: int) -> Any:
    """One set per GPU, with less scratch than faiss's 1.5 GiB: torch cannot reuse it."""
    import faiss

    resources = faiss.StandardGpuResources()
    resources.setTempMemory(256 << 20)
    return resources
