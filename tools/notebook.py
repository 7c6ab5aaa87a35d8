"""Bring lessons/tour.ipynb up to date: copy the lessons into it, run it, and keep its curves.

    python tools/notebook.py

The notebook carries its lessons so that it runs outside a clone. Films are too large to keep.
"""

import os
from pathlib import Path
from typing import Any

import nbclient
import nbformat

LESSONS = Path(__file__).resolve().parents[1] / "lessons"
NOTEBOOK = LESSONS / "tour.ipynb"
MAGIC = "%%writefile {folder}/"


def copy_lessons(notebook: Any) -> None:
    for cell in notebook.cells:
        if cell.source.startswith(MAGIC):
            name = cell.source.splitlines()[0].removeprefix(MAGIC)
            cell.source = f"{MAGIC}{name}\n{(LESSONS / name).read_text('utf-8').rstrip()}"


def keep_results(notebook: Any) -> None:
    """Drop the films, the messages of setting up, and the highlighted HTML of each listing."""
    for cell in notebook.cells:
        if cell.cell_type == "code":
            shown = [] if cell.source.startswith("%") else cell.outputs
            cell.outputs = [x for x in shown if "image/gif" not in x.get("data", {})]
            for output in cell.outputs:
                for kind in "text/html", "text/latex":
                    output.get("data", {}).pop(kind, None)


def main() -> None:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    notebook = nbformat.read(NOTEBOOK, 4)
    copy_lessons(notebook)
    nbclient.NotebookClient(notebook, record_timing=False).execute()
    keep_results(notebook)
    nbformat.write(notebook, NOTEBOOK)


if __name__ == "__main__":
    main()
