import csv
import gzip
import json

import pytest

from kit.data import load_texts
from kit.errors import KitError

ROWS = [('Good, "really"', "10"), ("Dear A,\nwell, no\nB", "2"), ("NA", "2"), ("café", "10")]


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
    with pytest.warns(UserWarning, match=r"1 rows lack a text or a label.*line 5"):
        assert_read(path, text_column="本文", label_column="星")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a,b\nx,1\n", "text_column"),
        ("a.csv", "text,label\nwell, yes,1\n", "row 2.*double quotes"),
        ("a.csv", "text,label\nx,1\ny,1\n", "1 different labels"),
        ("a.json", '[\n{"text": "x", "label": 1}]', "line 1.*lines=True"),
        ("a.jsonl", '{"text": "x", "label": [1, 2]}', "line 1.*one class"),
        ("a.jsonl", '{"words": "x", "label": 1}', "keys 'words', 'label'"),
        (
            "a.csv",
            "My reviews\nText;Note\ngut, ja;1\nnein;2\n",
            "has the columns 'Text', 'Note'.*label_column=",
        ),
        ("a.csv", "text,topic,rating\nx,a,1\ny,b,2\n", "'topic', 'rating' could be the label.*label_column="),
        ("a.jsonl", '{"text": "x", "body": "y", "label": 1}', "'text', 'body' could be the text"),
        ("a.csv", 'text,label\n"Never,1\nfine,0\n"Superb,0\n', "row 2: .*quotation mark"),
        ("a.csv", 'text,label\n"Never,1\nfine,0\nof 5",0\n', "row 2: .*quotation mark is in row 4"),
        ("a.tsv", 'text\tlabel\n"Never\t1\nof 5"\t0\nThe end\n', "row 2: .*quotation mark is in row 3"),
        ("a.csv", 'text,label\nfine,0\n"Never,1\nfine,0\n', "row 3: .*quotation mark"),
        ("a.csv", "text,label\n" + "".join(f"x,0.{n}1\n" for n in range(30)), "30 different labels"),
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


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_another_encoding_must_be_named(tmp_path, name):
    rows = [{"text": "面白い", "label": "良"}, {"text": "退屈", "label": "悪"}]
    lines = (
        ["text,label", "面白い,良", "退屈,悪"]
        if name == "a.csv"
        else [json.dumps(r, ensure_ascii=False) for r in rows]
    )
    (path := tmp_path / name).write_text("\n".join(lines), "cp932")
    with pytest.raises(KitError, match=r"not UTF-8.*encoding="):
        load_texts(path)
    with pytest.raises(ValueError, match="encoding is 'japanese windows'"):
        load_texts(path, encoding="japanese windows")
    assert load_texts(path, encoding="cp932").texts == ["面白い", "退屈"]
    path.write_text("\n".join(lines), "utf-16")
    assert load_texts(path, encoding="utf-8").texts == ["面白い", "退屈"]


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("later", ['"Superb', 'A screen of 5"', '"Yes," she said', '"Wow"', "plain"])
def test_quotation_marks_are_text_in_a_tsv_file_that_uses_no_quoting(tmp_path, later, step):
    rows = [("text", "label"), ('"Never again', "1"), ("fine", "0"), (later, "0"), ("last", "1")]
    (path := tmp_path / "a.tsv").write_text("".join("\t".join(row[::step]) + "\n" for row in rows))
    data = load_texts(path)
    assert (data.texts, data.labels.tolist()) == ([text for text, _ in rows[1:]], [1, 0, 0, 1])


def test_long_texts_and_labels_that_look_alike_are_kept_and_na_is_missing(tmp_path):
    labels = ["m²", "m2", "1E+1", "10", "1,000", "1"]
    rows = "".join(f'{"w " * 70_000},"{label}"\n' for label in labels)
    (path := tmp_path / "a.csv").write_text(f"text,label\n{rows}x,NA\n", "utf-8")
    with pytest.warns(UserWarning, match=r"1 rows lack.*NA.*line 8"), pytest.warns(match="'m2' and 'm²'"):
        data = load_texts(path)
    assert ([data.class_names[label] for label in data.labels], len(data.texts[0])) == (labels, 140_000)
