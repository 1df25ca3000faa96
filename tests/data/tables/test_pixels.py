import gzip
import os
import tracemalloc
import zipfile

import numpy as np
import pytest

from kit.data import load
from kit.data.tables import reader
from kit.errors import KitError
from tests.data.files import IMAGES, MNIST_LABELS

DIGITS = IMAGES[:3, ..., None].copy()
DIGITS[:, 0, 0] = DIGITS[:, -1, -1] = 0
LABELS = MNIST_LABELS[:3]
ROWS = [["label", *(f"pixel{n}" for n in range(784))]]
ROWS += [[str(label), *map(str, image.ravel())] for label, image in zip(LABELS, DIGITS, strict=True)]
NO_LABELS = [row[1:] for row in ROWS]


def text(rows=ROWS, delimiter=",", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def spelled(form):
    return [ROWS[0], *([form.format(int(cell)) for cell in row] for row in ROWS[1:])]


def changed(row, column, *cells, rows=ROWS):
    return text([[*r[:column], *cells, *r[column + 1 :]] if n == row else r for n, r in enumerate(rows)])


@pytest.fixture
def read(tmp_path):
    def write_and_load(content, name="train.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load(tmp_path / name, **options)

    return write_and_load


def assert_digits(data):
    np.testing.assert_array_equal(data.x_train, DIGITS, strict=True)
    np.testing.assert_array_equal(data.y_train, LABELS.astype(np.int64), strict=True)


FORMS = {
    "plain": text(),
    "semicolons": text(delimiter=";"),
    "tabs": text(delimiter="\t"),
    "spaces after commas": text(delimiter=", "),
    "byte-order mark": text().encode("utf-8-sig"),
    "UTF-16": text(delimiter="\t", end="\r\n").encode("utf-16"),
    "UTF-32": text().encode("utf-32"),
    "CR": text(end="\r"),
    "blank rows": "\n" + text(end="\r\n\r\n,,, ,\r\n"),
    "title": ('"Digits, a 5" séries\nsep=;\n\n' + text(delimiter=";")),
    "capitals": text().upper(),
    "quoted": text([[f'"{cell}"' for cell in row] for row in ROWS]),
    "label last": text([[*row[1:], row[0]] for row in ROWS]),
    "columns sorted as text": text(list(zip(*sorted(zip(*ROWS, strict=True)), strict=True))),
    "pandas index": text([[index, *row] for index, row in zip(["", "300", "301", "302"], ROWS, strict=True)]),
    "trailing delimiter": text(end=",\n"),
    "decimals": text(spelled("{}.0")),
    "decimal commas": text(spelled("{},0"), ";"),
    "numpy's savetxt": "# " + text(spelled("{:.18e}")),
    "joined files": text(ROWS[:2]) + "\ufeff" + text([ROWS[0], *ROWS[2:]]),
    "row-by-column names": text([["label", *(f"{r + 1}x{c + 1}" for r, c in np.ndindex(28, 28))], *ROWS[1:]]),
    "no header": text(ROWS[1:]),
    "no header, label last": text([[*row[1:], row[0]] for row in ROWS[1:]]),
    "gzip": gzip.compress(text().encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_alike(read, form):
    assert_digits(read(FORMS[form]))


def test_images_without_labels_are_test_images(read):
    data = read(text(NO_LABELS), "test.csv")
    np.testing.assert_array_equal(data.x_test, DIGITS, strict=True)
    assert len(data.x_train) == len(data.y_train) == len(data.y_test) == 0


def test_labels_under_an_unknown_name_are_not_dropped_in_silence(read):
    with pytest.raises(KitError, match=r"'Ziffer'.*label_column="):
        read(changed(0, 0, "Ziffer"))
    assert_digits(read(changed(0, 0, "Größe").encode("cp1252"), label_column="größe", encoding="cp1252"))


@pytest.mark.parametrize("with_test", [False, True])
def test_zips_and_folders(tmp_path, with_test):
    files = {"digits/train.csv": text(), "__MACOSX/digits/._train.csv": "\0", "digits/README.txt": "Digits"}
    if with_test:
        files |= {"digits/test.csv": text(NO_LABELS[:3]), "digits/sample_submission.csv": "ImageId,Label\n"}
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
        archive.extractall(tmp_path)
    for data in (load(tmp_path / "all.zip"), load(tmp_path / "digits")):
        assert_digits(data)
        np.testing.assert_array_equal(data.x_test, DIGITS[: 2 * with_test])
    os.truncate(tmp_path / "all.zip", 500)
    with pytest.raises(KitError, match=r"all\.zip is truncated"):
        load(tmp_path / "all.zip")


FAULTS = {
    r"row 3 \(image 2\), column pixel4: the cell is empty": changed(2, 5, ""),
    r"row 5 \(image 2\), column pixel4: 256 is outside 0–255": "Title\n\n" + changed(2, 5, "256"),
    "row 2 .*column label: -1 is outside": changed(1, 0, "-1"),
    "column pixel4: 0.5 is not a whole number": changed(2, 5, "0.5"),
    "column pixel4: 'nan' is not a number": changed(2, 5, "nan"),
    "column pixel4: '1_0' is not a number": changed(2, 5, "1_0"),
    "column pixel4: '1,000' is not a number": changed(2, 5, "1@000").replace(",", ";").replace("@", ","),
    "row 4 .*column pixel783: the row ends after 784 of 785": changed(3, 5),
    "row 2 .*the row has 786 cells": changed(1, 5, "1", "2"),
    "row 1 .*column 6: the cell is empty": changed(0, 5, "", rows=ROWS[1:]),
    "row 1: 700 cells, and no header": text([ROWS[1][:700], *ROWS[2:]]),
    "label may be first or last": changed(0, 784, "7", rows=ROWS[1:]),
    "pixel3 twice": changed(0, 5, "pixel3"),
    "lacks the column after pixel3": text([row[:5] + row[6:] for row in ROWS]),
    "783 pixel columns": text([row[:-1] for row in ROWS]),
    "header but no rows": text(ROWS[:1]),
    "is not UTF-8.*encoding=": text().encode("utf-16-be"),
    "'label', 'class' could be the label": text([["label", "class", *ROWS[0][1:]], ["1", *ROWS[1]]]),
    "has the columns 'ImageId', 'Label'": "ImageId,Label\n1,0\n",
    "truncated": gzip.compress(text().encode())[:-30],
    "row 2: .*quotation mark": changed(1, 5, '"1') + text(ROWS[1:]) * 20,
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_located(read, message):
    with pytest.raises(KitError, match=rf"train\.csv.*{message}"):
        read(FAULTS[message])


@pytest.mark.parametrize("form", ["plain", "gzip"])
def test_the_size_limit_counts_unpacked_bytes(read, monkeypatch, form):
    monkeypatch.setattr(reader, "MAX_BYTES", len(text()) - 1)
    with pytest.raises(KitError, match="over the limit"):
        read(FORMS[form])


def test_memory_follows_the_images_and_not_the_text(tmp_path):
    (tmp_path / "train.csv").write_text(text(ROWS[:1]) + text(ROWS[1:]) * 400)
    tracemalloc.start()
    try:
        data = load(tmp_path / "train.csv")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * data.x_train.nbytes
