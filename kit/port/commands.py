"""`kit port`."""

from __future__ import annotations

import argparse
import json
import re
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

from kit._extras import require_extra
from kit.port import port_file


def port(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="kit port",
        description="Rewrite PyTorch GPU code, old torch_xla code or old Keras TPU code so that it runs "
        "today. Shows a diff and what is left to do. The input is never changed, and only --check runs code.",
        epilog="With --check, arguments after `--` go to the script. The exit status is 0 if no todo is "
        "left and any check has passed, 1 if the check fails, 2 if the file cannot be read, 3 if there is a "
        "todo or nothing was ported, and 4 if the check could not tell.",
    )
    parser.add_argument("file", metavar="FILE", help="a .ipynb or .py file")
    parser.add_argument("-o", "--output", metavar="OUT", help="write the result here")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--check",
        action="store_true",
        help="run the result with short loops on simulated TPU cores; this executes the file's code, "
        "but not its installs",
    )
    end = argv.index("--") if "--" in argv and "--check" in argv else len(argv)
    options, arguments = parser.parse_args(argv[:end]), argv[end + 1 :]
    if arguments and not options.file.lower().endswith(".py"):
        parser.error("only a script takes arguments after `--`")
    if options.check:
        require_extra("run")
    result, check = port_file(options.file, output=options.output), None
    if options.check:
        from kit.port import checking

        # The program's own output must not get into the JSON.
        with redirect_stdout(sys.stderr):
            result, check = checking.check(result, Path(options.file).expanduser(), arguments)
    if options.json:
        checked = {"check": asdict(check)} if check else {}
        print(json.dumps({**result.to_dict(), "output": options.output, **checked}, indent=1))
    else:
        written = f"Wrote {options.output}." if options.output else "Add -o OUT to save the result."
        print(_printable(f"{result}\n{written}\n{check.message if check else ''}".rstrip()))
    if check and check.status == "failed":
        return 1
    if not result.complete:
        return 3
    return 4 if check and not result.checked else 0


def _printable(text: str) -> str:
    """Escape the control characters in someone else's file, and letters that this terminal cannot show."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
