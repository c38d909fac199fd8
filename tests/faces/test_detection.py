"""Detection and cropping, against facenet-pytorch and Pillow."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance, ImageFilter
from torchvision.ops import box_iou

from faircal_torch import Backbone, InputError, embed
from faircal_torch.faces import Face
from faircal_torch.faces.detectors.base import main_face
from faircal_torch.faces.detectors.canvas import Canvas
from faircal_torch.faces.detectors.mtcnn import Mtcnn
from faircal_torch.faces.detectors.mtcnn_nets import FusedNet, Net
from faircal_torch.faces.images.crops import TEMPLATE, aligned_crops, box_crops
from faircal_torch.faces.images.decoding import image_pixels
from faircal_torch.kernels.cpu.pooled import apply_layer, make_layer


@pytest.fixture
def peer(monkeypatch):
    from facenet_pytorch import MTCNN

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # its weights are in the old format
    with warnings.catch_warnings(action="ignore"):
        return MTCNN()


def detect(images, device="cpu"):
    photos = [image_pixels(image).to(device) for image in images]
    return list(map(main_face, Mtcnn(torch.device(device))(photos), photos))


def scene(size, *placed):
    canvas = Image.new("RGB", size, (90, 110, 130))
    for image, side, corner in placed:
        canvas.paste(image.resize((side, side)), corner)
    return canvas


@pytest.mark.parametrize(("name", "side"), [("pnet", 30), ("rnet", 24), ("onet", 48)])
def test_networks_match_facenet_pytorch(peer, name, side):
    x = torch.randn(3, 3, side, side, generator=torch.Generator().manual_seed(0))
    *offsets, classes = getattr(peer, name)(x)
    plain = Net(name, torch.device("cpu"))
    fused = FusedNet(plain)
    for ours in (plain(x), fused(x)):
        torch.testing.assert_close(ours[:, 0].sigmoid(), classes[:, 1])
        torch.testing.assert_close(ours[:, 1:], torch.cat(offsets, dim=1))
    assert torch.equal(fused(x[2:]), fused(x)[2:])
    assert fused(x[:0]).shape[1:] == ours.shape[1:]


def test_the_fused_layer_matches_torch_on_any_shape():
    rng = np.random.default_rng(0)
    for _ in range(60):
        count, given, window = rng.integers(1, [40, 20, 5]).tolist()
        pool, sides = int(rng.choice([0, 2, 3])), rng.integers(window + 2, 16, 2)
        shapes = (rng.integers(1, 9), *sides, given), (count, window, window, given), count, count
        x, weights, bias, slopes = (rng.standard_normal(shape, np.float32) for shape in shapes)
        found = apply_layer(make_layer(weights, bias, slopes, pool), x)
        images, filters = (torch.tensor(each).permute(0, 3, 1, 2) for each in (x, weights))
        expected = F.prelu(F.conv2d(images, filters, torch.tensor(bias)), torch.tensor(slopes))
        expected = F.max_pool2d(expected, pool, 2, ceil_mode=True) if pool else expected
        np.testing.assert_allclose(found, expected.permute(0, 2, 3, 1), rtol=1e-4, atol=1e-4)


def test_a_detector_whose_kernel_fails_runs_in_torch(monkeypatch):
    assert Mtcnn(torch.device("cpu"), tune=True).is_fused
    monkeypatch.setattr("faircal_torch.kernels.cpu.pooled._apply", None)
    assert not Mtcnn(torch.device("cpu"), tune=True).is_fused


@pytest.mark.parametrize("size", [12, 24, 48, 96])
def test_patches_are_area_means_at_every_scale(size, device):
    y, x = torch.meshgrid(torch.arange(240), torch.arange(240), indexing="ij")
    photo = torch.stack([x, y, (x + y) % 2 * 200]).byte()  # two ramps, and a pattern that aliases
    box = torch.tensor([[[30.0, 20.0, 222.0, 212.0]]], device=device)
    patch = Canvas([photo.to(device)], 240).patches(box, size)[0, 0].permute(2, 0, 1)
    expected = F.avg_pool2d(photo[:, 20:212, 30:222].float(), 192 // size)
    assert (patch.cpu() * 128 + 127.5 - expected).abs().max() < 3


def test_boxes_and_landmarks_match_facenet_pytorch(peer, paths, device):
    images = [Image.open(path) for path in paths[::40]]
    errors = []
    for image, face in zip(images, detect(images, device), strict=True):
        boxes, _, points = peer.detect(image, landmarks=True)
        overlap = box_iou(torch.tensor(face.box).view(1, 4), torch.tensor(boxes.astype(float)))[0]
        assert overlap.max() > 0.8
        errors.append(face.landmarks - points[overlap.argmax()].astype(float))
    assert np.abs(errors).mean() < 1.5


@pytest.mark.parametrize(
    "spoil",
    [
        lambda image: image.resize((48, 48)),
        lambda image: image.filter(ImageFilter.GaussianBlur(4)),
        lambda image: ImageEnhance.Brightness(image).enhance(0.25),
        lambda image: image.crop((88, 92, 162, 176)),
    ],
    ids=["thumbnail", "blurred", "dark", "fills the frame"],
)
def test_hard_photos_lose_no_faces_to_facenet_pytorch(peer, paths, spoil):
    images = [spoil(Image.open(path)) for path in paths[::30]]
    found = sum(face is not None for face in detect(images))
    assert found >= max(18, sum(peer.detect(image)[0] is not None for image in images))


def test_the_main_face_is_large_and_central(sface, paths):
    a, b = Image.open(paths[0]), Image.open(paths[10])
    scenes = [
        scene((900, 500), (b, 150, (375, 175)), (a, 330, (0, 100))),  # larger, though aside
        scene((900, 500), (b, 260, (0, 0)), (a, 250, (325, 125))),  # as large, and central
        scene((2400, 1600), (b, 150, (300, 200)), (a, 250, (1500, 900))),  # both far away
    ]
    z = embed(sface, [a, b, *scenes]).embeddings
    assert (z[2:] @ z[0] > 0.85).all()
    assert (z[2:] @ z[1] < 0.4).all()


def test_the_count_and_the_box_are_reported_and_a_close_choice_is_unclear(tiny, paths, device):
    a, b = Image.open(paths[0]), Image.open(paths[10])
    side_by_side = scene((500, 250), (a, 250, (0, 0)), (b, 250, (250, 0)))
    behind = scene((500, 300), (b, 200, (300, 0)), (a, 300, (50, 0)))
    faces = embed(tiny.to(device), [a, side_by_side, behind, Image.new("RGB", (99, 99)), b"broken"])
    assert faces.face_counts.tolist() == [1, 2, 2, 0, 0]
    assert faces.unclear.tolist() == [False, True, False, False, False]
    assert box_iou(faces.boxes[2:3], faces.boxes[:1] * 1.2 + torch.tensor([50, 0, 50, 0])) > 0.8
    assert faces.boxes[3:].isnan().all()
    assert faces.take(torch.tensor([4, 1])).face_counts.tolist() == [0, 2]


@pytest.mark.parametrize("align", ["five-point", "box"])
def test_turned_photos_give_the_upright_crops(align, paths, device):
    pixels = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(8), torch.nn.Flatten())
    backbone = Backbone(pixels, preprocess="arcface", align=align, precision="float32").to(device)
    photos = [Image.open(path).crop((0, 20, 250, 230)) for path in paths[::150]]
    photos.append(scene((900, 600), (photos[0], 250, (500, 100))))  # too small for a thumbnail
    upright = embed(backbone, photos)
    assert not upright.turns.any()
    for degrees in (90, 180, 270):
        turned = embed(backbone, [photo.rotate(-degrees, expand=True) for photo in photos])
        assert (turned.turns == degrees).all()
        assert F.cosine_similarity(turned.embeddings, upright.embeddings).min() > 0.95


@pytest.mark.parametrize(
    ("found", "message"),
    [
        ([], "for each photo"),
        ([[(0, 0, 9, 9)]], "as a Face"),
        ([[Face([0, 0, 9])]], "box must be"),
        ([[Face([0, 0, 9, 9])]], "landmarks must be"),
        ([[Face([0, 0, 9, 9], torch.ones(5, 2))]], "one point"),
    ],
)
def test_a_users_detector_is_checked(make_module, crops, found, message):
    with pytest.raises(InputError, match=message):
        embed(Backbone(make_module(), preprocess="arcface", detector=lambda _: found), crops[0])


def test_thumbnails_and_fifty_megapixels_in_one_batch(tiny, sface, photo, device):
    large = scene((8660, 5774), (photo, 3000, (2000, 1000)))
    photos = [photo, photo.resize((80, 80)), large]
    if device.type == "cuda":
        assert not embed(tiny.to(device), photos).failed
    else:
        z = embed(sface, photos).embeddings
        assert (z @ z[0] > 0.85).all()


def test_scenery_and_noise_have_no_face(device):
    from sklearn.datasets import load_sample_images

    noise = np.random.default_rng(0).integers(0, 256, (200, 300, 3), dtype=np.uint8)
    images = [Image.fromarray(array) for array in (*load_sample_images().images, noise)]
    assert detect(images, device) == [None] * 3


def test_box_crop_matches_facenet_pytorch(photo, device):
    from facenet_pytorch import extract_face

    box = np.array([[70.3, 60.8], [181.5, 247.0]])
    photos, turns = [image_pixels(photo).to(device)] * 4, np.arange(4) * 90
    crops = box_crops(photos, box.reshape(1, 4).repeat(4, axis=0), turns, (160, 160))
    expected = extract_face(photo, box.ravel(), 160, 14)
    for quarters, crop in enumerate(crops.cpu()):
        assert (crop - expected.rot90(quarters, (1, 2))).abs().max() <= 2


@pytest.mark.parametrize(("scale", "angle"), [(0.6, 0), (1.2, 0.4), (1.4, -2), (2.2, 0.1)])
def test_alignment_undoes_a_similarity_transform(photo, scale, angle, device):
    step = scale * np.exp(1j * angle)
    shift = 125 + 125j - step * (56 + 56j)
    points = step * TEMPLATE + shift
    landmarks = np.stack([points.real, points.imag], axis=1)
    photo = photo.filter(ImageFilter.GaussianBlur(1.5))  # so that antialiasing changes little
    (crop,) = aligned_crops([image_pixels(photo).to(device)], landmarks[None], (112, 112))

    # Pillow's coordinates start at the first pixel's corner, and ours at its centre.
    shift += (0.5 + 0.5j) * (1 - step)
    matrix = (step.real, -step.imag, shift.real, step.imag, step.real, shift.imag)
    expected = photo.transform((112, 112), Image.Transform.AFFINE, matrix, Image.BILINEAR)
    assert (crop.cpu() - image_pixels(expected)).abs().mean() < 1.5
