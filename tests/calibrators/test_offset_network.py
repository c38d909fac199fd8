"""CohortCal's network, optimizer and curve, against autograd, `torch.optim` and scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import SplineTransformer
from torch.nn.functional import normalize, softplus
from torch.testing import assert_close

from faircal_torch.calibrators.cohortcal import curve, network
from faircal_torch.calibrators.cohortcal.cohort import Cohort, Neighbors
from faircal_torch.kernels.offset_formula import compute_offsets, interpolate

FACE_COUNT, EMBEDDING_DIM, NETWORK_COUNT = 40, 12, 2
FPR, SCALE = 0.1, 0.3
FIRST_NETWORK = torch.zeros(FACE_COUNT, dtype=torch.int64)


def draw_normal(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def export_network(networks):
    return networks.export(torch.tensor([-torch.inf, torch.inf]), torch.empty(0))


@pytest.fixture(scope="module")
def cohort():
    """Every face is a neighbor of every other, so each pair is listed in both directions."""
    embeddings = normalize(draw_normal(FACE_COUNT, EMBEDDING_DIM, seed=0))
    rows = torch.arange(FACE_COUNT)
    weights = (1 - torch.eye(FACE_COUNT)) / (FACE_COUNT - 1)
    cosines = embeddings @ embeddings.T
    neighbors = Neighbors(rows.repeat(FACE_COUNT, 1), cosines, weights, weights.sum(1))
    return Cohort(rows, embeddings, neighbors, network.FULL_RATE_IDENTITY_COUNT)


@pytest.fixture(scope="module")
def networks(cohort):
    """Networks with random coefficients."""
    initial = network.initialize_networks(cohort, NETWORK_COUNT, 0.2, seed=0)
    return initial.add_coefficients(draw_normal(*initial.coefficients.shape, seed=1) / 200)


def test_objective_gradients_match_autograd(cohort):
    objective = network.Objective(cohort.neighbors, FPR, SCALE)
    offsets = (0.2 + 0.05 * draw_normal(FACE_COUNT, seed=2)).requires_grad_()
    objective.compute_losses(offsets).sum().backward()
    with torch.no_grad():
        assert_close(
            objective.compute_gradients(slice(None), offsets, offsets), SCALE * offsets.grad
        )


@pytest.mark.parametrize("has_anchors", [False, True])
def test_backpropagation_matches_autograd(cohort, has_anchors, monkeypatch):
    """With no input noise and one batch, each step differentiates the loss written out here."""
    steps, apply_step = [], network.AdamW.step

    def record_step(optimizer, gradients):
        steps.append(([p.clone().requires_grad_() for p, *_ in optimizer.state], gradients))
        apply_step(optimizer, gradients)

    monkeypatch.setattr(network.AdamW, "step", record_step)
    monkeypatch.setattr(network, "INPUT_NOISE", 0.0)
    initial = network.initialize_networks(cohort, NETWORK_COUNT, 0.2, seed=0)
    is_training = torch.stack([cohort.rows >= 0, cohort.rows % 3 > 0])
    indicators = (cohort.embeddings[:, :2] > 0).float()
    anchors = normalize(draw_normal(25, EMBEDDING_DIM, seed=3)) if has_anchors else None
    objective, anchor_weight = network.Objective(cohort.neighbors, FPR, SCALE), 1.5
    trained = network.train_networks(
        initial, cohort, objective, is_training, indicators, 0, anchors, anchor_weight
    )

    def compute_activations(embeddings, hidden_weights):
        features = initial.compute_features(embeddings).expand(NETWORK_COUNT, -1, -1)
        return torch.cat([(1 + (features @ hidden_weights) ** 2).sqrt(), features], dim=2)

    def compute_loss_and_offsets(outputs, hidden_weights=initial.hidden_weights):
        activations, anchor_loss = compute_activations(cohort.embeddings, hidden_weights), 0
        if has_anchors:
            activations = activations - activations.mean(1, keepdim=True)
            activations[..., -1] = 1
            changes = compute_activations(anchors, hidden_weights) @ outputs[..., :1]
            variances = (network.OUTPUT_SCALE * changes).var(1, correction=0)
            anchor_loss = 2 * anchor_weight * variances.sum() / network.OUTPUT_SCALE
        predictions = activations @ outputs
        offsets = 0.2 + network.OUTPUT_SCALE * SCALE * predictions[..., 0]
        scores = (cohort.neighbors.cosines - offsets[0].detach() - offsets[..., None]) / SCALE
        pinball = softplus(scores, beta=1 / network.TEMPERATURE) / FPR - scores
        targets = (indicators - indicators.mean(0)) / indicators.std(0).sqrt()
        losses = (pinball * cohort.neighbors.weights).sum(2) / network.OUTPUT_SCALE
        losses = losses + network.AUXILIARY_WEIGHT * (predictions[..., 1:] - targets).square().mean(
            2
        )
        return (losses * is_training).mean(1).sum() + anchor_loss, offsets

    for parameters, gradients in steps[::20]:
        expected = torch.autograd.grad(compute_loss_and_offsets(*parameters)[0], parameters)
        assert_close(gradients, list(expected), atol=1e-4, rtol=1e-3)
    # The learning rate of the last step is almost 0.
    final_offsets = compute_loss_and_offsets(*steps[-1][0])[1][0].detach()
    actual = trained.compute_offsets(cohort.embeddings, FIRST_NETWORK)
    assert_close(actual, final_offsets, atol=1e-4, rtol=0)


def test_adamw_matches_torch_optim():
    actual = [draw_normal(3, 4, seed=0).double(), draw_normal(5, seed=1).double()]
    expected = [parameter.clone() for parameter in actual]
    optimizer = network.AdamW(actual, 30, 0.05)
    reference = torch.optim.AdamW(expected, lr=0.05, weight_decay=network.WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(reference, 30)
    for step in range(30):
        for parameter in expected:
            parameter.grad = draw_normal(*parameter.shape, seed=step).double()
        optimizer.step([parameter.grad for parameter in expected])
        reference.step()
        schedule.step()
    assert_close(actual, expected)


def test_export_and_import_preserve_offsets(cohort, networks):
    unit = normalize(draw_normal(FACE_COUNT, EMBEDDING_DIM, seed=4))
    expected, tensors = networks.compute_offsets(unit, FIRST_NETWORK), export_network(networks)
    assert expected.std() > 0.01
    assert_close(compute_offsets(tensors, unit), expected)
    imported = network.import_networks(cohort, 3, tensors)
    assert_close(imported.compute_offsets(unit, cohort.rows % 3), expected)
    assert_close(export_network(imported), tensors)


def test_hinge_units_add_a_smooth_relu_to_every_network(cohort, networks):
    planes, weights = 4 * draw_normal(3, EMBEDDING_DIM + 1, seed=5), torch.tensor([0.1, 0.02, 0.05])
    unit, indices = cohort.embeddings, cohort.rows % NETWORK_COUNT
    products = unit @ planes[:, :-1].T + planes[:, -1]
    added = (products + (1 + products**2).sqrt()) / 2 @ weights
    extended = networks.add_hinge_units(planes, weights)
    expected = networks.compute_offsets(unit, indices) + added
    assert_close(extended.compute_offsets(unit, indices), expected)
    expected = networks.compute_offsets(unit, FIRST_NETWORK) + added
    assert_close(compute_offsets(export_network(extended), unit), expected)


def test_fit_curve_matches_sklearn_logistic_regression(monkeypatch):
    """The reference is an unpenalized regression on linear splines, with Platt's targets."""
    monkeypatch.setattr(curve, "SMOOTHNESS", 0.0)
    same = torch.arange(20_000) < 5000
    scores = 0.1 * draw_normal(20_000, seed=0).double()
    scores = torch.where(same, 0.3 + 1.2 * scores, scores)
    fitted = curve.fit_curve(scores, same)
    splines = SplineTransformer(degree=1, knots=fitted[0, :, None].numpy(), extrapolation="linear")
    design = splines.fit_transform(scores[:, None].numpy())
    targets = np.where(same, 5001 / 5002, 1 / 15_002)
    reference = LogisticRegression(C=1e9, solver="newton-cholesky", tol=1e-10, fit_intercept=False)
    labels, weights = np.repeat([1, 0], len(design)), np.concatenate([targets, 1 - targets])
    reference.fit(np.tile(design, (2, 1)), labels, sample_weight=weights)
    expected = reference.predict_proba(design)[:, 1]
    np.testing.assert_allclose(interpolate(fitted, scores).sigmoid(), expected, atol=5e-3)


@pytest.mark.parametrize("separation", [-3.0, 0.0, 1000.0])
def test_fit_curve_is_finite_and_strictly_increasing(separation):
    same = torch.arange(500) < 100
    fitted = curve.fit_curve((draw_normal(500, seed=0) + separation * same) / 1000, same)
    assert fitted.isfinite().all()
    assert (fitted.diff() > 0).all()
