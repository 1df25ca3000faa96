"""A .py file, written back in the encoding that it came in."""

from __future__ import annotations

import codecs
import io
import tokenize
from dataclasses import dataclass


@dataclass
class Script:
    text: str
    encoding: str = "utf-8"
    mark: bytes = b""

    @classmethod
    def decode(cls, raw: bytes, name: str) -> Script:
        marks = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
        mark = next((mark for mark in marks if raw.startswith(mark)), b"")
        try:
            encoding = marks.get(mark) or tokenize.detect_encoding(io.BytesIO(raw).readline)[0]
            script = cls(raw[len(mark) :].decode(encoding), encoding, mark)
        except (SyntaxError, UnicodeError, LookupError):
            # An undeclared Windows code page. Latin-1 gives every byte back as it was.
            script = cls(raw.decode("latin-1"), "latin-1")
        if "\0" in script.text:
            raise ValueError(f"{name} is not a text file. Give a Python script or a notebook.")
        return script

    def encode(self, text: str) -> bytes:
        return self.mark + text.encode(self.encoding)
