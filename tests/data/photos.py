"""Image files whose one colour says which file they are."""

import io
import zipfile

from PIL import Image


def encoded(image, kind="PNG", **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def photo(number, size=(4, 4)):
    return encoded(Image.new("RGB", size, (number % 256, number // 256, 9)))


def write(root, files):
    """`files` maps a name to the number of a photo, or to text or bytes."""
    for name, content in files.items():
        content = photo(content) if isinstance(content, int) else content
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def zipped(folder, path, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder))
    return path


def numbers(images):
    return [int(red) + 256 * int(green) for red, green, _ in images[:, 0, 0]]


def contents(data):
    """For each split that has rows, each photo's class or None."""
    found = {}
    for split in ("train", "val", "test"):
        x, y = getattr(data, f"x_{split}"), getattr(data, f"y_{split}")
        names = [data.class_names[label] for label in y] or [None] * len(x)
        if len(x):
            found[split] = dict(zip(numbers(x), names, strict=True))
    return found
