"""Files as users have them."""

import io
import struct
import sys
import threading
import weakref
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from faircal_torch import Faces, InputError, embed
from faircal_torch.faces import embed_batches, find_photos
from faircal_torch.faces.images import decoding, prefetching
from faircal_torch.faces.images.folders import list_folder

CPU = torch.device("cpu")
XMP_ROTATION = b'<rdf:Description tiff:Orientation="6"/>'


def encoded(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def load(photo, device=CPU):
    ((loaded,),) = prefetching.load_batches([("photo", photo)], 1, device)
    assert loaded.failure is None
    assert loaded.pixels.device.type == device.type
    return loaded.pixels.permute(1, 2, 0).cpu().numpy().astype(int)


@pytest.fixture
def picture(crops):
    return Image.fromarray(crops[0, :, :80].byte().permute(1, 2, 0).numpy())


@pytest.mark.parametrize(
    ("format", "mode", "error"),
    [
        ("PNG", "RGB", 0),
        ("PNG", "RGBA", 0),
        ("PNG", "L", 0),
        ("PNG", "LA", 0),
        ("PNG", "P", 0),
        ("PNG", "1", 0),
        ("BMP", "RGB", 0),
        ("TIFF", "RGB", 0),
        ("TIFF", "CMYK", 0),
        ("WEBP", "RGB", 4),
        ("JPEG", "RGB", 4),
        ("JPEG", "L", 4),
        ("JPEG", "CMYK", 4),
        ("MPO", "RGB", 4),
        ("AVIF", "RGB", 4),
        ("GIF", "P", 0),
        ("JPEG2000", "RGB", 0),
        ("PPM", "L", 0),
        ("PPM", "RGB", 0),
    ],
)
def test_formats_and_modes(picture, format, mode, error, device):
    image = picture.convert(mode)
    pixels = load(encoded(image, format, quality=95) if error else encoded(image, format), device)
    assert np.abs(pixels - np.array(image.convert("RGB"))).mean() <= error


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_heic_is_read_and_turned_once(picture, orientation, monkeypatch, tmp_path):
    heif = pytest.importorskip("pillow_heif")
    picture.getexif()[0x0112] = orientation
    picture.info["exif"] = picture.getexif().tobytes()
    heif.from_bytes("RGB", picture.size, picture.tobytes()).save(
        file := io.BytesIO(), quality=95, exif=picture.info["exif"]
    )
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)  # the user registers nothing
    assert np.abs(load(file) - np.array(ImageOps.exif_transpose(picture))).mean() < 4
    (path := tmp_path / "image.heic").write_bytes(file.getvalue())
    assert (load(path) == load(file)).all()


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_none_of_its_picture(photo, progressive):
    data = encoded(photo, "JPEG", progressive=progressive)
    assert (load(data[:-2]) == load(data)).all()
    assert (load(data[:-1]) == load(data)).all()
    for kept in (len(data) // 4, len(data) // 2, len(data) - 300):
        with pytest.raises(OSError, match="truncated"):
            decoding.decode_photo(data[:kept])


def test_uploads_are_read_whole_and_left_as_they_were(tiny, picture, tmp_path):
    (path := tmp_path / "a.png").write_bytes(data := encoded(picture, "PNG"))
    expected = embed(tiny, data, detect=False).embeddings
    (used := io.BytesIO(data)).read(100)
    stream = SimpleNamespace(read=io.BytesIO(data).read)
    wrapper = SimpleNamespace(read=None, file=io.BytesIO(data))
    with path.open("rb") as file:
        for photos in (used, [used, used], file, stream, wrapper, bytearray(data)):
            assert (embed(tiny, photos, detect=False).embeddings == expected).all()
    assert used.tell() == 100
    with path.open() as text, pytest.raises(InputError, match="binary mode"):
        embed(tiny, text)


@pytest.mark.parametrize(
    ("format", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("PPM", "<u2")]
)
def test_sixteen_bits_are_scaled(picture, format, dtype):
    grey = np.array(picture.convert("L"))
    deep = Image.fromarray((grey.astype("u2") * 257).astype(dtype))
    assert (load(encoded(deep, format)) == grey[..., None]).all()


def test_what_is_transparent_shows_white(picture):
    picture.putalpha(Image.linear_gradient("L").resize(picture.size))
    shown = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    assert np.abs(load(encoded(picture, "PNG")) - np.array(shown)).max() <= 1


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(picture, format, orientation, device):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(picture, format, exif=exif)
    expected = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert expected.shape[:2] == ((80, 112) if orientation < 5 else (112, 80))
    assert np.abs(load(data, device) - expected).mean() <= (0 if device == CPU else 3)
    assert (load(Image.open(io.BytesIO(data))) == expected).all()


def test_xmp_orientation_is_applied_on_every_device(picture, device):
    pixels = load(encoded(picture, "JPEG", quality=95, xmp=XMP_ROTATION), device)
    assert np.abs(pixels - np.rot90(np.array(picture), -1)).mean() < 4


def test_every_form_of_a_photo_gives_one_embedding(sface, photo, paths):
    array = np.array(photo)
    first = torch.from_numpy(array).permute(2, 0, 1).contiguous()
    forms = [paths[0], str(paths[0]), paths[0].read_bytes(), photo, array, array.astype(float)]
    forms += [array[..., ::-1].copy()[..., ::-1], first, first.half(), torch.from_numpy(array)]
    faces = embed(sface, forms)
    assert (faces.embeddings == faces.embeddings[0]).all()
    assert faces.names[1:3] == [str(paths[0]), "2"]
    for photos in (first, first[None], array[None], {"name": photo}, iter([photo]), photo):
        assert torch.equal(embed(sface, photos).embeddings, faces.embeddings[:1])


@pytest.mark.parametrize(
    ("photo", "message"),
    [
        (np.full((20, 20, 3), 0.5), "0..255"),
        (torch.linspace(-2, 2, 1200).view(3, 20, 20), "0..255"),
        (np.full((20, 20), 40000, np.uint16), "0..255"),
        (np.full((20, 20, 3), np.nan), "0..255"),
        (np.zeros((20, 20, 7)), "shape"),
        (np.zeros((0, 20, 3)), "shape"),
        (None, "must be a path"),
    ],
)
def test_wrong_arrays_are_refused(tiny, photo, message):
    with pytest.raises(InputError, match=message):
        embed(tiny, [photo])


def test_a_reused_buffer_is_copied(tiny, crops):
    def frames():
        buffer = np.empty((3, 112, 112), np.uint8)
        for crop in crops:
            buffer[:] = crop.numpy()
            yield buffer

    torch.testing.assert_close(embed(tiny, frames(), detect=False).embeddings, tiny(crops))


def claimed_png(width, height):
    data = bytearray(encoded(Image.new("L", (1, 1)), "PNG"))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_broken_files_keep_their_rows(tiny, photo, paths, tmp_path, device):
    jpeg = paths[0].read_bytes()
    files = {
        "empty.jpg": (b"", "not an image"),
        "text.jpg": (b"hello", "not an image"),
        "pcx.jpg": (encoded(photo, "PCX"), "supported format"),
        "cut.jpg": (jpeg[: len(jpeg) // 2], "truncated"),
        "cut.png": (encoded(photo, "PNG")[:500], "cannot be decoded"),
        "large.png": (claimed_png(13_300, 13_300), "175 megapixels"),
        "huge.png": (claimed_png(100_000, 100_000), "175 megapixels"),
        "blank.png": (encoded(Image.new("RGB", (300, 200)), "PNG"), "no face"),
        "dot.png": (encoded(Image.new("RGB", (1, 1)), "PNG"), "no face"),
        "line.png": (encoded(Image.new("RGB", (900, 1)), "PNG"), "no face"),
        "long.jpg": (jpeg, "1024 MiB"),
    }
    for name, (data, _) in files.items():
        (tmp_path / name).write_bytes(data)
    with (tmp_path / "long.jpg").open("r+b") as file:
        file.truncate(decoding.MAX_BYTES + 1)
    files["missing.jpg"] = (None, "no such file")

    tiny.to(device)
    faces = embed(tiny, [paths[0], *(tmp_path / name for name in files), paths[1]], batch_size=5)
    assert torch.equal(faces.embeddings[[0, -1]], embed(tiny, paths[:2]).embeddings)
    assert faces.embeddings[1:-1].isnan().all()
    assert len(faces.failed) == len(files)
    for name, (_, reason) in files.items():
        assert reason in faces.failed[str(tmp_path / name)]


def test_only_whole_colour_jpegs_are_left_to_the_gpu(picture, tmp_path):
    codec, path = pytest.importorskip("torchcodec.decoders"), tmp_path / "photo"

    def left(data):
        path.write_bytes(data)
        given, read = (prefetching._take_for_gpu(codec, "photo", photo) for photo in (data, path))
        assert given.area == read.area == picture.width * picture.height
        assert (given.jpeg is None) == (read.jpeg is None)
        return given.jpeg is not None

    jpeg = encoded(picture, "JPEG")
    assert left(jpeg)
    assert not left(jpeg[:-200])
    assert not left(encoded(picture.convert("CMYK"), "JPEG"))
    assert not left(encoded(picture, "JPEG", keep_rgb=True))
    assert not left(encoded(picture, "JPEG", xmp=XMP_ROTATION))
    assert not left(encoded(picture, "PNG"))
    assert prefetching._take_for_gpu(codec, "photo", tmp_path).failure == "no such file"


def test_pillow_decodes_for_a_gpu_when_torchcodec_is_missing(picture, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
    if not torch.cuda.is_available():
        monkeypatch.setattr(prefetching, "Uploader", lambda *_: lambda batch: None)
    data = encoded(picture, "JPEG")
    ((loaded,),) = prefetching.load_batches([("photo", data)], 1, torch.device("cuda", 0))
    assert np.array_equal(loaded.pixels.permute(1, 2, 0).cpu(), load(data))


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_torchcodec_is_called_rightly_and_turns_photos_itself(picture, orientation, monkeypatch):
    codec = pytest.importorskip("torchcodec.decoders")
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(picture, "JPEG", exif=exif)
    photos = [prefetching._take_for_gpu(codec, "photo", data) for _ in range(2)]
    uploader = object.__new__(prefetching.Uploader)
    uploader.device, uploader.codec, uploader.consumer = CPU, codec, None
    uploader._decode_jpegs(photos)
    assert np.abs(photos[0].pixels.permute(1, 2, 0).numpy() - load(data)).max() <= 1


@pytest.mark.gpu
def test_jpegs_are_decoded_on_the_gpu(picture, monkeypatch):
    if prefetching._gpu_codec() is None:
        pytest.skip("torchcodec is not installed")
    monkeypatch.setattr(prefetching, "_decode", lambda photo: pytest.fail("decoded on the CPU"))
    pixels = load(encoded(picture, "JPEG", quality=95), torch.device("cuda", 0))
    assert np.abs(pixels - np.array(picture)).mean() < 4


def test_finding_photos(tmp_path):
    wanted = ["a/b/c.JPG", "a/d.Tiff", "e.webp", "folder.jpg/f.png", "phone.HEIC"]
    strays = [".DS_Store", "a/._d.jpg", "a/Thumbs.db", ".cache/g.jpg", "a/@eaDir/d/small.jpg"]
    for name in wanted + strays:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "z").symlink_to(tmp_path / "a/b")
    assert find_photos(tmp_path) == [*wanted, "z/c.JPG"]
    assert list_folder(tmp_path)[1] == ["a/Thumbs.db"]
    (tmp_path / "none").mkdir()
    with pytest.raises(InputError, match="no photos"):
        find_photos(tmp_path / "none")


def test_batches_stream_with_flat_memory(tiny, picture, monkeypatch):
    alive, taken = weakref.WeakSet(), []
    decode = prefetching.decode_photo

    def tracked(image):
        alive.add(pixels := decode(image))
        return pixels

    def photos():
        for row in range(200):
            taken.append(row)
            yield encoded(picture, "BMP")

    monkeypatch.setattr(prefetching, "decode_photo", tracked)
    threads = threading.active_count()
    batches = embed_batches(tiny, photos(), detect=False, batch_size=10)
    for done in range(10, 160, 10):
        assert next(batches).names[-1] == str(done - 1)
        assert len(taken) == done + 10  # one batch ahead, and no more
        assert len(alive) <= 20
    batches.close()
    assert threading.active_count() <= threads + 1  # tqdm may keep its monitor


def test_large_photos_come_in_smaller_batches(tiny, picture, monkeypatch):
    monkeypatch.setattr(prefetching, "BATCH_PIXELS", 30_000)
    small, large = encoded(picture, "BMP"), encoded(picture.resize((300, 300)), "BMP")
    batches = embed_batches(tiny, [small] * 4 + [large, small], detect=False)
    assert [len(batch) for batch in batches] == [3, 1, 1, 1]


def test_other_files_in_a_folder_are_counted(tiny, picture, tmp_path):
    picture.save(tmp_path / "a.gif")
    (tmp_path / "b.cr3").touch()
    faces = embed(tiny, tmp_path, detect=False)
    assert (faces.names, faces.skipped) == (["a.gif"], ["b.cr3"])
    assert "1 other files skipped" in repr(faces)


def test_no_photos(tiny):
    assert embed(tiny, []).embeddings.shape == (0, 16)
    with pytest.raises(InputError, match="does not exist"):
        embed(tiny, "no-such-folder")


def test_faces_need_one_name_for_each_row():
    with pytest.raises(InputError, match="600 names for 1,200"):
        Faces(torch.ones(1200, 4), [str(row) for row in range(600)])
