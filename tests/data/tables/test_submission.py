import numpy as np
import pytest

from kit.data import ImageData, check_submission, write_submission
from kit.errors import KitError


@pytest.fixture
def submit(tmp_path):
    def write(predictions, sample="ImageId,Label\n1,0\n2,0\n3,0\n", saved_as="utf-8", **options):
        (tmp_path / "sample.csv").write_bytes(sample.encode(saved_as))
        write_submission(tmp_path / "submission.csv", predictions, sample=tmp_path / "sample.csv", **options)
        return (tmp_path / "submission.csv").read_bytes().decode()

    return write


@pytest.mark.parametrize("predictions", [[7, 0, 9], np.array([[7.0], [0.0], [9.0]])])
def test_classes_stand_beside_the_samples_ids(submit, predictions):
    assert submit(predictions) == "ImageId,Label\n1,7\n2,0\n3,9\n"


@pytest.mark.parametrize("sample", ["id,y,\n1,0,\n2,0,\n", "sep=;\nid;y\n1;0\n2;0\n", "id,y\n1,0,,\n2,0\n"])
def test_what_a_spreadsheet_adds_to_the_sample_is_left_out(submit, sample):
    assert submit([7, 9], sample) == "id,y\n1,7\n2,9\n"


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ("y,z\n0,0\n0,0\n", "no column of ids"),
        ("id,y\n1,0\n2\n", "row 3: 1 cells under a header of 2"),
        ("id,y\n1,0,5\n2,0\n", "row 2: 3 cells under a header of 2"),
    ],
)
def test_a_faulty_sample_is_refused(submit, sample, message):
    with pytest.raises(KitError, match=message):
        submit([7, 9], sample)


def test_ids_put_rows_in_the_samples_order(submit):
    assert submit([9, 7, 0], ids=np.array([3, 1, 2])) == "ImageId,Label\n1,7\n2,0\n3,9\n"


def test_probabilities_text_and_a_resaved_sample(submit):
    sample = "id;cat;dog\r\n007;0.5;0.5\r\n\r\n"
    assert submit(np.float32([[0.1, 0.9]]), sample, "utf-16") == "id,cat,dog\n007,0.1,0.9\n"
    assert submit(['a, "b"'], "id,name\n1,x\n") == 'id,name\n1,"a, ""b"""\n'


@pytest.mark.parametrize(
    ("predictions", "options", "message"),
    [
        ([1, 2], {}, "has 3 rows of Label"),
        (np.ones((3, 10)), {}, "argmax"),
        ([1, np.nan, 2], {}, "Prediction 2 has nan for Label"),
        (["a", "b", None], {}, "Prediction 3 has None"),
        ([1, 2, 3], {"ids": [0, 1, 2]}, "asks for the id '3'"),
        ([1, 2, 3], {"ids": [1, 1, 2]}, "3 different ids"),
    ],
)
def test_a_faulty_submission_leaves_the_last_one(submit, tmp_path, predictions, options, message):
    before = submit([7, 0, 9])
    with pytest.raises(ValueError, match=message):
        submit(predictions, **options)
    assert (tmp_path / "submission.csv").read_text() == before


def test_the_sample_is_not_overwritten(tmp_path):
    with pytest.raises(ValueError, match="the sample itself"):
        write_submission(tmp_path / "sample.csv", [1], sample=tmp_path / "sample.csv")


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("y,id\n0,b\n0,a\n", "y,id\n7,b\n9,a\n"),
        ("Label,ImageId\n1,b\n2,a\n", "Label,ImageId\n7,b\n9,a\n"),
        ("score,key\n0.25,b\n0.75,a\n", "score,key\n7,b\n9,a\n"),
        ("grade,key\n0,b\n0,a\n", "grade,key\n7,b\n9,a\n"),
        (",id,y\n0,b,0\n1,a,0\n", ",id,y\n0,b,7\n1,a,9\n"),
        ("row_id,file name,y\nb,q,0\na,p,0\n", "row_id,file name,y\nb,q,7\na,p,9\n"),
        ("id,landmark_id\nb,1\na,2\n", "id,landmark_id\nb,7\na,9\n"),
        ("key,landmark_id\nb,1\na,2\n", "key,landmark_id\nb,7\na,9\n"),
        ("site_id,visit_id,y\nb,1,0\na,1,0\n", "site_id,visit_id,y\nb,1,7\na,1,9\n"),
        ("Survived,PassengerId\n0,b\n0,a\n", "Survived,PassengerId\n7,b\n9,a\n"),
        ("My first try\n\nid,y\nb,0\na,0\n", "id,y\nb,7\na,9\n"),
    ],
)
def test_ids_stay_wherever_the_sample_has_them(submit, sample, expected):
    assert submit([7, 9], sample) == submit([9, 7], sample, ids=["a", "b"]) == expected


def test_predictions_never_take_the_place_of_ids(submit):
    sample = ",id,y\n0,5,0\n1,6,0\n"
    assert submit([[5, 7], [6, 9]], sample) == ",id,y\n0,5,7\n1,6,9\n"
    with pytest.raises(ValueError, match="has 2 rows of y"):
        submit([[0.1, 0.9], [0.8, 0.2]], sample)


def test_ids_come_out_exactly_as_given(submit):
    ids = [" a", "a ", "1e5", "007", "NA", '"a,b"', "12345678901234567890", "猫"]
    assert submit([1] * 8, "id,y\n" + "".join(f"{each},0\n" for each in ids)).split(",1\n")[1:-1] == ids[1:]
    assert submit([1], "id,y\n a,0\n") == "id,y\n a,1\n"
    sample, options = "n°,y\ncafé,0\n€5,0\n", {"ids": ["€5", "café"], "encoding": "cp1252"}
    assert submit([9, 7], sample, "cp1252", **options) == "n°,y\ncafé,7\n€5,9\n"


def test_the_names_of_files_stand_for_ids(submit):
    assert submit([9, 7, 0], ids=["test/3.jpg", "test/1.jpg", "2.0"]) == "ImageId,Label\n1,7\n2,0\n3,9\n"
    with pytest.raises(ValueError, match="asks for the id '1'"):
        submit([9, 7, 0], ids=["a/1.jpg", "b/1.jpg", "2"])


@pytest.mark.parametrize(
    "predictions",
    [
        ["cat", np.nan, "dog"],
        np.array(["cat", np.nan, "dog"]),
        np.array([1, np.inf, 2], object),
        np.float16([1, np.nan, 2]),
        np.ma.masked_invalid([1, np.nan, 2]),
    ],
)
def test_nan_is_refused_in_any_kind_of_array(submit, predictions):
    with pytest.raises(ValueError, match=r"Fill (it|them) in"):
        submit(predictions)


def test_without_a_sample_rows_are_counted(tmp_path):
    write_submission(tmp_path / "out.csv", ["猫", "dog"], sample=None)
    assert (tmp_path / "out.csv").read_text("utf-8") == "id,label\n1,猫\n2,dog\n"


PETS, BINARY, GRADES = ("cat", "dog"), ("0", "1"), ("1", "2", "5")
CHANCES = {2: [[0.25, 0.75], [0.9, 0.1]], 3: [[0.1, 0.2, 0.7], [0.6, 0.3, 0.1]]}


def competition(tmp_path, names, titles, cells, target="class", **fields):
    """Two test images, a and b, which the sample lists in the other order."""
    (sample := tmp_path / "sample.csv").write_text(f"id,{titles}\nb,{cells}\na,{cells}\n")
    x, y = np.zeros((2, 2, 3, 1), np.uint8), np.zeros(2, int)
    fields = {"sample_submission": sample, "test_ids": np.array(["a", "b"]), **fields}
    return ImageData(x, y, x, y[:0], "two", names, target=target, **fields)


def written(tmp_path, data, predictions, submit="auto"):
    assert "2 rows" in check_submission(data, submit=submit)
    write_submission(tmp_path / "out.csv", predictions, data=data, submit=submit)
    rows = dict(line.split(",", 1) for line in (tmp_path / "out.csv").read_text().splitlines())
    return rows["a"], rows["b"]


@pytest.mark.parametrize(
    ("target", "names", "titles", "cells", "submit", "expected"),
    [
        ("class", PETS, "label", "cat", "auto", ("dog", "cat")),
        ("class", GRADES, "label", "0", "auto", ("5", "1")),
        ("class", BINARY, "has_cactus", "0.5", "auto", ("0.75", "0.1")),
        ("class", BINARY, "label", '"0,5"', "auto", ("0.75", "0.1")),
        ("class", PETS, "Cat", "0.5", "auto", ("0.25", "0.9")),
        ("class", PETS, "label", "0.5", "probability of dog", ("0.75", "0.1")),
        ("class", PETS, "label", "0", "class number", ("1", "0")),
        ("class", BINARY, "label", "0", "probability", ("0.75", "0.1")),
        ("class", BINARY, "label", "0", "class", ("1", "0")),
        ("class", ("orchid", "squid"), "Squid,Orchid", "0,0", "auto", ("0.75,0.25", "0.1,0.9")),
        ("class", GRADES, "c5,c1,c2", "0.3,0.3,0.3", "auto", ("0.7,0.1,0.2", "0.1,0.6,0.3")),
        ("class", PETS, "cat,dog", "1,0", "class", ("0,1", "1,0")),
        ("multilabel", PETS, "dog,cat", "0.5,0.5", "auto", ("0.75,0.25", "0.1,0.9")),
        ("multilabel", PETS, "dog,cat", "0,0", "class", ("1,0", "0,1")),
        ("multilabel", PETS, "tags", "cat dog", "auto", ("dog", "cat")),
        ("regression", ("age", "mass"), "mass,age", "0,0", "auto", ("0.75,0.25", "0.1,0.9")),
    ],
)
def test_a_submission_holds_what_the_sample_asks_for(
    tmp_path, target, names, titles, cells, submit, expected
):
    data = competition(tmp_path, names, titles, cells, target)
    assert written(tmp_path, data, CHANCES[len(names)], submit) == expected


@pytest.mark.parametrize(
    ("target", "names", "titles", "cells", "message"),
    [
        ("class", PETS, "label", "0.5", 'pass submit="probability of cat" or submit="probability of dog"'),
        ("class", BINARY, "label", "0", 'pass submit="class" or submit="probability of 1"'),
        ("class", PETS, "label", "0", 'submit="class number"'),
        ("class", GRADES, "label", "0.5", "does not settle"),
        ("class", PETS, "cat,bird", "0,0", "columns 'cat', 'bird'.*predicts 'cat', 'dog'"),
        ("class", PETS, "cat,dog,bird", "0,0,0", "'bird', which is not among the classes"),
        ("multilabel", PETS, "cat,dog", "0,0", 'submit="probability" or submit="class"'),
        ("mask", BINARY, "rle", "1 1", 'submit="rle by column" or submit="rle by row"'),
    ],
)
def test_a_doubtful_sample_is_refused_before_training(tmp_path, target, names, titles, cells, message):
    with pytest.raises(ValueError, match=message):
        check_submission(competition(tmp_path, names, titles, cells, target))


def test_ids_are_checked_before_training_and_names_never_stand_for_probabilities(tmp_path, submit):
    with pytest.raises(ValueError, match="asks for the id 'b'"):
        check_submission(competition(tmp_path, PETS, "label", "cat", test_ids=np.array(["a", "c"])))
    with pytest.raises(ValueError, match="softmax"):
        written(tmp_path, competition(tmp_path, BINARY, "label", "0.5"), [[2.0, -1.0], [0.0, 1.0]])
    with pytest.raises(ValueError, match=r"such as 0\.5, not names like 'dog'"):
        submit(["dog"], "id,label\n1,0.5\n")


def test_masks_are_encoded_at_the_size_of_their_files(tmp_path):
    data = competition(tmp_path, BINARY, "rle", "1 1", "mask", test_sizes=np.array([[2, 3], [4, 3]]))
    masks = np.array([[[0, 1, 1], [0, 1, 0]], [[0, 0, 0], [0, 0, 1]]])
    scores = np.eye(2)[masks]
    for predictions in (masks, masks * 0.9, masks[:, None] * 0.9, scores, scores.transpose(0, 3, 1, 2)):
        assert written(tmp_path, data, predictions, "rle by column") == ("3 3", "11 2")
    assert written(tmp_path, data, masks, "rle by row") == ("2 2 5 1", "9 1 12 1")
