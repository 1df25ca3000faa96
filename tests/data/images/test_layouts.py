import unicodedata
import zipfile

import numpy as np
import pytest

from kit.data import ImageData, load, write_submission
from kit.data.images.folders import Example
from kit.errors import KitError
from tests.data.photos import contents, numbers, photo, write, zipped

pytestmark = pytest.mark.filterwarnings("error")

PETS = {1: "cat", 2: "dog"}
FLAT = {"images/a.png": 1, "images/b.JPG": 2}
NUMBERED = {"train/1.png": 1, "train/2.png": 2, "test/1.png": 3, "test/2.png": 4}
LITTER = {
    "cat/.DS_Store": "x",
    "cat/Thumbs.db": "x",
    "cat/._a.png": "x",
    "__MACOSX/cat/a.png": "x",
    "dog/.ipynb_checkpoints/b-checkpoint.png": 7,
    "README.txt": "Two pets, 1 of each",
    "LICENSE": "Free",
}
LAYOUTS = {
    "classes": ({"cat/a.png": 1, "dog/b.png": 2, **LITTER}, {"train": PETS}),
    "wrapped": ({"my test/pets/cat/a.png": 1, "my test/pets/dog/old/b.png": 2}, {"train": PETS}),
    "three splits": (
        {"TRAIN/cat/a.png": 1, "TRAIN/dog/a.png": 2, "Valid/Dog/a.png": 3, "Testing/cat/a.png": 4},
        {"train": PETS, "val": {3: "dog"}, "test": {4: "cat"}},
    ),
    "valid alone is the test split": (
        {"train/cat/a.png": 1, "train/dog/a.png": 2, "val/dog/a.png": 3},
        {"train": PETS, "test": {3: "dog"}},
    ),
    "doubled folders": (
        {"seg_train/seg_train/cat/a.png": 1, "seg_train/seg_train/dog/a.png": 2, "seg_test/x/a.png": 3},
        {"train": PETS, "test": {3: None}},
    ),
    "splits inside classes": (
        {"cat/train/a.png": 1, "dog/train/a.png": 2, "dog/test/a.png": 3},
        {"train": PETS, "test": {3: "dog"}},
    ),
    "a class called train": ({"train/a.png": 1, "bus/a.png": 2}, {"train": {1: "train", 2: "bus"}}),
    "two kinds of train": (
        {"toy train/a.png": 1, "steam train/a.png": 2},
        {"train": {1: "toy train", 2: "steam train"}},
    ),
    "letters in both cases": (
        {"train/A/1.png": 1, "train/a/1.png": 2, "test/a/1.png": 3},
        {"train": {1: "A", 2: "a"}, "test": {3: "a"}},
    ),
    "accents from macOS": (
        {unicodedata.normalize("NFD", "ガム/é.png"): 1, "犬/b.png": 2},
        {"train": {1: "ガム", 2: "犬"}},
    ),
    "unlabelled": (FLAT, {"train": {1: None, 2: None}}),
    "unlabelled test folder": ({"test/a.png": 1}, {"test": {1: None}}),
    "names and labels": ({**FLAT, "labels.csv": "file,label\na.png,cat\nb.JPG,dog\n"}, {"train": PETS}),
    "no endings": ({**FLAT, "train.csv": "Animal;Photo\ncat;a\ndog;B\n"}, {"train": PETS}),
    "no header": ({**FLAT, "x.txt": "a.png cat\nb.jpg dog\n"}, {"train": PETS}),
    "a title, paths and an index": (
        {**FLAT, "x.csv": "My pets,,\n,path,kind\n0,C:\\old\\a.png,cat\n\n1,./images/b.jpg, dog\n"},
        {"train": PETS},
    ),
    "a column for each class": ({**FLAT, "x.csv": "id,cat,dog\na,1,0\nb,0.0,1.0\n"}, {"train": PETS}),
    "a column of splits": (
        {**FLAT, "c.png": 3, "x.csv": "id,data set,kind\na,train,cat\nb,train,dog\nc,test,dog\n"},
        {"train": PETS, "test": {3: "dog"}},
    ),
    "folders that are no classes": (
        {"part1/a.png": 1, "part2/b.png": 2, "x.csv": "id,age,label\na,3,cat\nb,4,dog\n"},
        {"train": PETS},
    ),
    "one name in each class": (
        {"cat/1.png": 1, "dog/1.png": 2, "x.csv": "path,label\ncat/1.png,cat\ndog/1.png,dog\n"},
        {"train": PETS},
    ),
    "numbers for names and labels": (
        {**NUMBERED, "train.csv": ",label,id\n1,2.0,1\n2,1.0,2\n", "test.csv": "id,label\n1,0\n2,0\n"},
        {"train": {1: "2", 2: "1"}, "test": {3: None, 4: None}},
    ),
    "labels from savetxt, and a note of two lines": (
        {**FLAT, "x.csv": 'id,y,note\na,1.0e+00,"old,\nshy"\nb,2.000E+00,\n'},
        {"train": {1: "1", 2: "2"}},
    ),
    "zeros that a spreadsheet dropped": (
        {"007.png": 1, "010.png": 2, "x.csv": "id,label\n7,cat\n10,dog\n"},
        {"train": PETS},
    ),
    "a class that starts with a dot": (
        {".22 rifle/a.png": 1, "bow/a.png": 2},
        {"train": {1: ".22 rifle", 2: "bow"}},
    ),
    "labels that look alike": (
        {**FLAT, "c.png": 3, "d.png": 4, "x.csv": "id,y\na,cat\nb,dog\nc,1E+1\nd,10\n"},
        {"train": {**PETS, 3: "1E+1", 4: "10"}},
    ),
    "names that look alike": (
        {"7.png": 1, "07.png": 2, "x.csv": "id,y\n7,cat\n07,dog\n", "README.txt": "é 7".encode("cp1252")},
        {"train": PETS},
    ),
    "a second copy inside": (
        {"cat/a.png": 1, "dog/b.png": 2, "pets/cat/a.png": 1, "pets/dog/b.png": 2},
        {"train": PETS},
    ),
    "one name in deep folders": (
        {"p1/scan/0.png": 1, "p2/scan/0.png": 2, "x.csv": "path,y\n/old/p1/scan/0.png,cat\np2/scan/0,dog\n"},
        {"train": PETS},
    ),
    "numbers as the titles of classes": (
        {"1.png": 1, "2.png": 2, "x.csv": "id,1,2\n1,0,1\n2,1,0\n"},
        {"train": {1: "2", 2: "1"}},
    ),
    "class folders, and a CSV for the test": (
        {"Train/0/a.png": 1, "Train/1/b.png": 2, "Test/c.png": 3, "Test.csv": "ClassId,Path\n1,Test/c.png"},
        {"train": {1: "0", 2: "1"}, "test": {3: "1"}},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_as_a_folder_and_as_a_zip(tmp_path, name):
    files, expected = LAYOUTS[name]
    folder = write(tmp_path / "data", files)
    for source in (folder, zipped(folder, tmp_path / "data.ZIP")):
        data = load(source, hold_out=0)
        assert contents(data) == expected
        assert data.class_names == tuple(sorted(set(expected.get("train", {}).values()) - {None}))


LEFT_OUT = {
    "cover.png": ({"cat/a.png": 1, "dog/b.png": 2, "cover.png": 3}, "beside the folders"),
    "extra/c.png": ({"train/cat/a.png": 1, "train/dog/b.png": 2, "extra/c.png": 3}, "beside the folders"),
    "images/c.png": ({**FLAT, "images/c.png": 3, "x.csv": "id,y\na,cat\nb,dog\nc,\n"}, "no label"),
    "gone": ({**FLAT, "x.csv": "id,y\ngone,bird\na,cat\nb,dog\n"}, "row 2 of x.csv names it"),
    "gone.png": ({**FLAT, "x.csv": "gone.png,bird\na,cat\nb,dog\n"}, "row 1 of x.csv names it"),
    "dog/c.jpg": ({"cat/a.png": 1, "dog/b.png": 2, "dog/c.jpg": "<html>"}, "not a JPEG"),
    ".old/c.png": ({"cat/a.png": 1, "dog/b.png": 2, ".old/c.png": 3}, "hidden"),
    "p3/s/0.png": (
        {"p1/s/0.png": 1, "p2/s/0.png": 2, "x.csv": "id,y\np1/s/0.png,cat\np2/s/0.png,dog\np3/s/0.png,cat\n"},
        "no such image",
    ),
    "dog/c.heic": ({"cat/a.png": 1, "dog/b.png": 2, "dog/c.heic": "ftyp"}, "not a JPEG"),
    "cat/cut.png": ({"cat/a.png": 1, "dog/b.png": 2, "cat/cut.png": photo(3, (99, 99))[:90]}, "truncated"),
    "cat/empty.png": ({"cat/a.png": 1, "dog/b.png": 2, "cat/empty.png": ""}, "empty"),
}


@pytest.mark.parametrize("name", LEFT_OUT)
def test_what_is_left_out_is_named_every_time(tmp_path, name):
    files, reason = LEFT_OUT[name]
    write(tmp_path / "data", files)
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"{name}: .*{reason}") as caught:
            data = load(tmp_path / "data", hold_out=0)
        assert (contents(data), list(data.skipped)) == ({"train": PETS}, [name])
        assert caught[0].filename == __file__
        assert "1 left out" in repr(data)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({**FLAT, "x.csv": "id,y\na,cat\nb,dog\na,dog\n"}, "row 4 gives images/a.png the label 'dog'.*row 2"),
        ({**FLAT, "x.csv": "id,y\na,0.5\nb,1\n"}, 'such as .0.5.*target="regression"'),
        ({**FLAT, "x.csv": "id,y\na,cat\nb,dog,old\n"}, "row 3: 3 cells under a header of 2"),
        ({**FLAT, "images/a.jpg": 3, "x.csv": "id,y\na,cat\n"}, "may be images/a.jpg or images/a.png"),
        ({**FLAT, "x.csv": "id,label,species\na,x,cat\nb,y,dog\n"}, "'label', 'species'.*label_column="),
        ({"cat/a.png": 1, "old/cat/a.png": 1, "old/cat/b.png": 2}, "1 of the 2 images in old are also"),
        (
            {**FLAT, "x.csv": "id,split,y\na,train,p\nb,holdout,q\na,train,p\n"},
            "row 3: 'holdout' is no split",
        ),
        ({"a.png": "x", "b.png": "y"}, "None of the 2 images"),
        ({"a.png": 1, "b.png": photo(2, (5, 6))}, r"b.png is 6×5.*image_size=64"),
    ],
)
def test_what_cannot_be_told_is_refused(tmp_path, files, message):
    with pytest.raises(KitError, match=message):
        load(write(tmp_path / "data", files))


def test_a_label_column_that_cannot_be_told_is_asked_for(tmp_path):
    folder = write(tmp_path / "data", {**FLAT, "x.csv": "id,dx,age\na,cat,3\nb,dog,4\n"})
    with pytest.raises(KitError, match=r"'dx', 'age'.*label_column="):
        load(folder)
    assert contents(load(folder, label_column="DX")) == {"train": PETS}
    with pytest.raises(KitError, match="the column 'kind'"):
        load(folder, label_column="kind")


def test_an_empty_label_column_does_not_pass_its_role_on(tmp_path):
    with pytest.raises(KitError, match=r"'label', 'age'.*label_column="):
        load(write(tmp_path / "data", {**FLAT, "x.csv": "id,label,age\na,,3\nb,,4\n"}))


def test_names_in_windows_1252_and_in_a_zip_from_macos(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("cafXX.png", photo(1))
        archive.writestr("x.csv", "id,label\ncafé,thé\n".encode("cp1252"))
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"cafXX", "café".encode()))
    with pytest.raises(KitError, match=r"x\.csv.*encoding="):
        load(tmp_path / "a.zip")
    assert contents(load(tmp_path / "a.zip", encoding="cp1252")) == {"train": {1: "thé"}}


@pytest.mark.parametrize("inside", ["", "pets/"])
def test_a_zip_that_was_unpacked_beside_itself_is_read_once(tmp_path, inside):
    folder = write(tmp_path / "data", {f"{inside}cat/a.png": 1, f"{inside}dog/b.png": 2})
    zipped(folder, tmp_path / "archive.zip").rename(folder / "archive.zip")
    data = load(folder, hold_out=0)
    assert (contents(data), len(data.x_train)) == ({"train": PETS}, 2)


def test_a_path_is_found_without_comparing_it_with_its_namesakes(tmp_path, monkeypatch):
    rows = "".join(f"case{n}/scan/0.png,c{n % 2}\n" for n in range(50))
    files = {f"case{n}/scan/0.png": n for n in range(50)}
    folder, reads = write(tmp_path / "data", {**files, "x.csv": f"path,label\n{rows}"}), []
    read = property(
        lambda self: reads.append(None) or self.__dict__["file"], lambda s, v: vars(s).update(file=v)
    )
    monkeypatch.setattr(Example, "file", read, raising=False)
    assert contents(load(folder, hold_out=0)) == {"train": {n: f"c{n % 2}" for n in range(50)}}
    assert len(reads) < 50 * 25


def test_links_and_files_without_an_ending(tmp_path):
    folder = write(tmp_path / "data", {"cat/a": 1})
    (folder / "dog").symlink_to(write(tmp_path / "elsewhere", {"b.png": 2}))
    (folder / "cat/loop").symlink_to(folder)
    assert contents(load(folder)) == {"train": PETS}


def test_classes_that_are_numbers_are_their_own_labels(tmp_path):
    data = load(write(tmp_path / "data", {f"{n}/a.png": n for n in range(12)}), hold_out=0)
    assert numbers(data.x_train) == data.y_train.tolist()


def test_a_competition_from_its_zips_to_a_submission_with_class_names(tmp_path):
    files = {"train.csv": "id,label\n1,cat\n2,dog\n", "sample_submission.csv": "id,label\n02,x\n01,x\n"}
    folder, unpacked = write(tmp_path / "data", files), write(tmp_path / "unpacked", NUMBERED)
    for split in ("train", "test"):
        zipped(unpacked / split, folder / f"{split}.zip")
    for source, sample in ((folder, "id,label\n02,dog\n01,cat\n"), (unpacked, "id,label\ntest/1.png,cat\n")):
        data = load(source)
        names = [{3: "cat", 4: "dog"}[number] for number in numbers(data.x_test)]
        write_submission(tmp_path / "out.csv", names, sample=data.sample_submission, ids=data.test_ids)
        assert (tmp_path / "out.csv").read_text().startswith(sample)


def test_a_missing_split_is_stratified_the_same_anywhere_and_not_copied(tmp_path):
    sizes = {"a": 100, "b": 40, "c": 10, "d": 1}
    names = [name for name, size in sizes.items() for _ in range(size)]
    folder = write(tmp_path / "data", {f"{name}/{n}.png": n for n, name in enumerate(names)})
    data = load(folder).split(0.2)
    assert np.bincount(data.y_test).tolist() == [10, 4, 1]
    assert np.bincount(data.y_val).tolist() == [18, 7, 2]
    found = contents(data)
    assert sorted(item for part in found.values() for item in part.items()) == list(enumerate(names))
    assert found == contents(load(zipped(folder, tmp_path / "other.zip")).split(0.2))
    assert data.val_ids.tolist() == [f"{names[n]}/{n}.png" for n in numbers(data.x_val)]
    assert all(isinstance(x, np.memmap) for x in (data.x_train, data.x_val, data.x_test))
    write(folder, {"a/new.png": 999})
    assert len(contents(load(folder))["test"].keys() - found["test"].keys()) <= 1


def test_a_lone_test_table_sorted_by_class_is_split_fairly(tmp_path):
    rows = "id,label\n" + "".join(f"{n},{n // 10}\n" for n in range(20))
    data = load(write(tmp_path / "data", {"test.csv": rows, **{f"{n}.png": n for n in range(20)}})).split()
    assert sorted(data.y_val) == sorted(data.y_test) == [0, 1]


@pytest.mark.parametrize("has", ["train", "labels", "labels and bare test", "test", "all"])
def test_split_completes_arrays_too(has):
    x, y = np.arange(100, dtype=np.uint8).reshape(-1, 1, 1, 1), np.repeat([0, 1], [80, 20])
    x_train, x_test = x[: 0 if has == "test" else 100], x[: 100 if "test" in has or has == "all" else 0]
    y_train, y_test = y[: 0 if has in ("train", "test") else 100], y[: 100 if has == "all" else 0]
    data = ImageData(x_train, y_train, x_test, y_test, "rows", ("a", "b"))
    if has == "labels and bare test":
        kept = data.split()
        assert (kept.x_test is x_test, len(kept.y_test), len(kept.y_val), len(kept.y_train)) == (
            True,
            0,
            10,
            90,
        )
    data = data.split(labelled_test=True)
    parts = [data.x_train, data.x_val] + [data.x_test] * (has != "all")
    assert sorted(np.concatenate(parts).ravel()) == list(range(100))
    assert (len(data.x_val), len(data.x_test)) == (10, 100 if has == "all" else 10)
    for images, labels in ((data.x_val, data.y_val), (data.x_test, data.y_test)):
        assert labels.tolist() == (y[images.ravel()].tolist() if len(y_train) else [])
        assert (images >= 80).mean() == 0.2 or not len(y_train)
