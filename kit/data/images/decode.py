"""Decode images of any supported format and size into pixels of a given shape, on every core."""

from __future__ import annotations

import math
import os
import pickle
import subprocess
import sys
import warnings
import zipfile
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from kit.data.archives import check_memory, check_method
from kit.data.images.listing import ImageFile
from kit.errors import KitError

MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 512 << 20
AUTO_SIDE = 64
# Other formats are excluded because Pillow runs an external program for some of them. See `Ghostscript` in
# https://github.com/python-pillow/Pillow/blob/13.0.0/src/PIL/EpsImagePlugin.py
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF")
_METADATA = {"exif", "xmp", "Raw profile type exif", "XML:com.adobe.xmp"}
_ORIENTATION = 0x0112
# Pillow's exif_transpose is not used, because it also rewrites the EXIF data, which raises for some cameras.
# See https://github.com/python-pillow/Pillow/issues/7839
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Shape = tuple[int, int, int]  # height, width, channels

_MOST_WORKERS = 32
# Work is counted in bytes read and written. Opening a file takes about as long as this many.
_WORK_OF_A_FILE = 8 << 10
_WORK_OF_A_CHUNK = 2 << 20
_CHUNKS_WORTH_A_WORKER = 8
_PROGRAM = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer);"
    "from kit.data.images.decode import serve; serve()"
)


class Decoded(NamedTuple):
    original_shape: Shape
    pixels: bytes


class ShapesSeen:
    """Tracks the largest number of channels so far, and a file name for each of the first two image sizes."""

    def __init__(self) -> None:
        self.channels = 0
        self.sizes: dict[tuple[int, int], str] = {}

    def add(self, original_shape: Shape, name: str) -> ShapesSeen:
        self.channels = max(self.channels, original_shape[2])
        if len(self.sizes) < 2:
            self.sizes.setdefault(original_shape[:2], name)
        return self


@dataclass(frozen=True)
class ShapeRequest:
    """The size and channels that `load` was asked for. Unspecified values are derived from all the images."""

    size: tuple[int, int] | str | None
    channels: int | None

    @classmethod
    def of(cls, image_size: Any, channels: Any) -> ShapeRequest:
        if channels not in (None, 1, 3):
            raise ValueError(f"channels is {channels!r}. Give 1 for grey or 3 for colour.")
        if image_size is None or (isinstance(image_size, str) and image_size == "auto"):
            return cls(image_size, channels)
        sides = image_size if isinstance(image_size, tuple | list) else (image_size, image_size)
        if len(sides) != 2 or not all(np.issubdtype(type(side), np.integer) and side > 0 for side in sides):
            raise ValueError(
                f'image_size is {image_size!r}. Give a number of pixels, a (height, width) or "auto".'
            )
        return cls((int(sides[0]), int(sides[1])), channels)

    def shape_for(self, seen: ShapesSeen) -> Shape:
        channels = self.channels or seen.channels
        if isinstance(self.size, tuple):
            return (*self.size, channels)
        (first, name), *others = seen.sizes.items()
        if self.size == "auto" and (others or max(first) > AUTO_SIDE):
            return AUTO_SIDE, AUTO_SIDE, channels
        if others:
            (second, other), *_ = others
            raise KitError(
                f"The images differ in size: {name} is {first[0]}×{first[1]} and {other} is "
                f"{second[0]}×{second[1]}. Give one size for all, such as image_size={AUTO_SIDE}."
            )
        return (*first, channels)


class Decoder(ExitStack):
    """Keeps archives open from one image to the next."""

    def __init__(self) -> None:
        super().__init__()
        self._archives: dict[str, zipfile.ZipFile] = {}

    def decode(self, files: list[ImageFile], shape: Shape) -> list[Decoded | str]:
        """Return each file's pixels, or a string that says why the file cannot be decoded."""
        with warnings.catch_warnings():
            # Pillow warns about bad EXIF data, which is harmless, and about large images, which are checked
            # below.
            warnings.simplefilter("ignore")
            return [self._decode(file, shape) for file in files]

    def _decode(self, file: ImageFile, shape: Shape) -> Decoded | str:
        if not file.size:
            return "it is empty"
        if file.size > MAX_FILE_BYTES:
            return f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB for an image"
        too_large = f"it is over the limit of {MAX_PIXELS // 10**6} megapixels"
        try:
            with self._open(file) as stream, Image.open(stream, formats=_FORMATS) as image:
                return too_large if image.width * image.height > MAX_PIXELS else _decode(image, shape)
        except Image.DecompressionBombError:
            return too_large
        except UnidentifiedImageError:
            return "it is not a JPEG, PNG, WebP, BMP, GIF, TIFF or PPM image"
        except MemoryError:
            return "there is not enough memory to decode it"
        except Exception as error:  # A damaged image can raise almost any exception.
            return str(error).rstrip(".") or type(error).__name__

    def _open(self, file: ImageFile) -> IO[bytes]:
        if file.member is None:
            return Path(file.path).open("rb")
        if file.path not in self._archives:
            self._archives[file.path] = self.enter_context(zipfile.ZipFile(file.path))
        member = self._archives[file.path].getinfo(file.member)
        check_method(member, "it")
        if member.flag_bits & 1:
            raise KitError("it has a password; unpack the archive yourself")
        return self._archives[file.path].open(member)


def _decode(image: Image.Image, shape: Shape) -> Decoded:
    width, height = image.size
    # A JPEG decodes faster at 1/2 to 1/8 of its size. Twice the target size leaves enough detail to resize.
    is_reduced = image.draft(None, (2 * max(shape[:2]),) * 2)
    # Load before reading the orientation. A PNG may store its EXIF data after the pixels, and Pillow rotates
    # a TIFF while loading it. See `TiffImageFile.load_end` in
    # https://github.com/python-pillow/Pillow/blob/13.0.0/src/PIL/TiffImagePlugin.py
    image.load()
    if not is_reduced:
        width, height = image.size
    orientation = _orientation(image)
    image = _as_grey_or_colour(image)
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
        width, height = (height, width) if orientation > 4 else (width, height)
    return Decoded((height, width, len(image.mode)), _resized(image, shape).tobytes())


def _orientation(image: Image.Image) -> Any:
    if image.format == "TIFF" or not image.info.keys() & _METADATA:
        return None
    try:
        return image.getexif().get(_ORIENTATION)
    except Exception:  # Only the EXIF data is damaged, so use the pixels unrotated, as viewers do.
        return None


def _as_grey_or_colour(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's `convert` clips values above 255 instead of scaling them. See
        # https://github.com/python-pillow/Pillow/issues/3159
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values are not from 0 to {white:,}")
        return Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))
    palette = image.getpalette() if image.mode in ("P", "PA") else None
    is_grey = palette[::3] == palette[1::3] == palette[2::3] if palette else image.mode in ("1", "L", "LA")
    mode = "L" if is_grey else "RGB"
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        # Transparent pixels become white. Their stored colour is arbitrary, and often equals the foreground.
        image, paper = image.convert("RGBA"), Image.new(mode, image.size, "white")
        paper.paste(image, mask=image)
        return paper
    return image if image.mode == mode else image.convert(mode)


def _resized(image: Image.Image, shape: Shape) -> Image.Image:
    height, width, channels = shape
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3.0)
    return image if len(image.mode) == channels else image.convert("L" if channels == 1 else "RGB")


def resize_array(images: np.ndarray, request: ShapeRequest, source: str) -> np.ndarray:
    """Convert images that were loaded as an array to the requested size and channels."""
    rows, height, width, channels = images.shape
    shape = request.shape_for(ShapesSeen().add((height, width, channels), source))
    if shape == (height, width, channels):
        return images
    if channels not in (1, 3, 4):
        raise KitError(f"{source} has images of {channels} channels. Load it without image_size or channels.")
    if shape[2] == 4:
        shape = (*shape[:2], 3)
    check_memory(rows * int(np.prod(shape)), f"{source} at {shape[0]}×{shape[1]}")
    result = np.empty((rows, *shape), np.uint8)
    for row, pixels in enumerate(images):
        image = _as_grey_or_colour(Image.fromarray(pixels[..., 0] if channels == 1 else pixels))
        result[row] = np.asarray(_resized(image, shape)).reshape(shape)
    return result


def decode_all(files: list[ImageFile], shape: Shape) -> Generator[Decoded | str, None, None]:
    """Yield each file's result. Only a few chunks are in progress at a time, which bounds the memory use.

    The workers are plain subprocesses that receive lists of files. Threads would be limited by the GIL for
    small images, and `multiprocessing` would either fork a running kernel or run the user's script again.
    """
    chunks = _chunks(files, shape)
    count = min(_cores(), _MOST_WORKERS, len(chunks) // _CHUNKS_WORTH_A_WORKER)
    with ExitStack() as stack:
        if count < 2:
            decoder = stack.enter_context(Decoder())
            for chunk in chunks:
                yield from decoder.decode(chunk, shape)
            return
        threads = stack.enter_context(ThreadPoolExecutor(count))
        idle: SimpleQueue[Any] = SimpleQueue()
        for _ in range(count):
            idle.put(_start(stack))
        pending: deque[Future[list[Decoded | str]]] = deque()
        for chunk in chunks:
            pending.append(threads.submit(_ask, idle, chunk, shape))
            if len(pending) > 2 * count:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _chunks(files: list[ImageFile], shape: Shape) -> list[list[ImageFile]]:
    chunks: list[list[ImageFile]] = []
    work, each = _WORK_OF_A_CHUNK, _WORK_OF_A_FILE + math.prod(shape)
    for file in files:
        if work >= _WORK_OF_A_CHUNK:
            chunks.append([])
            work = 0
        chunks[-1].append(file)
        work += each + file.size
    return chunks


def _start(stack: ExitStack) -> Any:
    worker: Any = subprocess.Popen(
        [sys.executable, "-c", _PROGRAM],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # Otherwise NumPy starts a thread for each core in each worker.
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Only the parent receives an interrupt, and it then stops its workers.
    )
    stack.callback(_stop, worker)
    pickle.dump(sys.path, worker.stdin)
    worker.stdin.flush()
    return worker


def _stop(worker: Any) -> None:
    worker.kill()
    worker.wait()
    worker.stdout.close()
    with suppress(OSError):
        worker.stdin.close()


def _ask(idle: SimpleQueue[Any], files: list[ImageFile], shape: Shape) -> list[Decoded | str]:
    worker = idle.get()
    try:
        pickle.dump((files, shape), worker.stdin)
        worker.stdin.flush()
        return list(pickle.load(worker.stdout))
    except (OSError, EOFError, pickle.UnpicklingError):
        raise KitError(
            f"A process ended while decoding {files[0].name} or one of {len(files) - 1} other images. The "
            "usual cause is that the machine ran out of memory. Free some memory, and load the data again."
        ) from None
    finally:
        idle.put(worker)


def serve() -> None:
    """Run a worker: decode the files that the parent sends, until the parent closes the pipe or exits."""
    with Decoder() as decoder, suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(decoder.decode(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()
