import pytest

from faircal_torch import evaluate
from faircal_torch.synthetic import GROUP_NAMES, synthetic_faces, synthetic_pairs


@pytest.fixture(scope="session")
def listed():
    """Keyword arguments of `evaluate` for a small, unfair pair list."""
    faces = synthetic_faces(n_people=480, width=32)
    pairs, same, folds = synthetic_pairs(faces, impostors=16_000, n_folds=2)
    return {
        "embeddings": faces.embeddings,
        "pairs": pairs,
        "same": same,
        "folds": folds,
        "groups": [GROUP_NAMES[group] for group in faces.groups],
        "identities": faces.identities,
    }


@pytest.fixture(scope="session")
def result(listed):
    return evaluate(**listed, methods="faircal", device="cpu")


@pytest.fixture(scope="session")
def rfw(lfw):
    """Two models' distances on 24,000 pairs of RFW's people, beside the LFW folder."""
    if not (path := lfw.parent / "rfw" / "scores.csv.gz").exists():
        pytest.skip(f"{path} is missing")
    return path
