"""The offset network and its one objective: quantile regression on impostor pairs.

A pair's raw score is `s = cosine - offset(x) - offset(y)`, and its loss is the smoothed pinball
loss `T * softplus(s / T) / fpr - s`. At the minimum, `fpr` of each face's impostors score above 0.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from ...kernels.formula import exact_product
from ...kernels.offset_formula import OffsetTensors, compute_hidden_units
from .cohort import Cohort, Neighbors

HIDDEN_SIZE = 63  # with the linear term, 64 products per face
COMPONENT_COUNT = (
    128  # principal components that set the features' scale, and that a large set keeps
)
# These were set on FairFace and LFW. Lengths are in standard deviations of the impostor cosines.
TEMPERATURE = 0.12
OUTPUT_SCALE = 0.4
INPUT_NOISE = 0.6  # in standard deviations of a feature; the main regularizer
NOISE_POOL_SIZE, NOISE_STRIDE = 16_384, 1021  # noise vectors, and between two batches' first
AUXILIARY_WEIGHT = 6.0  # of predicting the groups, which makes the hidden units separate them
LEARNING_RATE, WEIGHT_DECAY = 0.01, 0.1
# Hidden weights that are trained on few identities reveal who those were, so below this count they
# stay closer to their random initial values. Set by the membership benchmark, as is the next.
FULL_RATE_IDENTITY_COUNT = 2000
FACES_PER_DIMENSION = 16  # from which the principal subspace reveals no member
BATCH_SIZE, EPOCH_COUNT, STEP_RANGE = 1024, 100, (100, 600)


@dataclass(frozen=True)
class Networks:
    """M networks on one set of F features, whose last is the constant 1.

    Network 0 is fitted on all identities, and network `1 + k` on those outside fold k.

    Attributes:
        basis: `[F, D + 1]`, the affine map from an embedding to its features.
        hidden_weights: `[M, F, H]`.
        coefficients: `[M, H + F]`, from the hidden units and the features to the offset.
    """

    basis: Tensor
    hidden_weights: Tensor
    coefficients: Tensor

    def compute_features(self, unit: Tensor) -> Tensor:
        """`[N, F]` from embeddings `[N, D]`."""
        return exact_product(unit, self.basis[:, :-1], self.basis[:, -1])

    def compute_activations(self, unit: Tensor, index: int) -> Tensor:
        """`[N, H + F]`: what the coefficients of network `index` multiply."""
        features = self.compute_features(unit)
        hidden = compute_hidden_units(exact_product(features, self.hidden_weights[index].T))
        return torch.cat([hidden, features], dim=1)

    def compute_offsets(self, unit: Tensor, indices: Tensor) -> Tensor:
        """`[N]`: each face's offset by the network at its entry of `indices` `[N]`."""
        offsets = unit.new_empty(len(unit))
        for index, coefficients in enumerate(self.coefficients):
            is_selected = indices == index
            activations = self.compute_activations(unit[is_selected], index)
            offsets[is_selected] = (activations * coefficients).sum(1)
        return offsets

    def add_coefficients(self, change: Tensor) -> Self:
        """These networks, with `change` `[M, H + F]` added to their coefficients."""
        return replace(self, coefficients=self.coefficients + change)

    def add_constant(self, constant: Tensor | float) -> Self:
        """These networks, with one constant, or one each, added to every offset."""
        change = torch.zeros_like(self.coefficients)
        change[:, -1] = constant
        return self.add_coefficients(change)

    def add_hinge_units(self, planes: Tensor, weights: Tensor) -> Self:
        """These networks plus `weights @ (p + sqrt(1 + p**2)) / 2`, where p is the `[K]` product
        of an embedding with `planes` `[K, D + 1]`. Those products become the first features.
        """
        count, (network_count, _, hidden_size) = len(planes), self.hidden_weights.shape
        hidden_weights = pad(self.hidden_weights, (0, count, count, 0))
        hidden_weights[:, :count, hidden_size:] = torch.eye(count).to(planes)
        hidden, linear = self.coefficients.tensor_split([hidden_size], dim=1)
        added = weights.repeat(network_count, 2) / 2
        coefficients = torch.cat([hidden, added, linear], dim=1)
        return type(self)(torch.cat([planes, self.basis]), hidden_weights, coefficients)

    def export(self, limits: Tensor, curve: Tensor) -> OffsetTensors:
        """Network 0, with the basis folded into its weights."""
        output_weights, linear = self.coefficients[0].tensor_split([self.hidden_weights.shape[2]])
        rows = torch.cat([linear[None], self.hidden_weights[0].T]).double() @ self.basis.double()
        return OffsetTensors(
            rows[:, :-1].float(), rows[:, -1].float(), output_weights, limits, curve
        )


class Objective(NamedTuple):
    """The loss of a cohort's offsets at `fpr`. `scale` is the std of the impostor cosines."""

    neighbors: Neighbors
    fpr: float
    scale: float

    def compute_losses(self, offsets: Tensor) -> Tensor:
        """`[N]`: each face's share of the loss, up to a constant, in units of `scale`."""
        rows, cosines, weights, total_weights = self.neighbors
        scores = (cosines - offsets[rows] - offsets[:, None]) / self.scale
        # The clamps keep the exponentials clear of denormal numbers, which are slow.
        hinges = softplus((scores / TEMPERATURE).clamp_(min=-40)) * TEMPERATURE
        return (hinges * weights).sum(1) / (2 * self.fpr) + total_weights * offsets / self.scale

    def compute_gradients(
        self, batch: Tensor | slice, offsets: Tensor, all_offsets: Tensor
    ) -> Tensor:
        """`[M, B]` derivatives by `offsets / scale` of the faces `batch`, all others fixed."""
        rows, cosines, weights, total_weights = (tensor[batch] for tensor in self.neighbors)
        scores = (cosines - all_offsets[rows]) - offsets[..., None]
        accepted = scores.div_(TEMPERATURE * self.scale).clamp_(min=-40).sigmoid_()
        return total_weights - accepted.mul_(weights).sum(-1) / self.fpr


def initialize_networks(cohort: Cohort, count: int, offset: float, seed: int) -> Networks:
    """`count` networks with random hidden weights, which give every face the same `offset`."""
    basis = _fit_basis(cohort.embeddings)
    generator = torch.Generator().manual_seed(seed)
    weights = torch.rand(len(basis), HIDDEN_SIZE, generator=generator, dtype=torch.float32)
    fan_in = min(len(basis), COMPONENT_COUNT + 1)
    weights = ((2 * weights - 1) / math.sqrt(fan_in)).to(basis.device).repeat(count, 1, 1)
    coefficients = basis.new_zeros(count, HIDDEN_SIZE + len(basis))
    return Networks(basis, weights, coefficients).add_constant(offset)


def import_networks(cohort: Cohort, count: int, tensors: OffsetTensors) -> Networks:
    """`count` copies of a fitted network. Its products become the first features."""
    rows = torch.column_stack([tensors.projection, tensors.biases]).to(cohort.embeddings)
    basis = torch.cat([rows, _fit_basis(cohort.embeddings)])
    identity = torch.eye(len(basis), len(rows)).to(basis)
    coefficients = torch.cat([tensors.output_weights.to(basis), identity[:, 0]])
    return Networks(basis, identity[:, 1:].repeat(count, 1, 1), coefficients.repeat(count, 1))


def train_networks(
    networks: Networks,
    cohort: Cohort,
    objective: Objective,
    is_training: Tensor,
    indicators: Tensor,
    seed: int,
    anchors: Tensor | None = None,
    anchor_weight: float = 0.0,
) -> Networks:
    """Minimize `objective` with AdamW, for all networks at once.

    Args:
        is_training: `[M, N]`, the faces that each network is fitted on.
        indicators: `[N, G]` group memberships, the targets of the auxiliary outputs.
        anchors: `[A, D]` embeddings at which the offsets should change by one constant only.
            If they are given, even with no rows, the hidden weights stay fixed.
        anchor_weight: Their weight, relative to the cohort's.
    """
    generator = torch.Generator().manual_seed(seed)
    features, hidden_weights = networks.compute_features(cohort.embeddings), networks.hidden_weights
    face_count, hidden_size = len(features), hidden_weights.shape[2]
    noise_stds = pad(features.new_full((features.shape[1] - 1,), INPUT_NOISE), (0, 1))
    targets = indicators - indicators.mean(0)
    stds = targets.norm(dim=0) / math.sqrt(face_count - 1)  # `Tensor.std` warns if G is 0
    targets /= stds.clamp(min=1e-3).sqrt()
    all_offsets = networks.compute_offsets(cohort.embeddings, torch.zeros_like(is_training[0]))
    initial_offsets, step_size = all_offsets.clone(), OUTPUT_SCALE * objective.scale
    outputs = features.new_zeros(*networks.coefficients.shape, 1 + targets.shape[1])
    parameters = [outputs]
    if anchors is None:
        parameters.append(hidden_weights := hidden_weights.clone())
    else:
        features = networks.compute_activations(cohort.embeddings, 0)
        noise_stds = pad(INPUT_NOISE * features[:, :-1].std(0), (0, 1))
        means = pad(features[:, :-1].mean(0), (0, 1))
        features, anchors = features - means, networks.compute_activations(anchors, 0)
        anchors = anchors - anchors.mean(0)
        # The pinball loss has a curvature of about 4 at its minimum.
        curvature = 4 * anchor_weight * OUTPUT_SCALE * anchors.T @ anchors / max(len(anchors), 1)

    batch_size = min(BATCH_SIZE, face_count)
    step_count = min(max(EPOCH_COUNT * face_count // batch_size, STEP_RANGE[0]), STEP_RANGE[1])
    # Random numbers come from the CPU, so that every device follows the same path.
    noise = torch.randn(NOISE_POOL_SIZE, len(noise_stds), generator=generator, dtype=torch.float32)
    noise = noise.to(features.device) * noise_stds
    hidden_factor = min(1, cohort.identity_count / FULL_RATE_IDENTITY_COUNT) ** 2
    optimizer = AdamW(parameters, step_count, LEARNING_RATE, [1.0, hidden_factor])
    for step in range(step_count):
        if not (start := step % (face_count // batch_size) * batch_size):
            order = torch.randperm(face_count, generator=generator).to(features.device)
        batch = order[start : start + batch_size]
        first = step * NOISE_STRIDE % (NOISE_POOL_SIZE - batch_size)
        inputs = features[batch] + noise[first : first + batch_size]
        predictions = inputs @ outputs[:, -inputs.shape[1] :]
        if anchors is None:
            products = inputs @ hidden_weights
            hidden = compute_hidden_units(products)
            predictions.baddbmm_(hidden, outputs[:, :hidden_size])
        offsets = initial_offsets[batch] + step_size * predictions[..., 0]
        all_offsets[batch] = offsets[0]

        # Backpropagation is written out, since a fit may run under `torch.inference_mode`.
        errors = predictions
        errors[..., 1:].sub_(targets[batch]).mul_(2 * AUXILIARY_WEIGHT / max(targets.shape[1], 1))
        errors[..., 0] = objective.compute_gradients(batch, offsets, all_offsets)
        errors *= is_training[:, batch, None] / batch_size
        gradients = [inputs.T @ errors]
        if anchors is None:
            gradients[0] = torch.cat([hidden.mT @ errors, gradients[0]], dim=1)
            hidden_errors = (errors @ outputs[:, :hidden_size].mT).mul_(products.div_(hidden))
            gradients.append(inputs.T @ hidden_errors)
        else:
            gradients[0][..., 0] += outputs[..., 0] @ curvature
        optimizer.step(gradients)

    change = step_size * outputs[..., 0]
    trained = replace(networks, hidden_weights=hidden_weights).add_coefficients(change)
    return trained if anchors is None else trained.add_constant(-change @ means)


class AdamW:
    """AdamW with default betas and a cosine schedule. `torch.optim` takes seconds to load."""

    def __init__(
        self,
        parameters: list[Tensor],
        total_steps: int,
        learning_rate: float,
        rate_factors: list[float] | None = None,
    ) -> None:
        """`rate_factors` multiply the learning rate of each parameter."""
        self.state = [(p, torch.zeros_like(p), torch.zeros_like(p)) for p in parameters]
        self.rates = [learning_rate * factor for factor in rate_factors or [1.0] * len(parameters)]
        self.total_steps, self.step_count = total_steps, 0

    def step(self, gradients: list[Tensor]) -> None:
        """Update the parameters in place."""
        schedule = (1 + math.cos(math.pi * self.step_count / self.total_steps)) / 2
        self.step_count += 1
        for index, (parameter, mean, square) in enumerate(self.state):
            learning_rate = schedule * self.rates[index]
            mean.lerp_(gradients[index], 0.1)
            square.lerp_(gradients[index].square(), 0.001)
            std = (square / (1 - 0.999**self.step_count)).sqrt_().add_(1e-8)
            parameter.mul_(1 - learning_rate * WEIGHT_DECAY)
            parameter.addcdiv_(mean, std, value=-learning_rate / (1 - 0.9**self.step_count))


def _fit_basis(embeddings: Tensor) -> Tensor:
    """`[F, D + 1]`: principal components, at one common scale, then the constant.

    A small set keeps them all. Otherwise the saved weights would lie in the span of its faces,
    which reveals their membership.
    """
    mean = embeddings.mean(0).double()
    centered = embeddings.double() - mean
    variances, axes = torch.linalg.eigh((centered.T @ centered).cpu() / len(centered))
    std = variances[-COMPONENT_COUNT:].mean().clamp(min=1e-12).sqrt()
    is_large = len(embeddings) >= FACES_PER_DIMENSION * len(mean)
    axes = ((axes[:, -COMPONENT_COUNT:] if is_large else axes).T / std).to(mean)
    basis = pad(torch.column_stack([axes, -axes @ mean]), (0, 0, 0, 1))
    basis[-1, -1] = 1
    return basis.float()
