"""Every public name of release 0.2.1 still exists. A later release may add names, but drop none.

`test_released_files.py` covers the names inside saved calibrators, galleries and exports.
"""

import csv
import inspect
import json
import pkgutil
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from faircal_torch import (
    Backbone,
    Baseline,
    Calibrator,
    Faces,
    FaceVerifier,
    Gallery,
    InputError,
    SetupError,
    evaluate,
    load,
    read_faces,
    write_faces,
)
from faircal_torch.calibrators import METHODS
from faircal_torch.cli import main
from faircal_torch.synthetic import synthetic_faces, synthetic_pairs

FIXTURES = Path(__file__).parent / "fixtures" / "format-2"

# Parameters before `*` keep their position. Those after it may be in any order.
SIGNATURES = {
    "Backbone": "model * preprocess size mean std channels align output weights detector "
    "precision tune",
    "Backbone.to_onnx": "self",
    "Baseline": "* map n_bins seed",
    "CohortCal": "* equal_fpr seed",
    "FairCal": "n_clusters * map n_bins shrinkage centroids seed",
    "FairCal.assign": "self embeddings",
    "Calibrator": "* seed",
    "Calibrator.fit_formula": "self data cosine",
    "FaceVerifier": "backbone calibrator * detect",
    "FaceVerifier.forward": "self images1 images2 * log_odds prior",
    "Faces": "embeddings names failed origin * face_counts boxes turns unclear guard skipped",
    "Gallery": "calibrator faces names * identities sharded",
    "Gallery.add": "self faces names * identities",
    "Gallery.remove": "self names * identities",
    "Gallery.search": "self probes k * prior",
    "Gallery.duplicates": "self fpir * k prior",
    "Gallery.threshold": "self fpir * log_odds prior",
    "Gallery.warm_up": "self",
    "Gallery.save": "self path",
    "Gallery.load": "path device * sharded",
    "embed": "backbone photos * detect batch_size",
    "evaluate": "embeddings pairs same * groups folds identities reference fpr fpir methods "
    "clusters calibrator map n_bins shrinkage epochs max_train_pairs n_folds resamples min_errors "
    "paper_backbone device seed",
    "export_onnx": "model path * fpr prior",
    "load": "path device",
    "cli.main": "argv",
    "comparators.GST": "* fpr map n_bins",
    "comparators.FSN": "n_clusters * fpr centroids map n_bins seed",
    "comparators.ASNorm": "n_nearest * map n_bins",
    "data.ScoreList": "scores same",
    "data.read_images": "path faces * group reference columns sheet",
    "data.read_scores": "path * similarity distance group folds columns sheet",
    "data.long_run.embed_to_file": "backbone source output * detect batch_size force",
    "faces.Face": "box landmarks",
    "faces.embed_batches": "backbone photos * detect batch_size",
    "synthetic.synthetic_faces": "n_people photos width seed",
    "synthetic.synthetic_pairs": "faces impostors n_folds seed",
    "verifier.load_starter": "backbone",
}
for package in ("", "data."):
    SIGNATURES |= {
        f"{package}pool_templates": "faces templates media",
        f"{package}read_faces": "path * columns",
        f"{package}read_pairs": "path faces * group folds templates rfw_folds columns sheet",
        f"{package}write_faces": "faces path",
    }
for name in ("Calibrator", "Baseline", "FairCal", "CohortCal"):
    SIGNATURES |= {
        f"{name}.fit": "self embeddings pairs same * identities groups reference",
        f"{name}.forward": "self z1 z2 * log_odds prior",
        f"{name}.score_pairs": "self embeddings pairs * log_odds prior",
        f"{name}.score_matrix": "self a b * log_odds prior",
        f"{name}.threshold": "self fpr * log_odds prior",
        f"{name}.adapt": "self embeddings",
        f"{name}.check_shift": "self embeddings",
        f"{name}.face_states": "self unit",
        f"{name}.pair_log_odds": "self cosine first second",
        f"{name}.summary": "self",
        f"{name}.warm_up": "self",
        f"{name}.save": "self path",
    }
for name in ("Oracle", "GroupNorm"):
    SIGNATURES[f"comparators.{name}"] = "* map n_bins"
for name in ("FTC", "AGENDA", "PASS"):
    SIGNATURES[f"comparators.{name}"] = "* epochs max_pairs map n_bins seed"
for name in ("GST", "FSN", "FTC", "AGENDA", "PASS", "Oracle", "GroupNorm", "ASNorm"):
    SIGNATURES |= {
        f"comparators.{name}.fit": "self embeddings pairs same * groups identities",
        f"comparators.{name}.score_pairs": "self embeddings pairs * groups log_odds",
        f"comparators.{name}.raw_scores": "self embeddings pairs * groups",
    }

BACKBONE_FLAGS = (
    "--backbone --weights --model-output --detector --no-detect --precision --batch-size "
    "--preprocess --size --mean --std --channels --align"
)
PAIR_FLAGS = "--pairs --folds --templates --rfw-folds --column --sheet"
FLAGS = {
    "demo": "-o --output --device",
    "embed": f"-o --output --force --device {BACKBONE_FLAGS}",
    "fit": f"-o --output --images --group --reference --device {PAIR_FLAGS} --method --clusters "
    "--map --bins --shrinkage --seed",
    "adapt": "-o --output --column --device",
    "score": f"-o --output --fpr --prior --device {PAIR_FLAGS}",
    "verify": f"--fpr --prior --json --device {BACKBONE_FLAGS}",
    "search": "-o --output --top --fpir --folder-per-person --prior --column --device",
    "evaluate": f"-o --output {PAIR_FLAGS} --images --reference --scores --similarity --distance "
    "--group --calibrator --bins --fpr --fpir --methods --clusters --shrinkage --map --epochs "
    "--max-train-pairs --n-folds --resamples --min-errors --paper-backbone --seed --device",
    "export": f"-o --output --with-backbone --fpr --prior {BACKBONE_FLAGS}",
    "bench": f"--pairs --images --photos --json --device {BACKBONE_FLAGS}",
    "doctor": "--device",
}

GROUP_METRICS = (
    "auroc eer tpr@1% tpr@0.1% fnr_at_fpr@1% deployed_fpr@1% deployed_fnr@1% ks ece brier "
    "log_loss cllr min_cllr"
)
DISPARITY_METRICS = " ".join(
    [
        f"{metric}_{statistic}{rate}"
        for metric, rate in [("fpr", "@1%"), ("fnr", "@1%"), ("ks", ""), ("ece", ""), ("brier", "")]
        for statistic in ("mean", "aad", "mad", "std")
    ]
    + [f"{x}_{y}@1%" for x in ("fpr", "fnr") for y in ("max_min", "max_geomean", "gini")]
    + ["garbe@1%"]
)
PER_GROUP = f"method group impostor_pairs genuine_pairs {GROUP_METRICS} own_tpr@1% fpr@1% fnr@1%"
ESTIMATE_FIELDS = "value low high difference difference_low difference_high errors withheld"
REPORT_COLUMNS = {
    "operating_point": "method threshold_from target_fpr group impostor_pairs genuine_pairs fpr "
    "fpr_low fpr_high fnr fnr_low fnr_high within_rate threshold withheld attribute model",
    "metrics": f"method {GROUP_METRICS} {DISPARITY_METRICS} withheld model",
    "groups": f"{PER_GROUP} withheld attribute model",
    "attributes": f"method attribute {DISPARITY_METRICS} withheld model",
    "folds": f"{PER_GROUP} fold attribute model",
    "intervals": f"method group metric {ESTIMATE_FIELDS} attribute model",
    "model_changes": f"method group metric {ESTIMATE_FIELDS} attribute model",
    "false_matches": "method global_fpr group1 group2 impostor_pairs errors fpr withheld "
    "attribute model",
    "searches": "method group metric value low high searches enrolled attribute model",
    "detections": "group photos failed failed_percent poor poor_percent attribute model",
}


def assert_includes(actual_names, expected_names):
    assert [name for name in expected_names.split() if name not in actual_names] == []


def assert_has_attributes(instance, expected_names):
    assert [name for name in expected_names.split() if not hasattr(instance, name)] == []


def read_header(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return next(csv.reader(file))


def run_command(command_line):
    assert main([*command_line.split(), "--device", "cpu"]) == 0


@pytest.fixture(scope="module")
def synthetic():
    return synthetic_faces(n_people=120, photos=3, width=48)


@pytest.fixture(scope="module")
def faces(synthetic):
    names = [f"{identity}/{row}.jpg" for row, identity in enumerate(synthetic.identities.tolist())]
    return Faces(synthetic.embeddings, names)


@pytest.fixture(scope="module")
def cal(synthetic):
    return Baseline().fit(synthetic.embeddings, identities=synthetic.identities)


@pytest.fixture
def input_files(faces, cal, tmp_path, monkeypatch):
    """Writes faces.npz and cal.safetensors to a new working directory."""
    monkeypatch.chdir(tmp_path)
    write_faces(faces, "faces.npz")
    cal.save("cal.safetensors")


@pytest.fixture
def backbone_flags(input_files):
    """Writes model.onnx, a 48-d pooling model, and two images. Returns the flags that select it."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        pool (float[N, 3, 112, 112] image) => (float[N, 48] embedding) {
            pooled = AveragePool <kernel_shape = [28, 28], strides = [28, 28]> (image)
            embedding = Flatten (pooled)
        }""")
    onnx.save(model, "model.onnx")
    Path("images").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    for name in ("a.png", "b.png"):
        Image.fromarray(pixels).resize((112, 112)).save(Path("images", name))
    return "--backbone model.onnx --preprocess arcface --no-detect --precision float32"


def test_imports_and_parameters():
    mismatches = {}
    for name, expected in SIGNATURES.items():
        signature = inspect.signature(pkgutil.resolve_name(f"faircal_torch.{name}"))
        positional, _, keywords = (part.split() for part in expected.partition("*"))
        parameters = signature.parameters
        leading = [x.name for x in parameters.values() if x.kind == x.POSITIONAL_OR_KEYWORD]
        required = {x.name for x in parameters.values() if x.default is x.empty}
        if (
            leading[: len(positional)] != positional
            or not parameters.keys() >= set(keywords)
            or not required <= set(positional)
        ):
            mismatches[name] = f"expected ({expected}), found {signature}"
    assert not mismatches


def test_error_base_classes_and_method_names():
    assert issubclass(InputError, ValueError)
    assert issubclass(SetupError, RuntimeError)
    for method in ("baseline", "faircal", "cohortcal"):
        assert METHODS[method].method == METHODS[method].__name__.lower() == method


def test_benchmark_modules():
    names = "__main__ calibration_sets deployment fairness false_alarms machine_code photos shift"
    assert [name for name in names.split() if not find_spec(f"benchmarks.{name}")] == []


def test_calibrator_attributes_and_summary_keys(cal, synthetic):
    assert_has_attributes(cal, "suspects small_groups genuine_share width origin method")
    assert_has_attributes(load(FIXTURES / "faircal.safetensors"), "centroids")
    shift = cal.check_shift(synthetic.embeddings)
    assert_has_attributes(shift, "unlike differences score distance too_few")
    summary = cal.summary()
    assert summary.keys() >= {
        *("method", "backbone", "width", "faces", "people", "genuine pairs", "genuine share"),
        *("impostor pairs", "held-out impostor pairs", "false rejects", "notes"),
    }
    rate, lower_bound, upper_bound = summary["false rejects"]["0.01"]
    assert lower_bound <= rate <= upper_bound
    adapted = cal.adapt(synthetic.embeddings)
    assert adapted.summary().keys() >= {"adapted to faces", "adapted to people"}


def test_subclass_hook_arguments(synthetic, monkeypatch):
    monkeypatch.setitem(METHODS, "hooks", None)  # so that teardown unregisters the subclass
    del METHODS["hooks"]

    class Hooks(Calibrator):
        def fit_formula(self, data, cosine):
            return {"mean": data.embeddings.mean(0), "scale": cosine[~data.same].std()}

        def pair_log_odds(self, cosine, first, second):
            return cosine / self.scale

    pairs, same, _ = synthetic_pairs(synthetic, n_folds=1)
    assert Hooks().fit(synthetic.embeddings, pairs, same).mean.shape == (48,)
    assert METHODS["hooks"] is Hooks


def test_faces_attributes(synthetic):
    assert_has_attributes(synthetic, "embeddings identities groups")
    assert_has_attributes(
        read_faces(FIXTURES / "embeddings.npz"),
        "embeddings names failed skipped origin face_counts boxes turns unclear poorness guard",
    )


def test_gallery_result_attributes(cal, faces):
    gallery = Gallery(cal, faces)
    assert gallery.names == faces.names
    assert_has_attributes(gallery.search(faces), "rows log_odds probability names")
    rows, log_odds, names = duplicates = gallery.duplicates()
    assert duplicates.rows is rows and duplicates.log_odds is log_odds and duplicates.names is names


@pytest.mark.parametrize("command", FLAGS)
def test_command_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    option_lines = re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)", capsys.readouterr().out, re.MULTILINE)
    assert_includes(", ".join(option_lines).split(", "), FLAGS[command])


def test_score_columns(input_files):
    Path("pairs.csv").write_text("image1,image2,cosine\n0/0.jpg,0/1.jpg,1\n")
    run_command("score cal.safetensors faces.npz --pairs pairs.csv --fpr 0.01 -o scores.csv")
    expected = "image1 image2 input_cosine cosine probability log_odds accept"
    assert_includes(read_header("scores.csv"), expected)


def test_search_columns(input_files):
    search = "search cal.safetensors faces.npz"
    run_command(f"{search} faces.npz --fpir 0.3 --folder-per-person -o hits.csv")
    assert_includes(read_header("hits.csv"), "probe rank match probability log_odds accept")
    run_command(f"{search} -o duplicates.csv")
    assert_includes(read_header("duplicates.csv"), "image1 image2 probability log_odds")


def test_backbone_runtime_and_verifier_calibrator(backbone_flags, cal):
    backbone = Backbone("model.onnx", preprocess="arcface", tune=False)
    assert isinstance(backbone.runtime, str)
    assert FaceVerifier(backbone, cal, detect=False).calibrator.width == 48


def test_embed_arrays(backbone_flags):
    run_command(f"embed images {backbone_flags} -o embedded.npz")
    with np.load("embedded.npz") as archive:
        assert_includes(
            archive.files,
            "embeddings names failed_names failed_reasons origin face_counts boxes turns unclear "
            "faircal_version digests setup",
        )


def test_verify_json_keys(backbone_flags, capsys):
    run_command(
        f"verify cal.safetensors images/a.png images/b.png --fpr 0.01 --json {backbone_flags}"
    )
    output = json.loads(capsys.readouterr().out)
    assert_includes(
        output,
        "probability log_odds cosine prior threshold stranger_rate fpr accept failed photos "
        "starter notes",
    )
    assert_includes(output["photos"][0], "name faces box turn unclear poorness")


def test_evaluation_attributes_files_and_columns(synthetic, tmp_path):
    result = evaluate(
        {"old": synthetic.embeddings, "new": torch.tanh(3 * synthetic.embeddings)},
        identities=synthetic.identities,
        groups=synthetic.groups % 2,
        methods=["baseline"],
        n_folds=2,
        resamples=40,
        min_errors=0,
        fpr=0.01,
        fpir=0.3,
        device="cpu",
    )
    assert isinstance(result.finding[0], str)
    assert callable(result.charts)
    assert_has_attributes(result["new/baseline", "fpr_aad@1%"], ESTIMATE_FIELDS)
    assert set(result.searches["metric"]) >= {"fpir", "fnir"}
    result.save(tmp_path)
    for name, expected_columns in REPORT_COLUMNS.items():
        assert_includes(read_header(tmp_path / f"{name}.csv"), expected_columns)
        assert_includes(getattr(result, name).columns, expected_columns)
    for pattern in ("report.html", "charts/*.svg", "tables/*.tex"):
        assert list(tmp_path.glob(pattern)), pattern
    provenance = json.loads((tmp_path / "provenance.json").read_text(encoding="utf-8"))
    assert_includes(provenance, "date versions settings methods sha256")
