"""Fitting CohortCal's offsets, with held-out offsets for its curve and thresholds."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.pairs import LabelledPairs
from ...kernels import scan
from ...kernels.formula import COSINES, RAW_SCORES
from ...kernels.offset_formula import OffsetTensors
from ..groups import list_groups_to_equalize
from ..impostors import Impostors, all_impostors, listed_impostors
from ..inner_folds import deal_people
from .cohort import build_cohort
from .degradation import add_degradation_units
from .equalization import equalize_groups
from .network import HIDDEN_SIZE, Objective, import_networks, initialize_networks, train_networks

NETWORK_COUNT = 4  # one on all identities, and one without each of the three inner folds
MIN_IDENTITY_COUNT = 60  # with fewer, weights would generalize badly and could reveal a member
MAX_TAIL_FACE_COUNT = 3_000  # per group, for equalization
GAINS = (0.0, 0.25, 0.5, 0.75, 0.9, 1.0)  # of the learned change, tried on held-out faces
# The weight of a starter's anchors is the first, plus the second over the number of identities.
ANCHOR_WEIGHT, ANCHOR_IDENTITY_COUNT = 2.0, 500
# No offset is below this quantile of the calibration faces'. Faces beyond the calibration set may
# be close to each other.
FLOOR_QUANTILE = 0.005


class FittedOffsets(NamedTuple):
    """The result of `fit_offsets`, on the CPU.

    Attributes:
        tensors: The network. Its curve is empty.
        held_out: `[N]`, each calibration face's offset by a network that has not seen its identity.
        is_learned: False if the offsets are still the initial ones.
        equalized_count: The number of groups whose tails were equalized.
    """

    tensors: OffsetTensors
    held_out: Tensor
    is_learned: bool
    equalized_count: int


def fit_offsets(
    data: LabelledPairs,
    cosine: Tensor,
    fpr: float,
    device: torch.device,
    source: OffsetTensors | None = None,
    anchors: Tensor | None = None,
) -> FittedOffsets:
    """Fit on `device`, from a constant offset or from the network `source`.

    Args:
        cosine: `[P]`, of the pairs of `data`.
        fpr: The rate whose quantile the offsets estimate.
        anchors: `[A, D]` synthetic faces that stand for the data behind `source`.
    """
    impostor_cosines = cosine[~data.same]
    scale = max(float(impostor_cosines.std(correction=0)), 1e-6)
    cohort = build_cohort(data, cosine, fpr, device)
    embeddings, network_indices = data.embeddings.to(device), 1 + deal_people(data).to(device)
    if source is None:
        rank = max(1, round((1 - fpr) * len(impostor_cosines)))
        offset = float(impostor_cosines.kthvalue(rank).values) / 2
        initial = initialize_networks(cohort, NETWORK_COUNT, offset, data.seed)
    else:
        initial = import_networks(cohort, NETWORK_COUNT, source)
        anchors = embeddings[:0] if anchors is None else anchors.to(device)

    networks, gain, groups = initial, 0.0, []
    if data.n_people >= MIN_IDENTITY_COUNT:
        groups, rows = list_groups_to_equalize(data, cohort.strata), cohort.rows
        columns = [data.found[:, None][:, :0], *(group.faces for group in groups)]
        indicators = torch.column_stack(columns).to(embeddings)
        objective = Objective(cohort.neighbors, fpr, scale)
        is_training = network_indices[rows] != torch.arange(NETWORK_COUNT, device=device)[:, None]
        anchor_weight = ANCHOR_WEIGHT + ANCHOR_IDENTITY_COUNT / data.n_people
        networks = train_networks(
            initial,
            cohort,
            objective,
            is_training,
            indicators[rows],
            data.seed,
            anchors,
            anchor_weight,
        )
        before, after = (
            candidate.compute_offsets(cohort.embeddings, network_indices[rows])
            for candidate in (initial, networks)
        )
        gain, mean_change = _select_gain(objective, before, after)
        change = (networks.coefficients - initial.coefficients) * (gain - 1)
        networks = networks.add_coefficients(change).add_constant((1 - gain) * mean_change)
        if networks.hidden_weights.shape[2] <= HIDDEN_SIZE:  # the source may have them already
            networks = add_degradation_units(networks, data, objective)
        if groups:
            held_out = networks.compute_offsets(embeddings, network_indices)
            impostors = _build_impostors(data, cosine, held_out)
            networks = equalize_groups(
                networks, embeddings, network_indices, indicators, groups, impostors
            )
    is_learned = bool(gain or groups) or networks.basis is not initial.basis
    if not is_learned:
        networks = initial

    if source is None:
        offsets = networks.compute_offsets(embeddings, torch.zeros_like(network_indices))
        limits = torch.tensor([float(offsets.quantile(FLOOR_QUANTILE)), 1.0])
    else:
        limits = source.limits.cpu()
        if anchors is not None and len(anchors):  # the source's thresholds still hold for them
            index = torch.zeros(len(anchors), dtype=torch.int64, device=device)
            rise = networks.compute_offsets(anchors, index) - initial.compute_offsets(
                anchors, index
            )
            networks = networks.add_constant(-rise.mean())
    held_out = networks.compute_offsets(embeddings, network_indices).cpu().clamp(*limits)
    tensors = OffsetTensors(*(x.cpu() for x in networks.export(limits, limits[:0])))
    if source is None and not is_learned:  # the random weights lie in the span of the faces
        tensors.projection.zero_()
        tensors.biases[1:] = 0
    return FittedOffsets(tensors, held_out, is_learned, len(groups))


def compute_raw_scores(data: LabelledPairs, cosine: Tensor, offsets: Tensor) -> Tensor:
    """`[P]` float32 raw scores of the pairs of `data`, whose faces have these `[N]` offsets."""
    return cosine.float() - offsets[data.pairs].sum(1)


def _select_gain(objective: Objective, before: Tensor, after: Tensor) -> tuple[float, float]:
    """The least-loss factor on the variation of `after - before`, and the mean change."""
    mean_change = (after - before).mean()
    losses = [objective.compute_losses((before + mean_change).lerp(after, x)).mean() for x in GAINS]
    return GAINS[int(torch.stack(losses).argmin())], float(mean_change)


def _build_impostors(data: LabelledPairs, cosine: Tensor, offsets: Tensor) -> Impostors:
    """The tails of the raw impostor scores under these `[N]` offsets."""
    if not data.sampled:
        scores = compute_raw_scores(data, cosine, offsets.cpu())
        return listed_impostors(data, torch.arange(len(data)), scores)
    faces = scan.describe(COSINES, data.embeddings.to(offsets.device))
    return all_impostors(
        data, RAW_SCORES, faces._replace(states=offsets[:, None]), MAX_TAIL_FACE_COUNT
    )
