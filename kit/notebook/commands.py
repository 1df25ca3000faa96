"""`kit run` and `kit bundle`. Only running a file needs more than the standard library."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from kit._atomic import write_text
from kit._extras import require_extra
from kit.notebook import catalog, kaggle
from kit.notebook.bundle import Bundle, add_badges, make_bundle
from kit.notebook.files import Document, read_document
from kit.notebook.metadata import ACCELERATORS, preselected
from kit.runtime.choice import DEVICES, asked_device


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="kit run",
        description="Execute a notebook or script, show its output as it happens, and write an HTML report.",
        epilog=f"Arguments after `--` go to a script. The kit's notebooks: {', '.join(catalog.names())}.",
    )
    parser.add_argument("target", metavar="NOTEBOOK", help="an .ipynb or .py file, or a notebook named below")
    parser.add_argument(
        "--device",
        type=_device,
        metavar="|".join(DEVICES),
        help="the device that device='auto' chooses; without a TPU, xla runs XLA on the CPU",
    )
    parser.add_argument(
        "--cores", type=count_argument, metavar="N", help="simulate N TPU cores with XLA on the CPU"
    )
    parser.add_argument("--full", action="store_true", help="train in full even without an accelerator")
    parser.add_argument(
        "--max-steps",
        type=count_argument,
        metavar="N",
        help="rehearse: shorten each loop to about N steps and run to the end",
    )
    parser.add_argument(
        "--report",
        type=path_argument,
        metavar="FILE",
        help="where to write the report (default: reports/NAME.html)",
    )
    add_set_option(parser)
    parser.add_argument(
        "--then", type=path_argument, metavar="FILE", help="run this Python file as a last cell"
    )
    end = argv.index("--") if "--" in argv else len(argv)
    given = parser.parse_args(argv[:end])
    path = catalog.locate(given.target)
    require_extra("run")
    from kit.notebook.environment import RunOptions
    from kit.notebook.running import run_file

    return run_file(
        path,
        RunOptions(given.device, given.cores, given.full, given.max_steps, dict(given.set)),
        report=given.report or Path("reports", f"{path.stem}.html"),
        arguments=argv[end + 1 :],
        then=given.then,
    )


def bundle(argv: list[str]) -> int:
    given = _bundle_arguments(argv)
    path, target = catalog.locate(given.target), given.output
    if target.suffix != ".ipynb":
        raise ValueError(f"-o takes the name of a file that ends in .ipynb, not {target}.")
    if target.exists() and target.samefile(path):
        raise ValueError(f"{target} is the notebook itself. Give the bundle another name or folder.")
    notebook = read_document(path)
    if given.repo:
        add_badges(notebook, repository=given.repo, ref=given.ref, saved_as=target)
    made = bundle_for(notebook, path, given.accelerator, keep_sample=given.keep_sample)
    text, has_outputs = made.render()
    accelerator, uses = made.accelerator, kaggle.find_internet_uses(made.code)
    settings = given.kaggle and kaggle.kernel_metadata(
        target,
        accelerator=accelerator,
        kernel_id=given.id,
        internet=kaggle.given_internet(given),
        uses=uses,
        sources=kaggle.given_sources(given),
    )

    write_text(target, text)
    print(f"Wrote {target} ({target.stat().st_size // 1000:,} kB, accelerator: {accelerator or 'none'}).")
    print_modules(made)
    if not has_outputs:
        print("Its outputs were cleared to stay under Kaggle's limit of 1 MB.")
    if not given.keep_sample:
        print(
            "The MNIST sample is left out to stay under Kaggle's limit of 1 MB. A notebook that needs it "
            "downloads MNIST, or reads it from an attached data set."
        )
    if settings:
        file = target.with_name(kaggle.FILE_NAME)
        write_text(file, json.dumps(settings, indent=2) + "\n")
        print(f"Wrote {file}. Push it with `kaggle kernels push` from that folder.")
        if kaggle.UNKNOWN_USER in settings["id"]:
            print(f"First replace {kaggle.UNKNOWN_USER} in it, or bundle again with --id.")
        kaggle.print_internet_setting(uses, settings)
    elif uses and not given.keep_sample:
        kaggle.print_uses(
            "On Kaggle, turn the internet on (Settings → Internet), because the notebook:", uses
        )
    return 0


def bundle_for(notebook: Document, path: Path, accelerator: str | None, keep_sample: bool = False) -> Bundle:
    """Bundle the notebook that was read from `path`, for the value of `--accelerator`."""
    chosen = None if accelerator == "none" else accelerator or preselected(notebook["metadata"])
    return make_bundle(notebook, path.parent, accelerator=chosen, keep_sample=keep_sample)


def print_modules(made: Bundle) -> None:
    if made.modules:
        print(f"The bundle includes these modules of yours: {', '.join(made.modules)}.")


def add_set_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="fill in a field of the settings forms; may be repeated",
    )


def _bundle_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="kit bundle", description="Write a copy of a notebook with the kit in one collapsed cell."
    )
    add = parser.add_argument
    add("target", metavar="NOTEBOOK", help="an .ipynb file, or the name of one of the kit's notebooks")
    add("-o", "--output", type=path_argument, required=True, metavar="OUT", help="the .ipynb file to write")
    add(
        "--accelerator",
        choices=(*ACCELERATORS, "none"),
        help="the accelerator that Colab and Kaggle preselect (default: the notebook's)",
    )
    add("--repo", metavar="URL", help="add Colab and Kaggle badges that open OUT in this GitHub repository")
    add("--ref", default="main", help="the branch or tag that the badges open (default: main)")
    size = parser.add_mutually_exclusive_group()
    size.add_argument(
        "--keep-sample", action="store_true", help="keep the MNIST sample and all outputs (Colab only)"
    )
    size.add_argument("--kaggle", action="store_true", help=f"also write {kaggle.FILE_NAME} beside OUT")
    for_kaggle = parser.add_argument_group("with --kaggle")
    add = for_kaggle.add_argument
    add(
        "--id",
        metavar="USER[/SLUG]",
        help="the notebook's id on Kaggle (default: $KAGGLE_USERNAME and the name of OUT)",
    )
    kaggle.add_options(for_kaggle)
    given = parser.parse_args(argv)
    if not given.kaggle and (
        given.id or given.internet or given.no_internet or any(kaggle.given_sources(given).values())
    ):
        parser.error("--id, the options for the internet and those that attach something need --kaggle")
    return given


def count_argument(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as epochs=3, not {text!r}")
    return name, value


def _device(text: str) -> str:
    try:
        return asked_device(text, variables={})
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def path_argument(text: str) -> Path:
    return Path(text).expanduser()
