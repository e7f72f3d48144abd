"""Tests that run the tutorial notebook in a real kernel, with a tiny model."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "examples" / "tutorial.ipynb"


def test_notebook_displays_its_table_and_learning_curve(model_path, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("PLOTLY_RENDERER", "plotly_mimetype")
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    [parameters_cell] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    parameters_cell.source = f"MODEL = {model_path()!r}\nSTEPS, PROMPTS, GROUP, TOKENS, HELD_OUT = 2, 2, 4, 8, 4"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    displayed_outputs = [
        output.data for cell in notebook.cells for output in cell.get("outputs", ()) if "data" in output
    ]
    assert any(
        all(name in data.get("text/html", "") for name in ("DAPO", "GPG", "PPO", "PRIME")) for data in displayed_outputs
    )
    assert len(displayed_outputs[-1]["application/vnd.plotly.v1+json"]["data"]) == 3
