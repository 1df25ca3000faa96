import os
import subprocess
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from kit.data import load
from kit.data.images import cache, workers
from kit.errors import KitError
from tests.data.photos import encoded, numbers, photo, write, zipped

ORANGE, WHITE = (200, 100, 30), (255, 255, 255)


def plain(mode, colour):
    return Image.new(mode, (30, 20), colour)


def with_palette(colour):
    image = plain("P", 0)
    image.putpalette(colour)
    return image


KINDS = {
    **{
        kind: (encoded(plain("RGB", ORANGE), kind), ORANGE) for kind in ("JPEG", "WEBP", "BMP", "GIF", "TIFF")
    },
    "progressive": (encoded(plain("RGB", ORANGE), "JPEG", progressive=True), ORANGE),
    "CMYK": (encoded(plain("RGB", ORANGE).convert("CMYK"), "JPEG"), ORANGE),
    "grey": (encoded(plain("L", 77), "JPEG"), (77,)),
    "black and white": (encoded(plain("1", 1)), (255,)),
    "palette": (encoded(with_palette(ORANGE)), ORANGE),
    "grey palette": (encoded(with_palette((9, 9, 9))), (9,)),
    "transparent palette": (encoded(with_palette(ORANGE), transparency=0), WHITE),
    "opaque": (encoded(plain("RGBA", (*ORANGE, 255))), ORANGE),
    "half transparent": (encoded(plain("RGBA", (0, 0, 255, 128))), (127, 127, 255)),
    "transparent grey": (encoded(plain("LA", (0, 0))), (255,)),
    "16-bit": (encoded(Image.fromarray(np.full((20, 30), 77 * 257, np.uint16))), (77,)),
    "floats": (encoded(plain("F", 0.2), "TIFF"), (51,)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_image_has_its_colour(tmp_path, kind):
    content, colour = KINDS[kind]
    images = load(write(tmp_path / "data", {"a.jpg": content}), image_size=8).x_train
    assert (images.shape, images.dtype) == ((1, 8, 8, len(colour)), np.uint8)
    np.testing.assert_allclose(images, np.broadcast_to(colour, images.shape), atol=3)


@pytest.mark.parametrize(
    ("dtype", "kind", "white"),
    [(np.uint16, "PNG", 4095), (np.uint16, "TIFF", 255), (np.int32, "TIFF", 1020), (np.float32, "TIFF", 255)],
)
def test_deep_images_that_do_not_fill_their_range_need_its_end(tmp_path, dtype, kind, white):
    image = Image.fromarray(np.array([[0, white // 5, white]], dtype))
    folder = write(tmp_path / "data", {"a.tif": encoded(image, kind)})
    for _ in range(2):  # The second time, the image comes from the cache.
        with pytest.raises(KitError, match=f"largest value is {white}, in a.tif.*max_value="):
            load(folder)
    assert load(folder, max_value=white).x_train.ravel().tolist() == [0, 51, 255]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_exif_orientation_is_undone(tmp_path, kind):
    upright = np.kron(np.uint8([[0, 50, 100], [150, 200, 250]]), np.ones((16, 16), np.uint8))
    turned = upright.T
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]]
    for orientation, pixels in enumerate(stored, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        image = Image.fromarray(pixels.copy()).convert("RGB")
        write(tmp_path / "data", {f"{orientation}.jpg": encoded(image, kind, exif=exif)})
    images = load(tmp_path / "data", hold_out=0, channels=1).x_train
    np.testing.assert_allclose(images[..., 0], np.broadcast_to(upright, (8, 32, 48)), atol=12)


@pytest.mark.parametrize(
    ("sizes", "options", "shape"),
    [
        ([(6, 5)] * 2, {}, (5, 6, 3)),
        ([(6, 5)] * 2, {"image_size": "auto"}, (5, 6, 3)),
        ([(6, 65)] * 2, {"image_size": "auto"}, (64, 64, 3)),
        ([(6, 5), (5, 5)], {"image_size": "auto"}, (64, 64, 3)),
        ([(6, 5), (5, 5)], {"image_size": (2, 7), "channels": 1}, (2, 7, 1)),
    ],
)
def test_the_shape(tmp_path, sizes, options, shape):
    folder = write(tmp_path / "data", {f"{n}.png": photo(n, size) for n, size in enumerate(sizes)})
    assert load(folder, **options).x_train.shape == (2, *shape)


def test_arrays_take_a_size_and_channels_too(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=np.full((2, 4, 4), 77, np.uint8))
    data = load(tmp_path / "a.npz", image_size=6, channels=3)
    np.testing.assert_array_equal(data.x_train, np.full((2, 6, 6, 3), 77, np.uint8), strict=True)
    assert data.x_test.shape == data.x_val.shape == (0, 6, 6, 3)


@pytest.mark.parametrize(
    "options", [{"image_size": size} for size in (0, 2.5, "64", True, (1, 2, 3))] + [{"channels": 2}]
)
def test_a_senseless_option_is_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
        load("mnist", sample=True, **options)


@pytest.fixture
def decodes(monkeypatch):
    names = []

    def watched(files, *options):
        names.extend(file.name for file in files)
        return workers.decode_all(files, *options)

    monkeypatch.setattr(cache, "decode_all", watched)
    return names


def test_only_changed_files_are_decoded_again(tmp_path, decodes):
    def loaded():
        decodes.clear()
        data = load(folder, hold_out=0)
        return dict(zip(data.train_ids, numbers(data.x_train), strict=True)), sorted(decodes)

    def bitmap(red):  # of one length, whatever it shows
        return encoded(plain("RGB", (red, 0, 9)), "BMP")

    folder = write(tmp_path / "data", {"a.bmp": bitmap(1), "b.bmp": bitmap(2)})
    assert loaded() == ({"a.bmp": 1, "b.bmp": 2}, ["a.bmp", "b.bmp"])
    earlier = load(folder).x_train
    assert loaded() == ({"a.bmp": 1, "b.bmp": 2}, [])
    before = (folder / "a.bmp").stat()
    while (folder / "a.bmp").stat().st_ctime_ns == before.st_ctime_ns:  # the clock ticks coarsely
        write(folder, {"a.bmp": bitmap(3), "c.bmp": bitmap(4)})
        os.utime(folder / "a.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert loaded() == ({"a.bmp": 3, "b.bmp": 2, "c.bmp": 4}, ["a.bmp", "c.bmp"])
    (folder / "b.bmp").unlink()
    assert loaded() == ({"a.bmp": 3, "c.bmp": 4}, [])
    assert sorted(numbers(earlier)) == [1, 2]
    (stored,) = tmp_path.glob("cache/kit/images/*/pixels")
    for size in (stored.stat().st_size - 1, 3):
        os.truncate(stored, size)
        assert loaded() == ({"a.bmp": 3, "c.bmp": 4}, ["a.bmp", "c.bmp"])


def test_a_changed_zip_and_a_change_of_colour_are_noticed(tmp_path):
    folder = write(tmp_path / "data", {f"{n}.png": encoded(Image.new("L", (4, 4), n)) for n in range(9)})
    for change, channels in ((lambda: None, 1), (lambda: write(folder, {"z.png": 9}), 3)):
        change()
        images = load(zipped(folder, tmp_path / "a.zip"), hold_out=0).x_train
        assert (sorted(images[:, 0, 0, 0]), images.shape[3]) == (list(range(len(images))), channels)
    assert load(folder).x_train.shape[3] == 3
    (folder / "z.png").unlink()
    assert load(folder).x_train.shape[3] == 1


@pytest.fixture
def started(monkeypatch):
    """Two workers, for however little there is to do."""
    processes, start = [], subprocess.Popen
    monkeypatch.setattr(workers, "_cores", lambda: 2)
    monkeypatch.setattr(workers, "_WORK_OF_A_CHUNK", 1)
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: processes.append(start(*a, **k)) or processes[-1]
    )
    return processes


def test_workers_keep_each_image_with_its_label_and_end(tmp_path, started):
    folder = write(tmp_path / "data", {**{f"{n % 3}/{n}.png": n for n in range(40)}, "1/bad.png": "x"})
    with pytest.warns(UserWarning, match="1/bad.png"):
        data = load(zipped(folder, tmp_path / "a.zip"), hold_out=0)
    assert sorted(numbers(data.x_train)) == list(range(40))
    assert [number % 3 for number in numbers(data.x_train)] == data.y_train.tolist()
    assert [process.poll() is not None for process in started] == [True, True]


@pytest.mark.parametrize("error", [KeyboardInterrupt, KitError])
def test_an_interruption_or_a_dead_worker_leaves_nothing_behind(tmp_path, started, monkeypatch, error):
    def cut_short(files, *options):
        results = workers.decode_all(files, *options)
        yield next(results)
        if error is KeyboardInterrupt:
            results.throw(error())
        started[0].kill()
        yield from results

    monkeypatch.setattr(cache, "decode_all", cut_short)
    with pytest.raises(error):
        load(write(tmp_path / "data", {f"{n}.png": n for n in range(99)}))
    assert [process.poll() is not None for process in started] == [True, True]
    assert [path.name for path in tmp_path.glob("cache/kit/images/*/*")] == ["lock"]


def test_memory_stays_flat_from_the_files_to_the_batches(tmp_path, monkeypatch):
    accelerator = pytest.importorskip("kit.pytorch").Accelerator("cpu")
    folder = write(tmp_path / "data", {f"{n % 2}/{n}.png": n for n in range(200)})
    monkeypatch.setattr(workers, "_cores", lambda: 1)
    tracemalloc.start()
    try:
        data = load(folder, image_size=300).split(0.3)
        rows = sum(len(y) for _, y in accelerator.batches((data.x_train, data.y_train), 4, shuffle=True))
        rows += len(accelerator.predict(lambda x: x.mean((1, 2, 3)), data.x_val, 4))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert rows == 180
    assert peak < data.x_val.nbytes / 2
