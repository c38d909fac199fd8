"""Hidden units that raise the offsets of degraded images.

A backbone maps degraded images of different people close to each other, along a few directions.
Each direction gets one hinge unit that is inactive for almost all clean faces. The units' weights
minimize the same objective as the other weights, with the degraded copies as impostor groups.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ...core.pairs import LabelledPairs
from ...core.people import person_means
from ...kernels.offset_formula import compute_hidden_units
from .. import clustering
from ..memberships import whitening
from .cohort import find_neighbors
from .network import AdamW, Networks, Objective

MAX_UNIT_COUNT, COPIES_PER_UNIT = 32, 40
# These were set on FairFace and LFW.
WHITENING_FLOOR = 0.5
HINGE_POSITION = 2.0  # in standard deviations of the clean faces along the unit's direction
HINGE_SHARPNESS = 8.0  # per such standard deviation
# Images from one source of degradation are more alike than the randomized copies are, so the
# copies' cosines are inflated by this fraction of their excess over the two faces' offsets.
COSINE_MARGIN = 1.0
# A unit that the copies do not need still covers degradations that they lack. Correlated units
# share this minimum weight.
MIN_WEIGHT = 0.06
STEP_COUNT, LEARNING_RATE = 150, 0.01


def add_degradation_units(
    networks: Networks, data: LabelledPairs, objective: Objective
) -> Networks:
    """`networks` with one hinge unit for each cluster of `data.degraded`, if it has any."""
    if (copies := data.degraded) is None or len(copies.embeddings) < COPIES_PER_UNIT:
        return networks
    device, mean = networks.basis.device, data.embeddings.mean(0)
    # What remains of the source face is removed, so that the directions show no identity.
    sources, residuals = (
        normalize(data.embeddings[copies.source_rows] - mean),
        copies.embeddings - mean,
    )
    residuals -= sources * (residuals * sources).sum(1, keepdim=True).clamp(min=0)
    unit_count = min(MAX_UNIT_COUNT, len(residuals) // COPIES_PER_UNIT)
    centroids = clustering.kmeans(normalize(residuals), unit_count, data.seed, device)
    clusters = clustering.nearest_centroid(normalize(residuals), centroids, device)
    centroids = person_means(residuals, clusters.unique(return_inverse=True)[1])
    whiten = whitening(data.embeddings - mean, WHITENING_FLOOR)
    normals = centroids @ whiten @ whiten.T
    normals /= (data.embeddings @ normals.T).std(0).clamp(min=1e-9)[:, None]
    planes = torch.column_stack([normals, -normals @ mean - HINGE_POSITION]) * HINGE_SHARPNESS

    embeddings, planes = copies.embeddings.to(device), planes.to(device)
    offsets = networks.compute_offsets(embeddings, torch.zeros(len(embeddings), device=device))
    identity_ids = data.people[copies.source_rows].to(device)
    neighbors = find_neighbors(embeddings, identity_ids, [copies.type_ids, clusters], objective.fpr)
    excess = (neighbors.cosines - offsets[:, None] - offsets[neighbors.rows]).relu()
    cosines = neighbors.cosines + COSINE_MARGIN * excess
    objective = objective._replace(neighbors=neighbors._replace(cosines=cosines))
    hinges = _compute_hinges(planes, embeddings)
    overlaps = (normals @ data.embeddings.T).corrcoef().nan_to_num().relu().square().sum(-1)
    min_weights = (MIN_WEIGHT / overlaps.clamp(min=1)).to(hinges)
    weights = hinges.new_zeros(len(planes))
    optimizer = AdamW([weights], STEP_COUNT, LEARNING_RATE)
    for _ in range(STEP_COUNT):
        raised = offsets + objective.scale * hinges @ weights
        gradients = objective.compute_gradients(slice(None), raised, raised)
        optimizer.step([gradients @ hinges / len(hinges)])
        weights.clamp_(min=min_weights)
    return networks.add_hinge_units(planes, objective.scale * weights)


def _compute_hinges(planes: Tensor, embeddings: Tensor) -> Tensor:
    products = embeddings @ planes[:, :-1].T + planes[:, -1]
    return (products + compute_hidden_units(products)) / 2
