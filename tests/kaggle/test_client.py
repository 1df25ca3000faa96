"""The client against every answer that Kaggle may give. A script stands in for the notebooks' runs."""

import fcntl
import itertools
import json
import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from kit.cli import main
from kit.notebook import bundle
from tests.kaggle.programs import notebook, output, run
from tests.kaggle.server import KEY, TOKEN, USER, Version

A, B = f"{USER}/train-kit-a", f"{USER}/train-kit-b"


def training(length=30, steps=10, folder="runs/a", state="COMPLETE", **fields):
    """Each session goes `steps` further than the output that is attached to it."""

    def script(version):
        before = sum(int((each / "weights").read_text()) for each in version.sources["kernel"].values())
        done, working = min(length, before + steps), version.root / "working"
        ending = "finished" if done == length else "out of time"
        runs = {folder: {"state": ending, "resumed": bool(before), "iteration": done}}
        status = {"version": 1, "session": version.session["id"], "runs": runs, **fields}
        (working / "kit-status.json").write_text(json.dumps(status))
        (working / "weights").write_text(str(done))
        (working / "plots").mkdir()
        (working / "plots/größe 1.txt").write_text("plot")
        version.note(f"Trained to {done}.\n")
        return state

    return script


@pytest.fixture(autouse=True)
def _scripted(server, monkeypatch):
    monkeypatch.setattr(bundle, "package_files", dict)
    server.script = training()
    notebook("epochs = kit.display.settings_form(epochs=1).epochs")


def pushes(server):
    return [(each.slug, each.push.get("kernelDataSources", [])) for each in server.versions]


def assert_complete(server):
    assert pushes(server) == [(A, []), (B, [A]), (A, [B])]
    files = {path.relative_to(output(3)).as_posix() for path in output(3).rglob("*")}
    assert files == {"kit-status.json", "weights", "plots", "plots/größe 1.txt"}
    assert (output(3) / "weights").read_text() == "30"


def test_two_private_notebooks_take_turns_and_a_finished_run_is_not_pushed_again(server, capsys):
    server.inputs = dict.fromkeys(["a/data", "contest", "a/net/pytorch/small/2"], Path())
    options = ["--dataset=a/data", "--competition=contest", "--model=a/net/pytorch/small/2", "--set=epochs=3"]
    for _ in range(2):
        assert run("--accelerator", "tpu", *options) == 0
        assert_complete(server)
    for version in server.versions:
        push = version.push
        assert (push["isPrivate"], push["enableInternet"], push["machineShape"]) == (True, False, "TpuV5E8")
        assert push["datasetDataSources"] + push["competitionDataSources"] == ["a/data", "contest"]
        assert (push["modelDataSources"], version.session["settings"]) == ([options[2][8:]], {"epochs": "3"})
    said = capsys.readouterr().out
    assert [said.count(text) for text in ("in Kaggle's queue", "Trained to 20.", f"--notebook {A}")] == [
        3,
        1,
        2,
    ]
    assert "Trained to 30." in output(3).with_suffix(".txt").read_text()
    written = [path.read_text() for path in Path().rglob("*") if path.is_file()]
    assert not any(TOKEN in text for text in [said, *written, *(v.push["text"] for v in server.versions)])


@pytest.mark.parametrize(
    ("code", "options", "is_on"),
    [
        ("%pip install peft", [], True),
        ("%pip install peft", ["--no-internet"], False),
        ("1", ["--internet"], True),
    ],
)
def test_the_internet_is_on_where_it_is_needed_or_asked_for(server, code, options, is_on):
    notebook(code)
    assert run(*options) == 0
    assert [each.push["enableInternet"] for each in server.versions] == [is_on] * 3


class Killed(BaseException):
    pass


@pytest.mark.parametrize("has_arrived", [False, True])
def test_a_client_that_dies_at_any_request_picks_up_and_never_pushes_twice(server, monkeypatch, has_arrived):
    from requests.adapters import HTTPAdapter

    def send(*arguments, real=HTTPAdapter.send, **options):
        if next(countdown):
            return real(*arguments, **options)
        if has_arrived:
            real(*arguments, **options).close()
        raise Killed

    monkeypatch.setattr(HTTPAdapter, "send", send)
    for requests in itertools.count():
        countdown = itertools.count(requests, -1)
        try:
            run("--accelerator", "gpu")
            break
        except Killed:
            assert not output(3).exists()
            assert run("--accelerator", "gpu") == 0
        assert_complete(server)
        server.versions.clear()
        for folder in ("runs", server.folder):
            shutil.rmtree(folder)
    assert requests > 35


@pytest.mark.parametrize("fault", [429, 503, "cut", "lost"])
def test_every_call_survives_a_fault_and_a_lost_reply_pushes_nothing_twice(
    server, monkeypatch, capsys, fault
):
    pauses = []
    monkeypatch.setattr("kit.kaggle.api.time", SimpleNamespace(sleep=pauses.append))
    server.fault = lambda method: fault if server.calls.count(method) % 2 else None
    assert run("--accelerator", "gpu") == 0
    assert_complete(server)
    assert (max(pauses) == 77) == (fault == 429)
    said = capsys.readouterr().out
    assert (said.count("Trained to 10."), TOKEN in said) == (1, False)


def test_a_long_outage_ends_the_command_but_not_the_run(server, capsys):
    server.fault = lambda method: 500 if len(server.versions) == 2 else None
    assert run() == 2
    assert "Run the same command later" in capsys.readouterr().err
    server.fault = lambda method: None
    assert run() == 0
    assert_complete(server)


@pytest.mark.parametrize("loses_reply", [False, True])
@pytest.mark.parametrize(
    "option", ["--dataset=a/b", "--competition=c", "--notebook=a/b", "--model=a/b/c/d/1"]
)
def test_a_dropped_source_is_an_error_and_its_session_never_counts(server, capsys, option, loses_reply):
    server.fault = lambda method: "lost" if loses_reply and method == "SaveKernel" else None
    assert run(option) == 2
    assert f"did not attach {option.partition('=')[2]}, but" in capsys.readouterr().err
    assert run(option) == 1
    assert (len(server.versions), "It ran without" in capsys.readouterr().err) == (1, True)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (
            training(state="ERROR", cell="go()", error="torch.OutOfMemoryError: CUDA out of memory."),
            "    go()",
        ),
        (training(state="CANCEL_ACKNOWLEDGED"), "was cancelled"),
        (training(cell="%oops", error="UsageError"), "UsageError"),
        (training(steps=1), "made no progress"),
        (training(folder="runs/b"), "did not continue the run in runs/a"),
        (training(session="another"), "not known whether training has finished"),
    ],
)
def test_a_bad_session_stops_the_run_and_never_costs_the_good_checkpoint(server, capsys, script, message):
    good = server.script
    server.script = lambda version: (script if len(server.versions) == 2 else good)(version)
    assert run() == 1
    assert message in capsys.readouterr().err
    assert message in output(2).with_suffix(".txt").read_text()
    assert (output(2) / "weights").exists()
    assert run() == 0
    assert pushes(server) == [(A, []), (B, [A]), (B, [A]), (A, [B])]


def test_checkpoints_that_kaggle_does_not_keep_are_not_continued(server, capsys):
    server.script = training(folder="/tmp/checkpoints")
    assert (run(), len(server.versions)) == (1, 1)
    assert "does not keep its checkpoints in /tmp/checkpoints" in capsys.readouterr().err


def test_the_number_of_sessions_is_limited_across_commands(server, capsys):
    server.script = training(length=50)
    assert (run(), run(), len(server.versions)) == (1, 1, 4)
    assert "used 4 of 4 sessions" in capsys.readouterr().out
    assert (output(4) / "weights").read_text() == "40"
    assert (run("--sessions", "5"), len(server.versions)) == (0, 5)


def test_an_edit_of_a_finished_run_gets_a_session_with_the_last_output(server, capsys):
    assert run() == 0
    server.script = training(length=40)
    assert run("--set", "epochs=4", "--sessions", "1") == 0
    assert (pushes(server)[3:], "have changed" in capsys.readouterr().out) == ([(B, [A])], True)


def test_a_low_quota_stops_the_run_and_says_when_it_refreshes(server, capsys):
    server.fault = lambda method: setattr(server, "quota_hours", 0.25 if server.versions else 5)
    assert (run("--accelerator", "tpu"), [each.session["hours"] for each in server.versions]) == (1, [5])
    said = capsys.readouterr().out
    assert "Only 15 minutes of your TPU quota are left. It refreshes on" in said
    assert "2031-01-1" in said
    assert run("--accelerator", "none") == 0


def test_the_client_waits_for_a_free_slot(server, capsys):
    server.fault = lambda method: setattr(server, "other_sessions", server.calls.count("SaveKernel") < 3)
    assert run("--accelerator", "tpu") == 0
    assert_complete(server)
    assert capsys.readouterr().out.count("session count of 1 reached. Waiting") == 2


@pytest.mark.parametrize("slug", [A, B])
def test_a_notebook_that_this_run_did_not_create_is_left_alone(server, capsys, slug):
    server.versions.append(Version(slug, 1, {"text": "mine"}, server.folder, state="COMPLETE"))
    assert (run(), "SaveKernel" in server.calls) == (2, False)
    assert f"You have a notebook {slug}" in capsys.readouterr().err
    assert run("-o", f"elsewhere/{'長い名前 and a long one ' * 4}") == 0
    assert run("-o", f"a second run/{'長い名前 and a long one ' * 4}") == 2


def test_a_file_name_cannot_leave_the_output_folder(server, tmp_path):
    server.odd_names = ["../outside", str(tmp_path / "outside"), "plots/../../../outside", "."]
    assert run() == 0
    assert_complete(server)
    assert not list(tmp_path.rglob("outside"))


def test_ctrl_c_says_where_to_stop_the_session_and_status_shows_it(server, monkeypatch, capsys):
    def sleep(seconds):
        if len(server.versions) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("kit.kaggle.job.time", SimpleNamespace(sleep=sleep, time=lambda: 0))
    assert run() == 130
    assert f"goes on at Kaggle. To stop it, open https://www.kaggle.com/code/{B}" in capsys.readouterr().err
    assert main(["kaggle", "status"]) == 0
    said = capsys.readouterr().out
    assert "runs/a: out of time at iteration 10" in said
    assert f"{B}: Kaggle reports RUNNING" in said
    assert main(["kaggle", "status", "nowhere"]) == 2


def keep(name, text):
    (path := Path(name).expanduser()).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(
    "place", ["~/.kaggle/access_token", "~/.kaggle/kaggle.json", "~/.config/kaggle/kaggle.json"]
)
def test_credentials_are_found_and_missing_ones_get_one_line(server, monkeypatch, capsys, place):
    monkeypatch.setenv("KAGGLE_API_TOKEN", "revoked")
    assert run() == 2
    monkeypatch.delenv("KAGGLE_API_TOKEN")
    assert (run(), list(Path().glob("runs"))) == (2, [])
    refused, missing = capsys.readouterr().err.splitlines()
    assert "does not accept" in refused
    assert "No Kaggle credentials were found. Make an API token at" in missing
    keep(place, json.dumps({"username": USER, "key": KEY}) if place.endswith("json") else f"{TOKEN}\n")
    assert run() == 0


def test_a_login_that_expires_during_the_run_is_renewed(server, monkeypatch):
    monkeypatch.delenv("KAGGLE_API_TOKEN")
    keep("~/.kaggle/credentials.json", json.dumps({"username": USER, "refresh_token": "made-up"}))
    server.script = lambda version: (server.tokens.clear(), training()(version))[1]
    assert run() == 0
    assert_complete(server)


def test_a_run_stays_with_its_account(server, monkeypatch, capsys):
    assert run("--sessions", "1") == 1
    monkeypatch.setattr(server, "IntrospectToken", lambda body: {"active": True, "username": "other"})
    assert (run(), len(server.versions)) == (2, 1)
    assert f"belongs to the Kaggle account {USER}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "epocs=2"], "no settings_form"),
        (["--set", f"epochs={TOKEN}"], "holds your Kaggle token"),
        (["--dataset", "https://www.kaggle.com/datasets/a/b"], "takes OWNER/SLUG"),
        (["--notebook", A], "this run's own notebook"),
    ],
)
def test_bad_options_push_nothing(server, capsys, options, message):
    assert (run(*options), server.versions) == (2, [])
    assert message in capsys.readouterr().err


def test_a_token_in_a_module_is_not_pushed(server, capsys):
    keep("secret.py", f"TOKEN = {TOKEN!r}")
    notebook("import secret")
    assert (run(), server.versions) == (2, [])
    assert "holds your Kaggle token" in capsys.readouterr().err


def test_a_call_that_gets_no_answer_is_repeated(server, monkeypatch, capsys):
    repeated = threading.Event()
    monkeypatch.setattr("kit.kaggle.api._TIMEOUT_SECONDS", 0.5)
    server.fault = lambda method: repeated.set() if server.calls[1:] else repeated.wait() and "cut"
    assert run() == 0
    assert "ReadTimeout" in capsys.readouterr().out


def test_a_version_that_kaggle_never_starts_is_a_failure(server, monkeypatch, capsys):
    monkeypatch.setattr("kit.kaggle.job.QUEUE_NOTE_SECONDS", 0.01)
    monkeypatch.setattr(server, "GetKernelSessionStatus", lambda body: {"status": "NEW_SCRIPT"})
    assert run() == 1
    assert "never started it" in capsys.readouterr().err


def test_a_second_command_leaves_a_followed_run_alone(server, capsys):
    (folder := Path("runs/kaggle/train")).mkdir(parents=True)
    fcntl.flock(descriptor := os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    assert (run(), server.versions) == (2, [])
    os.close(descriptor)
    assert "Another `kit kaggle run` is following" in capsys.readouterr().err


def test_a_damaged_journal_starts_nothing_anew(server, capsys):
    keep("runs/kaggle/train/kit-kaggle.json", "{")
    assert (run(), server.versions) == (2, [])
    assert "is damaged" in capsys.readouterr().err


def test_the_hardware_check_runs_the_doctor_before_any_other_cell(server):
    server.script = training(length=10)
    assert main(["kaggle", "run", "runtime", "--accelerator", "tpu"]) == 0
    assert '"doctor", "--train"' in server.versions[0].cells[1]
