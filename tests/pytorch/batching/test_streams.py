import itertools

import pytest
import torch
from torch.utils.data import DataLoader

from kit.errors import KitError
from kit.pytorch import Accelerator
from kit.pytorch.batching import streams
from kit.trainer.iterators.adapters import LoaderIterator
from tests.pytorch.batching.streaming import BATCH, ROWS, KnowsOnlyItsEpoch, Numbers, check_resume, session

OWN = {
    "batches": lambda: (Numbers(), BATCH),
    "shuffled": lambda: (Numbers(), BATCH, True),
    "workers": lambda: (DataLoader(Numbers(), BATCH, num_workers=3, persistent_workers=True),),
}


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(streams, "_LEAST_ROWS_SHUFFLED", 10)
    monkeypatch.setattr(streams, "_LEAST_BATCHES_SHUFFLED", 1)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Return a function that opens the rows as a Hugging Face stream of Parquet files."""
    datasets, folder = pytest.importorskip("datasets"), tmp_path_factory.mktemp("shards")
    for start in range(0, ROWS, 10):
        table = datasets.Dataset.from_dict({"i": list(range(start, min(start + 10, ROWS)))})
        table.to_parquet(folder / f"{start:02}.parquet", batch_size=3)
    files = sorted(map(str, folder.iterdir()))
    options = {"streaming": True, "cache_dir": str(folder / "cache")}
    with pytest.MonkeyPatch.context() as patch:
        # Otherwise each pass over shuffled Parquet files ends with a pause of five seconds.
        patch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)
        yield lambda: datasets.Dataset.from_parquet(files, "train", **options)


@pytest.mark.parametrize(
    ("name", "is_part", "cuts"),
    [
        ("batches", False, [1, 5, 12, 15]),
        ("batches", True, [1, 5, 15]),
        ("shuffled", False, [4, 6, 11]),
        ("shuffled", True, [1, 3, 8]),
        ("workers", False, [2, 7, 11]),
    ],
)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_stream_with_a_state_resumes_exactly_and_gets_its_epoch(tmp_path, name, is_part, cuts):
    first, second = check_resume(tmp_path, OWN[name], cuts, is_part=is_part)
    assert first != second


def test_resuming_reads_no_row_again(tmp_path):
    session(tmp_path, (Numbers(), BATCH), 10, epochs=1)
    session(tmp_path, (stream := Numbers(), BATCH), epochs=1)
    assert stream.read == ROWS - 10 * BATCH


class HoldsAnObject(Numbers):
    def state_dict(self):
        return {"at": self.at, "rows": self.rows}


@pytest.mark.parametrize("kind", [KnowsOnlyItsEpoch, HoldsAnObject])
def test_a_state_that_is_no_position_or_cannot_be_saved_is_not_used(tmp_path, kind):
    check_resume(tmp_path, lambda: (kind(), BATCH), [1, 5])


def test_the_trainer_saves_the_place_before_the_batch_that_it_has_read_ahead():
    first, second = (LoaderIterator(DataLoader(Numbers(), BATCH), repeat=True) for _ in range(2))
    rows_of(itertools.islice(first, 17))
    second.load_state_dict(first.state_dict())
    assert rows_of(itertools.islice(second, 3)) == rows_of(itertools.islice(first, 3))
    assert second.dataset.read == 4 * BATCH


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_an_epoch_ends_with_the_number_of_workers_that_it_began_with(tmp_path):
    cut = session(tmp_path, (DataLoader(Numbers(), BATCH, num_workers=3),), 5, epochs=1)
    rest = session(tmp_path, (DataLoader(Numbers(), BATCH),), epochs=1)
    assert sorted(row for batch in cut + rest for row in batch["i"]) == list(range(ROWS))


def rows_of(batches):
    return [row for batch in batches for row in batch["i"].tolist()]


def test_each_pass_is_the_next_epoch_unless_it_evaluates_or_the_user_sets_it():
    acc, stream = Accelerator("cpu"), Numbers()
    orders = [rows_of(acc.batches(stream, BATCH)) for _ in range(3)]
    assert len(set(map(tuple, orders))) == 3
    assert acc.predict(lambda i: i, stream).tolist() == orders[0]
    with torch.no_grad():
        assert rows_of(acc.batches(stream, BATCH)) == orders[0]
    for epoch in (2, 1, 0):
        stream.set_epoch(epoch)
        assert rows_of(acc.batches(stream, BATCH)) == orders[epoch]


def test_a_position_without_a_bookmark_continues_in_the_order_of_the_first_epoch():
    acc = Accelerator("cpu")
    expected, batches = rows_of(DataLoader(Numbers(), BATCH)), acc.batches(Numbers(), BATCH)
    next(iter(batches))
    state = {**batches.state_dict(), "epoch": 3, "current_position": 4}
    del state["bookmark"]
    (first := acc.batches(Numbers(), BATCH)).load_state_dict(state)
    served = [next(iter(first))]
    (second := acc.batches(Numbers(), BATCH)).load_state_dict(first.state_dict())
    assert rows_of([*served, *second]) == expected[4 * BATCH :]


PIPELINES = {
    "plain": lambda stream: stream,
    "shuffled": lambda stream: stream.shuffle(seed=0, buffer_size=8),
    "mapped": lambda stream: stream.map(lambda row: row),
    "mapped in batches": lambda stream: stream.map(lambda rows: rows, batched=True, batch_size=7),
    "filtered": lambda stream: stream.filter(lambda row: True).with_format("torch"),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_hugging_face_stream_that_is_also_a_part_loses_no_row(tmp_path, shards, name):
    first, second = check_resume(tmp_path, lambda: (PIPELINES[name](shards()), BATCH), [3, 17], is_part=True)
    for epoch, rows in enumerate((first, second)):
        (stream := PIPELINES[name](shards())).set_epoch(epoch)
        assert rows == [row["i"] for row in stream]
    assert first != second or name != "shuffled"


def test_hugging_face_streams_resume_in_workers(tmp_path, shards):
    check_resume(tmp_path, lambda: (DataLoader(shards(), BATCH, num_workers=2),), [5])


DECODED = []


def decoded_when_resuming(folder, shards):
    for cut in (10, None):
        DECODED.clear()
        session(folder, (shards().map(lambda row: DECODED.append(0) or row), BATCH), cut, epochs=1)
    return len(DECODED)


def test_a_hugging_face_stream_decodes_no_row_again(tmp_path, shards):
    pytest.importorskip("datasets", "5.1")
    assert decoded_when_resuming(tmp_path, shards) == ROWS - 10 * BATCH


def test_a_version_that_loses_its_place_reads_again_and_says_why(tmp_path, shards, monkeypatch, capsys):
    monkeypatch.setattr("datasets.__version__", "4.8.5")
    assert decoded_when_resuming(tmp_path, shards) == ROWS
    assert "Reading 10 batches again, because datasets 4.8.5" in capsys.readouterr().out


def test_another_version_of_datasets_does_not_continue_an_epoch(tmp_path, shards, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("datasets.__version__", "4.9.9")
        session(tmp_path, (shards(), BATCH), 10)
    with pytest.raises(KitError, match=r"pip install datasets==4\.9\.9"):
        session(tmp_path, (shards(), BATCH))


def test_rows_that_were_split_off_stay_out_of_every_epoch(shards):
    acc, stream = Accelerator("cpu"), shards().shuffle(seed=0, buffer_size=8)
    held_out, train = set(rows_of(acc.batches(stream.take(9), BATCH))), stream.skip(9)
    if held_out & {row["i"] for row in train}:
        pytest.skip("In this version of datasets, `take` and `skip` overlap even without the kit.")
    for _ in range(3):
        assert set(rows_of(acc.batches(train, BATCH))) == set(range(ROWS)) - held_out


def test_a_concatenation_keeps_its_rows_in_every_epoch(shards):
    acc, datasets = Accelerator("cpu"), pytest.importorskip("datasets")
    fold = datasets.concatenate_datasets([shards().take(12), shards().skip(24)])
    expected = [row["i"] for row in fold]
    assert [rows_of(acc.batches(fold, BATCH)) for _ in range(3)] == [expected] * 3
