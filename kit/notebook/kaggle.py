"""A notebook's name, inputs and internet setting on Kaggle, and the kernel-metadata.json that holds them."""

from __future__ import annotations

import argparse
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kit.notebook.metadata import ACCELERATORS

FILE_NAME = "kernel-metadata.json"
UNKNOWN_USER = "YOUR_KAGGLE_USERNAME"
_DATA = "downloads a data set"
# For each kind of input: its option, the form of its name, and a pattern for that.
SOURCES = {
    "dataset": ("--dataset", "OWNER/SLUG", r"[\w.-]+/[\w.-]+(/\d+|/versions/\d+)?"),
    "competition": ("--competition", "SLUG", r"[\w.-]+"),
    "kernel": ("--notebook", "OWNER/SLUG", r"[\w.-]+/[\w.-]+(/\d+)?"),
    "model": ("--model", "OWNER/MODEL/FRAMEWORK/VARIATION/VERSION", r"([\w.-]+/){4}\d+"),
}

# A first argument that is not a quoted path. It may be a variable, so it counts as a possible download.
_NOT_A_PATH = r"""\((?!\s*f?["'][./])"""
# The rest of the line does not name a local package. The bound keeps the search linear on very long lines.
_NOT_LOCAL = r"(?!.{0,300}(?:--no-index|/kaggle/input))"
_SIGNS = {
    "installs a package": (
        rf"""\b(?:pip3?|conda|mamba|apt|apt-get)["', ]+(?:-[\w-]+["', ]+){{0,8}}install\b{_NOT_LOCAL}""",
        r"""\bkit\.setup\(["']pretrained""",  # It installs peft on Kaggle's TPU image.
    ),
    "downloads a model": (
        rf"\b(?:from_pretrained|from_preset|SentenceTransformer|hub\.load){_NOT_A_PATH}",
        r"\b(?:hf_hub_download|snapshot_download|transformers\.pipeline)\(|(?<![\w.])pipeline\([\"']",
        r"""\bpretrained\s*=\s*True|\bweights\s*=\s*["'](?i:default|imagenet)|_Weights\.[A-Z]""",
        r"\bapplications\.(?:\w+\.)?[A-Z]\w+\((?!.{0,300}weights\s*=)",
    ),
    _DATA: (
        rf"\bkit\.data\.load{_NOT_A_PATH}",
        r"""\bload_dataset\((?!\s*f?["'](?:[./]|(?:csv|json|parquet|text|imagefolder)["']))""",
        r"\bdownload\s*=\s*True|(?:\btfds\.load|\bfetch_openml|\.load_data)\(",
    ),
    "downloads a file": (r"""["']https?://""", r"(?m:^[ \t]*!?(?:wget|curl|gdown|git clone) )"),
}


def add_options(group: argparse._ArgumentGroup) -> None:
    """Add the options that `kit bundle --kaggle` and `kit kaggle run` share."""
    group.description = (
        "The internet is turned on if the notebook installs or downloads something, unless a competition is "
        "attached. The options that attach something may be repeated."
    )
    add = group.add_mutually_exclusive_group().add_argument
    add("--internet", action="store_true", help="turn the internet on in any case")
    add("--no-internet", action="store_true", help="turn the internet off in any case")
    for kind, (option, form, _) in SOURCES.items():
        what = "another notebook's output" if kind == "kernel" else f"a {kind}"
        group.add_argument(
            option, dest=kind, action="append", default=[], metavar=form, help=f"attach {what}"
        )


def given_internet(given: argparse.Namespace) -> bool | None:
    return bool(given.internet) if given.internet or given.no_internet else None


def given_sources(given: argparse.Namespace) -> dict[str, list[str]]:
    sources = {kind: list(dict.fromkeys(getattr(given, kind))) for kind in SOURCES}
    for kind, (option, form, pattern) in SOURCES.items():
        for name in sources[kind]:
            if not re.fullmatch(pattern, name):
                raise ValueError(f"{option} takes {form}, as in its address on Kaggle, and not {name!r}.")
    return sources


class InternetUse(NamedTuple):
    action: str
    line: str


def find_internet_uses(cells: Iterable[str]) -> list[InternetUse]:
    """Return the first line of each kind of download. A download inside a library is not found."""
    code = "\n".join(
        line for cell in cells for line in cell.splitlines() if not line.lstrip().startswith("#")
    )
    uses = []
    for action, patterns in _SIGNS.items():
        if found := re.search("|".join(patterns), code):
            line = code[code.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0].strip()
            uses.append(InternetUse(action, line if len(line) <= 110 else f"{line[:107]}..."))
    return uses


def kernel_metadata(
    notebook: Path,
    *,
    accelerator: str | None,
    kernel_id: str | None = None,
    internet: bool | None = None,
    uses: Sequence[InternetUse] = (),
    sources: Mapping[str, Sequence[str]],
) -> dict[str, Any]:
    """Return the settings for `notebook`, keeping the user's edits to an earlier file in its folder.

    If neither `internet` nor that file decides, the internet is on when one of the `uses` needs it.
    """
    earlier = _read_earlier(notebook)
    settings: dict[str, Any] = {
        **_identity(os.environ.get("KAGGLE_USERNAME") or UNKNOWN_USER, slug_of(notebook.stem)),
        "language": "python",
        "kernel_type": "notebook",
        "is_private": True,
        "enable_internet": False,
        **{f"{kind}_sources": [] for kind in SOURCES},
        **earlier,
        "code_file": notebook.name,
        "enable_gpu": accelerator == "gpu",
        "enable_tpu": accelerator == "tpu",
        "machine_shape": ACCELERATORS[accelerator].kaggle_machine_shape if accelerator else "",
    }
    if kernel_id:
        if not (found := re.fullmatch(r"([\w-]+)(?:/([a-z0-9-]{5,50}))?", kernel_id)):
            raise ValueError(
                f"{kernel_id!r} is not a Kaggle id. Give USER or USER/SLUG, where SLUG has 5 to 50 "
                "lower-case letters, digits and hyphens."
            )
        settings |= _identity(found[1], found[2] or slug_of(notebook.stem))
    for kind, added in sources.items():
        settings[f"{kind}_sources"] = list(dict.fromkeys([*(settings[f"{kind}_sources"] or []), *added]))
    if settings["id"] in settings["kernel_sources"]:
        raise ValueError(
            f"Kaggle does not attach {settings['id']} to itself. Push the notebook under another --id, or "
            "let `kit kaggle run` take turns between two."
        )
    if internet is not None:
        settings["enable_internet"] = internet
    elif "enable_internet" not in earlier:
        settings["enable_internet"] = needs_internet(uses, settings)
    if accelerator == "tpu":
        # Kaggle prefers a pinned image to the TPU request, so the notebook would run on a CPU.
        settings.pop("docker_image", None)
        settings.pop("docker_image_pinning_type", None)
    return settings


def needs_internet(uses: Sequence[InternetUse], settings: Mapping[str, Any]) -> bool:
    # A code competition refuses a notebook with the internet on, so there the user has to ask for it.
    return not settings["competition_sources"] and bool(_still_needed(uses, settings))


def _still_needed(uses: Sequence[InternetUse], settings: Mapping[str, Any]) -> list[InternetUse]:
    """Return the uses without the download of a data set if the notebook can read attached data instead."""
    has_data = settings["dataset_sources"] or settings["competition_sources"]
    return [use for use in uses if not (has_data and use.action == _DATA)]


def print_uses(heading: str, uses: Sequence[InternetUse]) -> None:
    print(heading, *(f"  {use.action}: {use.line}" for use in uses), sep="\n")


def print_internet_setting(uses: Sequence[InternetUse], settings: Mapping[str, Any]) -> None:
    needed = _still_needed(uses, settings)
    # Kaggle's own template writes its booleans as the strings "true" and "false".
    if str(settings["enable_internet"]).lower() == "true":
        print_uses("The internet is on, because the notebook:" if needed else "The internet is on.", needed)
        print("Kaggle allows that only for a phone-verified account. To turn it off, add --no-internet.")
        return
    if needed:
        print_uses("The internet is off, but the notebook seems to need it, because it:", needed)
        print("Attach what it needs, or add --internet.")
    else:
        print("The internet is off. To turn it on, add --internet.")
    for use in uses:
        if use not in needed:
            print(f"The attached data must hold what this line loads: {use.line}")
    if settings["competition_sources"]:
        print("A code competition accepts a notebook only with the internet off.")


def _identity(user: str, slug: str) -> dict[str, str]:
    # Kaggle derives the slug from the title, so the two must agree.
    return {"id": f"{user}/{slug}", "title": slug.replace("-", " ")}


def slug_of(name: str) -> str:
    slug = "-".join(re.findall(r"[a-z0-9]+", name.lower()))[:50].strip("-")
    return slug if len(slug) >= 5 else f"{slug}-notebook".lstrip("-")


def _read_earlier(notebook: Path) -> dict[str, Any]:
    path = notebook.with_name(FILE_NAME)
    if not path.exists():
        return {}
    try:
        earlier = dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError):
        raise ValueError(f"{path} is not a JSON object. Fix or delete it.") from None
    if earlier.get("code_file", notebook.name) != notebook.name:
        raise ValueError(f"{path} belongs to {earlier['code_file']}. Give each notebook a folder of its own.")
    if str(earlier.get("id")).startswith(UNKNOWN_USER):
        del earlier["id"]
    return earlier
