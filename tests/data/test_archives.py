"""Small files that expand enormously, loaded by a process that has little memory."""

import gzip
import io
import json
import re
import struct
import sys
import tarfile
import zipfile
import zlib

import numpy as np
import pytest

from kit.data import archives, load
from kit.data.tables import reader
from kit.errors import KitError
from tests.data.files import write_idx
from tests.data.photos import photo, write, zipped
from tests.isolated import run_python

GIB = 1 << 30
CAPPED = """
import json, pathlib, resource, sys, warnings
import kit.data
from kit.errors import KitError
warnings.simplefilter("error", UserWarning)
size = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (200 << 20),) * 2)
said = {}
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        said[path.name] = repr(kit.data.load(path, image_size=8))
    except (KitError, UserWarning) as error:
        said[path.name] = str(error)
print(json.dumps(said))
"""
EXPECTED = {
    "idx": "train-images-idx3-ubyte unpacks to more than 512.0 MiB",
    "a.npz": "a.npz unpacks to more than 512.0 MiB",
    "header.npz": "too large for the memory that is free, or damaged",
    "bzip2.npz": "not packed by zip's usual method",
    "a.tar.gz": "a.tar.gz unpacks to more than 512.0 MiB",
    "a.csv.gz": "a.csv.gz unpacks to more than",
    "table.zip": "train.csv in .* unpacks to more than",
    "image.zip": "big.png: it is over the limit of 512 MiB",
    "pixels": "big.png: it is over the limit of 120 megapixels",
    "more pixels": "big.png: it is over the limit of 120 megapixels",
    "fewer pixels": "big.png: there is not enough memory",
}


def png_of(side):
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = chunk(b"IHDR", struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(9999))) + chunk(b"IEND", b"")


def zip_with_zeros(path, name, **others):
    """A GiB of zeros, from one packed MiB that is repeated."""
    packer = zlib.compressobj(wbits=-15)
    piece = packer.compress(bytes(1 << 20)) + packer.flush(zlib.Z_FULL_FLUSH)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(name, piece * 1024 + packer.flush())
        member = archive.getinfo(name)
        member.compress_type, member.file_size = zipfile.ZIP_DEFLATED, GIB
        for stem, content in others.items():
            archive.writestr(f"{stem}.png", content)


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bombs")
    zeros = gzip.compress(bytes(1 << 24)) * 64
    member = tarfile.TarInfo("data_batch_1")
    member.size = GIB
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "u1", "fortran_order": False, "shape": (GIB, 9, 9)}
    )
    write_idx(folder / "idx")
    write(folder, {"idx/train-images-idx3-ubyte": zeros, "a.csv.gz": zeros})
    write(folder, {"a.tar.gz": gzip.compress(member.tobuf()) + zeros})
    for name, side in (("pixels", 12_000), ("more pixels", 60_000), ("fewer pixels", 10_000)):
        write(folder / name, {"big.png": png_of(side), "fine.png": 1})
    zip_with_zeros(folder / "a.npz", "x_train.npy")
    zip_with_zeros(folder / "table.zip", "train.csv")
    zip_with_zeros(folder / "image.zip", "big.png", fine=photo(1))
    for name, method in (("header.npz", zipfile.ZIP_STORED), ("bzip2.npz", zipfile.ZIP_BZIP2)):
        with zipfile.ZipFile(folder / name, "w", method) as archive:
            archive.writestr("x_train.npy", header.getvalue())
    done = run_python("-c", CAPPED, folder, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache")))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize("name", EXPECTED)
def test_it_is_refused_under_a_memory_cap(said, name):
    assert re.search(EXPECTED[name], said[name])


def test_a_file_that_packs_as_images_do_may_be_of_any_size():
    archives.check_expansion(GIB, 60 * GIB, "floats.npz")
    with pytest.raises(KitError, match="this machine's"):
        archives.check_memory(GIB**2, "floats.npz")


def test_images_that_the_disk_cannot_hold_are_refused(tmp_path):
    with pytest.raises(KitError, match="smaller image_size"):
        load(write(tmp_path / "data", {"a.png": 1}), image_size=10**8)


def test_a_table_in_bzip2_is_refused_because_its_size_cannot_be_limited(tmp_path):
    rows = "label,pixel0,pixel1,pixel2,pixel3\n7,1,2,3,4\n"
    with pytest.raises(KitError, match="Unpack it yourself"):
        load(zipped(write(tmp_path / "data", {"train.csv": rows}), tmp_path / "a.zip", zipfile.ZIP_BZIP2))


def test_endless_blank_lines_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_BLANK_LINES", 99)
    with pytest.raises(KitError, match="99 blank lines"):
        load(write(tmp_path, {"a.csv": "\n" * 100}) / "a.csv")
