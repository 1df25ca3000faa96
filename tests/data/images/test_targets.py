import numpy as np
import pytest
from PIL import Image

from kit.data import cross_validate, load, write_submission
from kit.errors import KitError
from tests.data.photos import encoded, numbers, photo, write, zipped

pytestmark = pytest.mark.filterwarnings("error")

THREE = {"images/a.png": 1, "images/b.png": 2, "images/c.png": 3}
TAGS = {1: [1, 1], 2: [0, 1], 3: [0, 0]}
MASK = np.uint8([[0, 0, 3, 3], [0, 0, 3, 3], [1, 1, 0, 0], [1, 1, 0, 0]])


def labels_of(data, split="train"):
    return dict(zip(numbers(getattr(data, f"x_{split}")), getattr(data, f"y_{split}").tolist(), strict=True))


def table(tmp_path, text, files=THREE, **options):
    return load(write(tmp_path / "data", {**files, "x.csv": text}), hold_out=0, **options)


@pytest.mark.parametrize(
    "text",
    [
        "id,cat,dog\na,1,1\nb,0,1\nc,0,0\n",
        "id;cat;dog\na;True;1,0\nb;FALSE;1\nc;0;0\n",
        "id,tags\na,dog cat\nb,dog\nc,\na,cat\n",
        "id,labels,age\na,cat|dog,3\nb,dog,4\nc,,5\n",
        'id,tags\na,"cat, dog"\nb,dog\nc,\n',
        "id,tags\na,\"['cat', 'dog']\"\nb,['dog']\nc,[]\n",
        "id,label\na,cat\na,dog\nb,dog\nc,\n",
    ],
)
def test_several_labels(tmp_path, text):
    data = table(tmp_path, text, target="multilabel")
    assert (labels_of(data), data.class_names, data.y_train.dtype) == (TAGS, ("cat", "dog"), np.float32)
    assert data.y_test.shape == data.y_val.shape == (0, 2)
    with pytest.raises(KitError, match='target="multilabel"'):
        load(tmp_path / "data")


@pytest.mark.parametrize(
    ("text", "columns", "names", "expected"),
    [
        ("id,age\na,0\nb,-2.5\nc,1e3\n", None, ("age",), [[0], [-2.5], [1000]]),
        ("id;sex;age\na;f;0\nb;m;2,5\nc;m;1,250\n", None, ("age",), [[0], [2.5], [1.25]]),
        ("id,x,y\na,1,2\nb,3,4\nc,5,6\n", None, ("x", "y"), [[1, 2], [3, 4], [5, 6]]),
        ("id,x,y,z\na,1,2,0\nb,3,4,0\nc,5,6,0\n", "Y, x", ("y", "x"), [[2, 1], [4, 3], [6, 5]]),
        ("id,m²,m2\na,1,2\nb,3,4\nc,5,6\n", ["m2"], ("m2",), [[2], [4], [6]]),
    ],
)
def test_numbers(tmp_path, text, columns, names, expected):
    data = table(tmp_path, text, target="regression", label_column=columns)
    assert (labels_of(data), data.class_names) == (dict(enumerate(expected, 1)), names)


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        ('id,price\na,"1,250"\nb,3\n', "regression", "row 2: price is '1,250'"),
        ("id,price\na,3\nb,5 kg\n", "regression", "row 3: price is '5 kg'"),
        ("id,age,price\na,3,2\nb,4,#DIV/0!\n", "regression", "row 3: price is '#DIV/0!'"),
        ("id,price\na,0.5\nb,1.5\nc,unknown\n", None, 'target="regression"'),
        ("id,tags\na,\nb,\n", "multilabel", "'tags'.*label_column="),
        ("id,age,target\na,3,0.5\nb,4,0.7\n", "regression", "'age', 'target'.*label_column="),
        ("id,cat,dog\na,1,\nb,0,1\n", "multilabel", "row 2: dog is ''"),
        ("id,cat,dog,age\na,1,0,7\nb,0,1,8\n", "multilabel", "'cat', 'dog', 'age'.*label_column="),
        ("id,tags\na,dog cat\nb,dog\nc,cat\n", None, 'target="multilabel"'),
        ("id,label\na,cat\n", "mask", "masks/1.png"),
    ],
)
def test_doubtful_targets_are_refused(tmp_path, text, target, message):
    with pytest.raises(KitError, match=message):
        table(tmp_path, text, target=target)


def test_many_whole_numbers_are_classes_only_if_the_table_says_so(tmp_path):
    files = {f"p{n}.png": n for n in range(30)}

    def rows(title, step):
        return f"id,{title}\n" + "".join(f"p{n},{n * step}\n" for n in range(30))

    for title, step in (("age", 1), ("label", 3)):
        with pytest.raises(KitError, match=r'30 different labels.*target="regression"'):
            table(tmp_path, rows(title, step), files)
    for title, step, target in (("label", 1, None), ("class_id", 3, None), ("age", 1, "class")):
        assert len(table(tmp_path, rows(title, step), files, target=target).class_names) == 30


def grey(values, kind="PNG", **options):
    return encoded(Image.fromarray(values), kind, **options)


def with_palette(values):
    image = Image.fromarray(values)
    image.putpalette([0, 0, 0, 200, 0, 0, 0, 200, 0, 0, 0, 200] + [9, 9, 200] * 252)
    return encoded(image)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("{}.png", "{}_mask.png"),
        ("lung_segmentation/train/{}.png", "lung_segmentation/train_masks/{}_mask.png"),
        ("case{}/image.png", "case{}/mask.png"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("scans/img_{}.png", "Ground Truth/mask_{}.png"),
    ],
)
def test_each_image_gets_its_own_mask(tmp_path, image, mask):
    files = {image.format(n): n for n in range(1, 11)}
    folder = write(tmp_path / "data", files | {mask.format(n): grey(MASK * n) for n in range(1, 11)})
    for source in (folder, zipped(folder, tmp_path / "data.zip")):
        data = load(source, target="mask").split()
        found = labels_of(data) | labels_of(data, "val") | labels_of(data, "test")
        assert found == {n: (MASK * n).tolist() for n in range(1, 11)}
        assert isinstance(data.y_train, np.memmap)
    with pytest.raises(KitError, match='target="mask"'):
        load(folder)


BINARY, BORDERED = np.uint8(MASK > 0), np.where(MASK == 3, 255, MASK)
LARGE = np.kron(BINARY, np.full((16, 16), 255, np.uint8))
CLEAR = np.uint8([[255, 255, 255, 0], [200, 0, 0, 255]])[BINARY]
MASKS = {
    "grey": (grey(MASK), MASK, 4),
    "palette": (with_palette(MASK), MASK, 4),
    "16 bits": (grey(MASK.astype(np.uint16)), MASK, 4),
    "grey in colour": (grey(MASK[..., None].repeat(3, 2)), MASK, 4),
    "grey GIF": (grey(MASK, "GIF"), MASK, 4),
    "0 and 255": (grey(BINARY * 255), BINARY, 2),
    "one bit": (grey(BINARY > 0), BINARY, 2),
    "JPEG": (grey(LARGE, "JPEG", quality=60), BINARY, 2),
    "transparent": (grey(CLEAR), BINARY, 2),
    "255 beside classes": (with_palette(BORDERED), BORDERED, 2),
}


@pytest.mark.parametrize("kind", MASKS)
def test_class_numbers_are_kept_at_any_size(tmp_path, kind):
    content, expected, classes = MASKS[kind]
    folder = write(tmp_path / "data", {"images/a.png": 1, "masks/a.png": content})
    for side in (2, 4, 12):
        data = load(folder, target="mask", image_size=side)
        at = (2 * np.arange(side) + 1) * 2 // side
        np.testing.assert_array_equal(data.y_train, expected[np.ix_(at, at)][None], strict=True)
        assert len(data.class_names) == classes


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"masks/a.png": 1}, "masks/a.png has colours"),
        ({"masks/a.jpg": grey(MASK * 9, "JPEG")}, "no class numbers"),
        ({"masks/a.png": grey(np.arange(256, dtype=np.uint8).reshape(16, 16))}, "blended"),
        ({"masks/a.png": grey(MASK[:2])}, "is 4×4, but its mask masks/a.png is 2×4"),
        ({"masks/a.png": grey(MASK), "labels/a.png": grey(MASK)}, "several masks"),
    ],
)
def test_doubtful_masks_are_refused(tmp_path, files, message):
    with pytest.raises(KitError, match=message):
        load(write(tmp_path / "data", {"images/a.png": 1, **files}), target="mask")


def test_a_segmentation_competition_with_gaps_from_its_files_to_a_submission(tmp_path):
    files = {f"train/images/{n}.png": n for n in range(8)} | {"train/images/2.png": "damaged"}
    files |= {f"train/masks/{n}.png": grey(np.uint8(np.arange(16).reshape(4, 4) < n)) for n in range(1, 9)}
    files |= {"train/masks/3.png": "damaged", "test/images/1.png": photo(9, (8, 4))}
    folder = write(tmp_path / "data", files | {"sample_submission.csv": "id,rle\n1,1 1\n"})
    for _ in range(2):
        with pytest.warns(UserWarning, match="4 left out"):
            data = load(folder, target="mask", image_size=4)
        assert {n: np.sum(mask) for n, mask in labels_of(data).items()} == {n: n for n in (1, 4, 5, 6, 7)}
    assert numbers(data.split(0.2).x_test) == [9]

    def train_fold(fold):
        return np.eye(2)[data.y_train[fold.validation]], np.eye(2)[BINARY[None]]

    result = cross_validate(train_fold, data.y_train, 2, folder=tmp_path / "folds")
    np.testing.assert_array_equal(result.out_of_fold.argmax(3), data.y_train)
    write_submission(tmp_path / "out.csv", result.test, data=data, submit="rle by row")
    assert (tmp_path / "out.csv").read_text() == "id,rle\n1,5 4 13 8 25 4\n"


@pytest.mark.parametrize("target", ["multilabel", "regression", "mask"])
def test_arrays_of_each_target_are_split_and_folded_fairly(tmp_path, target):
    is_rare = np.arange(100) >= 90
    y = {
        "multilabel": np.stack([np.arange(100) % 2, is_rare], 1),
        "regression": np.arange(100) + 0.5,
        "mask": is_rare[:, None, None] * BINARY * 255,
    }[target]
    np.savez(tmp_path / "a.npz", x_train=np.arange(100).repeat(16).reshape(-1, 4, 4), y_train=y)
    with pytest.raises(KitError, match=f'target="{target}"'):
        load(tmp_path / "a.npz")
    data = load(tmp_path / "a.npz", target=target, image_size=2)
    rows = data.split(0.2).x_test[:, 0, 0, 0]
    assert is_rare[rows].sum() == 2
    expected = y[:, ::2, ::2] // 255 if target == "mask" else y.reshape(100, -1)
    np.testing.assert_array_equal(data.split(0.2).y_test, expected[rows])
    result = cross_validate(
        lambda fold: data.y_train[fold.validation], data.y_train, 5, folder=tmp_path / "f"
    )
    np.testing.assert_array_equal(result.out_of_fold, expected)
    assert [is_rare[fold.validation].sum() for fold in result.folds] == [2] * 5
