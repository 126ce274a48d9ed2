"""Runs notebooks afresh and stores their outputs: `python notebooks/refresh.py [NOTEBOOK ...]`."""

import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parent


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, record_timing=False)
    client.execute(cwd=str(path.parent))
    for cell in notebook.cells:
        if cell.cell_type == "code" and "sliders(" in cell.source:
            cell.outputs = []  # a slider needs a running notebook
    notebook.metadata.pop("widgets", None)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    every = [*FOLDER.glob("*.ipynb"), *FOLDER.glob("solutions/*.ipynb")]
    for path in [Path(name) for name in sys.argv[1:]] or sorted(every):
        start = time.perf_counter()
        refresh(path)
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)
