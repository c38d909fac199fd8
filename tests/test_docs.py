"""The examples in the manual and in docstrings, and the README's commands, run as written."""

import copy
import doctest
import pkgutil
import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn

import faircal_torch
from faircal_torch import Faces, FairCal
from faircal_torch.cli import main
from faircal_torch.faces import find_photos
from faircal_torch.synthetic import synthetic_faces, synthetic_pairs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("weights/*.md")]
SOURCES = sorted(ROOT.glob("faircal_torch/**/*.py"))
# Examples that open these need real photos and weights. The others run anywhere.
PHOTOS = re.compile(r'"photos/"|"a\.jpg"|"sface"|"facenet-webface"')


def blocks(page, language):
    text = page.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def photos(lfw, weights, monkeypatch):
    """Makes photos/, a.jpg and b.jpg, and returns the names in photos/."""
    monkeypatch.setenv("FAIRCAL_WEIGHTS", str(weights))
    names = find_photos(lfw / "images")[:100]
    for name in names:
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(lfw / "images" / name, Path("photos", name))
    shutil.copyfile(Path("photos", names[0]), "a.jpg")
    shutil.copyfile(Path("photos", names[1]), "b.jpg")
    return names


@pytest.fixture(scope="module")
def fitted():
    made = synthetic_faces()
    pairs, same, _ = synthetic_pairs(made)
    cal = FairCal().fit(made.embeddings, pairs, same)
    return made.embeddings, made.identities, pairs, same, cal


@pytest.fixture
def assumed(fitted):
    """The variables and the calibrator file that the manual's examples take for granted."""
    embeddings, people, pairs, same, cal = copy.deepcopy(fitted)
    cal.save("cal.safetensors")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 14, 14), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    return {
        "my_model": model,
        "vectors": embeddings[:3].numpy(),
        "faces": Faces(embeddings, [f"{p}/{row}.jpg" for row, p in enumerate(people.tolist())]),
        "embeddings": embeddings,
        "people": people,
        "labels": people,
        "pairs": pairs,
        "same": same,
        "z1": embeddings[:8],
        "z2": embeddings[8:16],
        "cal": cal,
    }


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python")],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_python_examples_run(page, assumed, request):
    examples = blocks(page, "python")
    if any(PHOTOS.search(example) for example in examples):
        names = request.getfixturevalue("photos")
    for number, example in enumerate(examples, 1):
        exec(compile(example, f"{page.name}, example {number}", "exec"), assumed)
    if any('"photos/"' in example for example in examples):
        assert (assumed["faces"].names, assumed["faces"].failed) == (names, {})


@pytest.mark.parametrize(
    "name",
    [
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in SOURCES
        if ">>> " in path.read_text(encoding="utf-8")
    ],
)
def test_docstring_examples_run(name, request):
    """They may use their module's names, the public ones, and the synthetic data."""
    public = {key: getattr(faircal_torch, key) for key in faircal_torch.__all__}
    public |= {"synthetic_faces": synthetic_faces, "synthetic_pairs": synthetic_pairs}
    module = import_module(name)
    tests = doctest.DocTestFinder().find(module, globs=public | {"torch": torch} | vars(module))
    if any(PHOTOS.search(example.source) for test in tests for example in test.examples):
        request.getfixturevalue("photos")
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    report = []
    for test in tests:
        runner.run(test, out=report.append)
    assert runner.tries, "doctest found none of the module's examples"
    assert not runner.failures, "".join(report)


def named_in(text):
    """The dotted paths that a page imports or mentions."""
    yield from re.findall(r"(?<![\w/-])faircal_torch(?:\.\w+)+", text)
    for module, names in re.findall(r"from (faircal_torch[\w.]*) import ([\w, ]+)", text):
        yield from (f"{module}.{name.split()[0]}" for name in names.split(","))


def test_every_documented_name_is_at_its_documented_path():
    documented = [name for page in PAGES for name in named_in(page.read_text(encoding="utf-8"))]
    assert "faircal_torch.Backbone" in documented
    missing = []
    for name in sorted(set(documented)):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            missing.append(name)
    assert not missing


def test_the_readmes_commands_run(photos, capsys):
    Path("pairs.csv").write_text(
        "image1,image2\n" + "".join(f"{photos[0]},{name}\n" for name in photos[1:])
    )
    Path("images.csv").write_text(
        "image,gender\n" + "".join(f"{name},{'fm'[row >= 50]}\n" for row, name in enumerate(photos))
    )
    lines = "".join(blocks(ROOT / "README.md", "sh")).splitlines()
    for words in (shlex.split(line, comments=True) for line in lines):
        if words[:1] == ["faircal"]:
            assert main(words[1:]) == 0, capsys.readouterr().err
    assert "decision     accept" in capsys.readouterr().out
    assert len(Path("scores.csv").read_text().splitlines()) == len(photos)
    assert Path("report/report.html").is_file()
