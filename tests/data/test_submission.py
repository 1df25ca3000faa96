import numpy as np
import pytest

from kit.data import write_submission
from kit.errors import KitError


@pytest.fixture
def submit(tmp_path):
    def write(predictions, sample="ImageId,Label\n1,0\n2,0\n3,0\n", encoding="utf-8", **options):
        (tmp_path / "sample.csv").write_bytes(sample.encode(encoding))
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
