"""The commands of docs/guide/own-images.md work as they are printed."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from pictures import convnet, read_csv

PAGE = Path(__file__).parents[2] / "docs/guide/own-images.md"


def test_from_photos_to_a_model(photo_project, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    pytest.importorskip("onnx")
    monkeypatch.chdir(tmp_path)
    for name, source in ("cat", "class0"), ("dog", "class1"):
        shutil.copytree(photo_project.folder / "photos" / source, f"photos/{name}")
    Path("photos/cat/1.jpg").rename("photos/cat/001.jpg")
    shutil.copytree("photos", "new-photos")
    text = PAGE.read_text("utf-8")
    for block in re.findall("```sh\n(.*?)```", text, re.DOTALL):
        program, *words = shlex.split(block.replace("\\\n", ""))
        words = [next(Path("tmp").iterdir()) if word == "RUN" else word for word in words]
        assert program == "convnet" and convnet(*words) == 0, block
    header, *rows = read_csv(Path("predictions.csv").read_text("utf-8"))
    assert ",".join(header) in text and len(rows) == 31
    assert sum(row[1] == Path(row[0]).parent.name for row in rows) > 20
    assert all(
        Path(name).stat().st_size for name in ("report.html", "all.html", "metrics.json", "photos.onnx")
    )
