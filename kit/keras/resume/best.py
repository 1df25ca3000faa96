"""Stop a resumed ModelCheckpoint from overwriting a better model that it saved after the last checkpoint."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from kit._atomic import atomic_path, write_text
from kit.checkpoints.files import remove_partial_files
from kit.errors import KitError
from kit.keras import private
from kit.keras.patches import shadowed


class BestModels:
    """Records each best model's score and SHA-256 digest just before the model file is put in place.

    The previous record is kept too. Whenever the run is killed, one of the two records matches the file.
    """

    def __init__(self, folder: Path, callbacks: dict[str, Any]) -> None:
        self._path = folder / "best-models.json"
        self._callbacks = {name: each for name, each in callbacks.items() if "://" not in each.filepath}
        self._notes: dict[str, list[dict[str, Any]]] = {}
        self.has_saved = False

    def forget(self) -> None:
        self._path.unlink(missing_ok=True)

    def restore(self) -> None:
        try:
            notes = json.loads(self._path.read_text())["models"] if self._path.exists() else {}
        except (ValueError, KeyError, TypeError):
            raise KitError(
                f"{self._path} is damaged, so the score of the best model is unknown. Make a copy of that "
                "model, because a worse one may replace it. Then delete the damaged file, and run again."
            ) from None
        for name, callback in self._callbacks.items():
            # The folder may have moved, so look where the callback saves now.
            folder, noted = Path(callback.filepath).parent, notes.get(name, [])
            places = [(note, (folder / Path(note["file"]).name, Path(note["file"]))) for note in noted]
            true = [note for note, paths in places if note["sha256"] in map(_digest, paths)]
            self._notes[name] = true[-1:]
            if true:
                callback.best = true[-1]["best"]
            elif notes.get(name):
                self._notes[name] = notes[name]
                warnings.warn(
                    f"The best model of this run, {notes[name][-1]['file']}, is missing or has changed. It "
                    "will be saved again only if the score improves. To keep it between sessions, save it "
                    f"with the checkpoints in {self._path.parent}.",
                    stacklevel=2,
                )

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as changes:
            for name, callback in self._callbacks.items():
                changes.enter_context(private.around_saving(callback, partial(self._save_if_due, name)))
            yield

    def _save_if_due(self, name: str, save_model: Any, *arguments: Any, **options: Any) -> None:
        callback = self._callbacks[name]
        model, method = callback.model, "save_weights" if callback.save_weights_only else "save"
        with shadowed(model, method, partial(self._write, name, getattr(model, method))):
            save_model(*arguments, **options)

    def _write(self, name: str, save: Any, file: str, **options: Any) -> None:
        callback, path = self._callbacks[name], Path(file)
        remove_partial_files(path.parent, path.name.__eq__)
        with atomic_path(path) as unfinished:
            save(str(unfinished), **options)
            if callback.save_best_only and callback.best is not None:
                note = {"file": file, "sha256": _digest(unfinished), "best": float(callback.best)}
                self._notes[name] = [*self._notes.get(name, [])[-1:], note]
                write_text(self._path, json.dumps({"version": 1, "models": self._notes}, indent=1))
                self.has_saved = True


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
