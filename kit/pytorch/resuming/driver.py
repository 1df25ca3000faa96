"""What the checkpoints of the plain loop and of the Trainer have in common."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from kit.checkpoints import files
from kit.checkpoints.driver import Driver
from kit.display.frontend import print_line
from kit.pytorch.resuming.parts import Parts
from kit.pytorch.resuming.plain import read_plain


class TorchDriver(Driver):
    ending = ".pt"
    parts: Parts

    def say(self, text: str) -> None:
        print_line(text)

    def known(self) -> dict[int, str]:
        return self.parts.known()

    def schedules(self) -> list[str]:
        return self.parts.schedules()

    def omitted(self) -> list[str]:
        return list(self.parts.untouched)

    def read_file(self, path: Path) -> Any:
        return read_plain(path)

    def write_file(self, content: Any, path: Path) -> None:
        with files.writing(path) as partial, partial.open("wb") as file:
            torch.save(content, file)
