import csv
import gzip
import json

import pytest

from kit.data import load_texts
from kit.errors import KitError

ROWS = [('Good, "really"', "10"), ("two\nlines", "2"), ("NA", "2"), ("café", "10")]


def assert_read(path, **columns):
    data = load_texts(path, **columns)
    assert data.texts == [text for text, _ in ROWS]
    assert (data.class_names, data.labels.tolist()) == (("2", "10"), [1, 0, 0, 1])


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8", ","), ("utf-8-sig", ";"), ("utf-16", "\t")])
def test_a_csv_file_however_saved(tmp_path, encoding, delimiter):
    with (path := tmp_path / "a.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["Reviews"], ["Review", "Sentiment"], *ROWS])
    assert_read(path)


def test_packed_json_lines_with_named_keys_and_a_gap(tmp_path):
    records = [{"本文": text, "星": float(label), "label": "other"} for text, label in ROWS]
    lines = map(json.dumps, [*records, {"本文": "unrated", "星": float("nan")}])
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\r\n".join(lines).encode()))
    with pytest.warns(UserWarning, match="1 rows lack a text or a label.*line 5"):
        assert_read(path, text_column="本文", label_column="星")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a,b\nx,1\n", "text_column"),
        ("a.csv", "text,label\nwell, yes,1\n", "line 2.*double quotes"),
        ("a.csv", "text,label\nx,1\ny,1\n", "1 different labels"),
        ("a.json", '[\n{"text": "x", "label": 1}]', "line 1.*lines=True"),
        ("a.jsonl", '{"text": "x", "label": [1, 2]}', "line 1.*one class"),
        ("a.jsonl", '{"words": "x", "label": 1}', r"keys \['words', 'label'\]"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(KitError, match=message):
        load_texts(tmp_path / name)


def test_labels_that_differ_only_in_spelling_are_joined_or_named(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,label\na,caf\u00e9\nb,cafe\u0301\nc,Pos\nd,pos\n", "utf-8")
    with pytest.warns(UserWarning, match="'Pos' and 'pos' are two classes"):
        assert load_texts(path).class_names == ("Pos", "café", "pos")


def test_a_split_keeps_the_classes_in_proportion(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,label\n" + "".join(f"t{n},{n < 10}\n" for n in range(50)))
    rest, aside = load_texts(path).split(0.2)
    assert (len(aside.texts), aside.labels.sum(), len({*rest.texts, *aside.texts})) == (10, 2, 50)
    assert [int(text[1:]) < 10 for text in rest.texts] == rest.labels.astype(bool).tolist()
    assert [rest, aside].index(aside) == 1
