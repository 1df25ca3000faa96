"""Open and decode many image files, on every core."""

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
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from PIL import Image, UnidentifiedImageError

from kit.data.archives import check_method
from kit.data.images.decode import Decoded, Shape, ShapeRequest, decode_image
from kit.data.images.listing import ImageFile
from kit.errors import KitError

MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 512 << 20
# Other formats are excluded because Pillow runs an external program for some of them. See `Ghostscript` in
# https://github.com/python-pillow/Pillow/blob/13.0.0/src/PIL/EpsImagePlugin.py
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF")
_MOST_WORKERS = 32
# Work is counted in bytes read and written. Opening a file takes about as long as this many.
_WORK_OF_A_FILE = 8 << 10
_WORK_OF_A_CHUNK = 2 << 20
_CHUNKS_WORTH_A_WORKER = 8
_PROGRAM = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer);"
    "from kit.data.images.workers import serve; serve()"
)


class Decoder(ExitStack):
    """Keeps archives open from one image to the next."""

    def __init__(self) -> None:
        super().__init__()
        self._archives: dict[str, zipfile.ZipFile] = {}

    def decode(self, files: list[ImageFile], shape: Shape, request: ShapeRequest) -> list[Decoded | str]:
        """Return each file's pixels, or a string that says why the file cannot be decoded."""
        with warnings.catch_warnings():
            # Pillow warns about bad EXIF data, which is harmless, and about large images, which are checked
            # below.
            warnings.simplefilter("ignore")
            return [self._decode(file, shape, request) for file in files]

    def _decode(self, file: ImageFile, shape: Shape, request: ShapeRequest) -> Decoded | str:
        if not file.size:
            return "it is empty"
        if file.size > MAX_FILE_BYTES:
            return f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB for an image"
        too_large = f"it is over the limit of {MAX_PIXELS // 10**6} megapixels"
        try:
            with self._open(file) as stream, Image.open(stream, formats=_FORMATS) as image:
                return (
                    too_large
                    if image.width * image.height > MAX_PIXELS
                    else decode_image(image, shape, request)
                )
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


def decode_all(
    files: list[ImageFile], shape: Shape, request: ShapeRequest
) -> Generator[Decoded | str, None, None]:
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
                yield from decoder.decode(chunk, shape, request)
            return
        threads = stack.enter_context(ThreadPoolExecutor(count))
        idle: SimpleQueue[Any] = SimpleQueue()
        for _ in range(count):
            idle.put(_start(stack))
        pending: deque[Future[list[Decoded | str]]] = deque()
        for chunk in chunks:
            pending.append(threads.submit(_ask, idle, chunk, shape, request))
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


def _ask(idle: SimpleQueue[Any], files: list[ImageFile], *options: Any) -> list[Decoded | str]:
    worker = idle.get()
    try:
        pickle.dump((files, *options), worker.stdin)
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
