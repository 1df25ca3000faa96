"""`kit port`."""

from __future__ import annotations

import argparse
import json
import re
import sys

from kit.port import port_file


def port(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="kit port",
        description="Rewrite PyTorch GPU code, old torch_xla code or old Keras TPU code so that it runs "
        "today. Shows a diff and what is left to do. The input is neither changed nor run.",
    )
    parser.add_argument("file", metavar="FILE", help="a .ipynb or .py file")
    parser.add_argument("-o", "--output", metavar="OUT", help="write the result here")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_args(argv)
    result = port_file(options.file, output=options.output)
    if options.json:
        print(json.dumps({**result.to_dict(), "output": options.output}, indent=1))
    else:
        written = f"Wrote {options.output}." if options.output else "Nothing was written; -o OUT does that."
        print(_printable(f"{result}\n{written}"))
    return 0


def _printable(text: str) -> str:
    """Someone else's file may hold terminal escapes, or letters that this terminal lacks."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
