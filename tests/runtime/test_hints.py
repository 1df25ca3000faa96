"""The files of hints are well formed, and their advice fits the platform and names only things that exist."""

import pkgutil
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import kit
from kit.cli import COMMANDS
from kit.runtime import hints, platforms
from kit.runtime.hints import Place, fix_for, load_hints, read_table
from kit.runtime.tpu import Tpu

FILES = (*hints.ERROR_FILES, "warnings", "symptoms")
HINTS = [hint for group in load_hints() for hint in group]
PLATFORMS = ("colab", "kaggle", "local")
PLACES = [Place(platform, hardware) for platform in PLATFORMS for hardware in ("cpu", "gpu", "tpu")]
OFFLINE = "socket.gaierror: [Errno -3] Temporary failure in name resolution"
NO_GPU = "RuntimeError: No CUDA GPUs are available"
MENUS = {"colab": r"Runtime →", "kaggle": r"Settings →|Add-ons →|Run →"}
# These errors come from one platform's own services, wherever their text is read.
FROM_A_SERVICE = {"too-many-sessions", "runtime-connection", "secret-missing"}


def test_every_file_is_read_once():
    assert sorted(path.stem for path in hints.FOLDER.glob("*.toml")) == sorted([*FILES, "placeholders"])


@pytest.mark.parametrize("file", FILES)
def test_entries_have_the_known_keys_and_types(file):
    required = {"code": str, "cause": str, "fix": str}
    required |= {"words": list} if file == "symptoms" else {"pattern": str}
    allowed = required | {"where": str, "on": dict, "follows": list}
    assert list(read_table(file)) == ["hint"]
    for entry in read_table(file)["hint"]:
        types = {key: type(value) for key, value in entry.items()}
        assert required.items() <= types.items() <= allowed.items(), entry
        assert all(entry.values()), entry


def test_codes_are_names_and_answers_are_sentences():
    for hint in HINTS:
        assert re.fullmatch(r"[a-z\d]+(-[a-z\d]+)*", hint.code)
        for text in (hint.cause, *(fix_for(hint, place) for place in PLACES)):
            assert text == " ".join(text.split()), hint.code
            assert text.endswith("."), hint.code
            assert text.count("`") % 2 == 0, hint.code


def test_patterns_compile_and_can_tell_messages_apart():
    for hint in HINTS:
        re.compile(hint.where)
        assert not re.search(hint.pattern, ""), hint.code
        # Messages are searched without these characters. In TOML, "\b" between double quotes is a backspace.
        assert not re.search(r'["`\x00-\x1f]', hint.pattern + hint.where), hint.code


def test_no_two_hints_of_a_kind_have_the_same_pattern():
    for group in load_hints():
        counts = Counter((hint.pattern, hint.where) for hint in group)
        assert [pattern for pattern, count in counts.items() if count > 1] == []


def test_every_placeholder_is_used_and_is_written_for_known_platforms():
    text = " ".join(sentence for hint in HINTS for sentence in (hint.fix, *hint.on.values()))
    placeholders = read_table("placeholders")
    assert set(re.findall(r"\{(\w+)\}", text)) == placeholders.keys()
    assert {platform for phrases in placeholders.values() for platform in phrases} == set(PLATFORMS)


def test_the_files_are_read_only_to_explain_an_error():
    program = """
import pathlib, sys
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(pathlib.Path(str(args[0]))))
import kit, kit.runtime.commands
for step in (lambda: kit.setup("pretrained", dry_run=True), kit.doctor, lambda: kit.explain("Error")):
    step()
    print(any(path.match("hints/*.toml") for path in opened), file=sys.stderr)
"""
    command = [sys.executable, "-S", "-c", program]
    done = subprocess.run(command, cwd=Path(kit.__file__).parents[1], capture_output=True, text=True)
    assert done.stderr.split() == ["False", "False", "True"]


@pytest.fixture
def move_to(monkeypatch):
    def move(platform, tpu=None):
        monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch" * (platform == "kaggle"))
        monkeypatch.setattr(platforms, "has_colab_marks", lambda: platform != "local")
        monkeypatch.setattr(hints, "find_tpu", lambda: tpu)

    return move


def test_the_fix_is_written_for_the_detected_platform(move_to):
    restart = read_table("placeholders")["restart"]
    for platform in PLATFORMS:
        move_to(platform)
        assert ("Settings → Internet" in kit.explain(OFFLINE).fix) == (platform == "kaggle")
        assert restart[platform] in kit.explain("CUDA error: device-side assert triggered").fix


def test_the_fix_is_written_for_the_detected_hardware(move_to):
    move_to("colab", Tpu("v5e", 1, 1))
    assert "This machine has a TPU" in kit.explain(NO_GPU).fix
    assert "select a GPU" not in kit.explain(NO_GPU).fix


@pytest.mark.parametrize(
    ("here", "file", "platform"),
    [
        ("local", "/kaggle/working/train.py", "kaggle"),
        ("local", "/content/train.py", "colab"),
        ("colab", "/kaggle/input/train.py", "colab"),
        ("local", "/home/me/content/kaggle/input/train.py", "local"),
    ],
)
def test_a_log_that_is_read_on_a_laptop_gets_the_advice_of_its_own_platform(move_to, here, file, platform):
    move_to(here)
    assert hints.find_place(f'  File "{file}", line 1\n{NO_GPU}').platform == platform


@pytest.mark.parametrize("place", PLACES, ids="-".join)
def test_no_fix_names_another_platform_s_menu_or_keeps_a_placeholder(place):
    foreign = "|".join(menu for platform, menu in MENUS.items() if platform != place.platform)
    for hint in HINTS:
        fix = fix_for(hint, place)
        assert not re.search(r"\{\w+\}", hint.cause + fix), hint.code
        assert hint.code in FROM_A_SERVICE or not re.search(foreign, fix), hint.code


def test_hints_refer_only_to_known_places_and_errors():
    assert {key for hint in HINTS for key in hint.on} <= {key for place in PLACES for key in place}
    assert {code for hint in HINTS for code in hint.follows} <= {hint.code for hint in load_hints().errors}


def test_every_part_of_kit_that_a_hint_names_exists():
    pytest.importorskip("torch")
    text = " ".join(f"{hint.cause} {hint.fix} {' '.join(hint.on.values())}" for hint in HINTS)
    owners = {"kit": "kit", "acc": "kit.pytorch.Accelerator", "runtime": "kit.keras.Runtime"}
    for owner, name in set(re.findall(r"[` ](kit|acc|runtime)((?:\.\w+)+)", text)):
        pkgutil.resolve_name(owners[owner] + name)
    assert set(re.findall(r"`kit (\w+)", text)) <= set(COMMANDS)


SPAWNED = """\
  File "/usr/lib/python3.12/multiprocessing/spawn.py", line 132, in _main
    self = reduction.pickle.load(from_parent)
AttributeError: Can't get attribute 'train' on <module '__main__' (built-in)>"""


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (SPAWNED, "Move the definition into a .py file"),
        ("RuntimeError: Expected is_sm80 to be true, but got false.", "enable_flash_sdp(False)"),
        ("AttributeError: module 'numpy' has no attribute 'exceptions'", "numpy>=1.26,<2.6"),
        ("RuntimeError: module must have its parameters and buffers on device cuda:0", "`device_map`"),
    ],
)
def test_a_special_case_does_not_get_the_general_advice_of_its_code(error, advice):
    assert advice in kit.explain(error).fix
