import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def executed(notebook, folder, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in ("REPLAY_DATA", "MPLBACKEND")}
    environment |= {"IPYTHONDIR": str(folder), **variables}
    for cell in notebook.cells:  # a rough verdict runs the same code
        cell.source = re.sub(r'time_limit="\d+s"', 'time_limit="6s"', cell.source)
    return NotebookClient(notebook, timeout=300).execute(cwd=str(folder), env=environment)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def pictures(notebook):
    """The number in each cell."""
    return [sum("image/png" in output.get("data", {}) for output in cell.get("outputs", [])) for cell in notebook.cells]


@pytest.mark.slow
@each_notebook
def test_it_runs_cleanly_and_draws_the_plots_that_are_stored(path, tmp_path):
    stored = pictures(nbformat.read(path, 4))
    notebook = executed(nbformat.read(path, 4), tmp_path)
    assert pictures(notebook) == stored
    assert max(stored) == 1
    assert [output.text for output in outputs(notebook) if "Warning" in output.get("text", "")] == []


@each_notebook
def test_it_is_stored_with_outputs_that_name_no_local_path(path):
    notebook = nbformat.read(path, 4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    for output in outputs(notebook):
        assert output.output_type != "error"
        output.get("data", {}).pop("image/png", None)
        assert not re.search(r"/(tmp|home|root|Users|work)/|site-packages", str(output))


def test_the_join_of_real_quotes_and_trades(shared_data, tmp_path):
    notebook = nbformat.read(NOTEBOOKS[0], 4)
    shown = str(outputs(executed(notebook, tmp_path, REPLAY_DATA=str(shared_data / "us-equities"))))
    assert "reverse(): 5,690,227 rows" in shown
    assert sum(pictures(notebook)) == 1


def test_a_notebook_gets_a_progress_bar_and_shows_each_figure_and_panel_once(tmp_path):
    cells = [
        "import replay\nsim = replay.AutoTuningSimulation()\nsim.add_table(replay.sample_market(100, 0)[0]);",
        "sim.run();",
        "sim.plot()",
        "import matplotlib.pyplot as plt\nplt.close(plt.figure())\nsim.plot()",
        "replay.plot.ratio(sim.statistics)",
        "sim.watch()",
        "panel = sim.watch()",
        "panel",
    ]
    notebook = executed(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), tmp_path)
    assert "100%|" in "".join(output.text for output in notebook.cells[1].outputs if output.name == "stdout")
    assert pictures(notebook)[2:5] == [1, 1, 1]
    for cell in notebook.cells[5:]:
        [page] = [output.data["text/html"] for output in cell.outputs if "text/html" in output.data]
        assert ">complete<" in page
        assert not any("application/vnd.jupyter.widget-view+json" in output.data for output in cell.outputs)
