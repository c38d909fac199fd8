"""The recipe of docs/formats.md for fitting on templates."""

import re
from pathlib import Path

import torch

from faircal_torch import Faces, pool_templates
from faircal_torch.synthetic import synthetic_faces

PAGE = Path(__file__).parents[2] / "docs/formats.md"


def test_documented_template_recipe_verifies_unseen_identities():
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    (recipe,) = (block for block in blocks if "pool_templates" in block)
    embeddings, identities, _ = synthetic_faces(n_people=160, photos=4, width=64)
    names = [f"{identity}/{row}.jpg" for row, identity in enumerate(identities.tolist())]
    faces = Faces(embeddings, names)
    namespace = {"faces": faces.take((identities < 80).nonzero()[:, 0])}
    exec(recipe, namespace)
    cal = namespace["template_cal"]
    assert cal.summary()["genuine pairs"] == 80

    rows = (identities >= 80).nonzero()[:, 0]
    first, second = (pool_templates(faces.take(rows[start::2])) for start in (0, 1))
    is_accepted = cal.score_matrix(first, second) >= cal.threshold(fpr=0.01)
    is_genuine = torch.eye(80, dtype=torch.bool)
    assert is_accepted[is_genuine].float().mean() >= 0.9
    assert is_accepted[~is_genuine].float().mean() <= 0.02
