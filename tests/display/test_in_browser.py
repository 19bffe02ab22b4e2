"""The panel in real JupyterLab, and the report on a phone. Set REPLAY_SCREENSHOTS to a folder to keep pictures."""

import importlib.util
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from manual_zoo import bursty, charging, usual

import replay
from replay.testing import ManualTimer

sync_api = pytest.importorskip("playwright.sync_api", reason="playwright is missing: install the browser extra")

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE_MS = 60_000
CELL = """\
import replay

sim = replay.AutoTuningSimulation(speed=10, start="2024-03-01 09:30")
quotes, trades = replay.sample_market()
quotes, trades = sim.add_table(quotes, name="quotes"), sim.add_table(trades, name="trades")
sim.watch(quotes.aj(trades, "Sym,Timestamp", "Price,Size").reverse())"""

pytestmark = [
    pytest.mark.skipif(CHROMIUM is None, reason="there is no Chromium on PATH"),
    pytest.mark.skipif(
        importlib.util.find_spec("jupyterlab") is None,
        reason="JupyterLab is missing: install the browser extra",
    ),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def lab(folder):
    """The address of a notebook, with `{}` for its name."""
    themes = folder / "settings/@jupyterlab/apputils-extension/themes.jupyterlab-settings"
    themes.parent.mkdir(parents=True)
    themes.write_text('{"adaptive-theme": true}')
    folders = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    environment = os.environ | {name: str(folder / inner) for name, inner in folders.items()}
    environment["JUPYTER_TOKEN"] = token = secrets.token_hex()
    options = [
        "--ip=127.0.0.1",
        "--port=0",
        "--no-browser",
        "--allow-root",
        # These three would reach for the internet.
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    log = folder / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + PATIENCE_MS / 1000
        while not (address := re.search(r"http://127\.0\.0\.1:[1-9]\d*/lab", log.read_text())):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield f"{address[0]}/workspaces/{{0}}/tree/{{0}}.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait(30)


@pytest.fixture
def page():
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1280, "height": 1000})
        page.set_default_timeout(PATIENCE_MS)
        sync_api.expect.set_options(timeout=PATIENCE_MS)
        yield page
        browser.close()


@pytest.fixture
def open_notebook(page, lab, folder):
    def opened(name, *sources):
        if sources:
            notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
            notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
            nbformat.write(notebook, folder / f"{name}.ipynb")
        page.goto(lab.format(name))
        page.get_by_text("| Idle").wait_for()

    return opened


def run_cell(page, number):
    """Run a cell, and return its outputs."""
    cell = page.locator(".jp-Notebook .jp-CodeCell").nth(number)
    cell.locator(".cm-content").click()
    page.keyboard.press("Control+Enter")
    return cell.locator(".jp-OutputArea-output")


def photograph(page, part, name, themes=("light",)):
    for theme in themes if os.environ.get("REPLAY_SCREENSHOTS") else ():
        page.emulate_media(color_scheme=theme)
        sync_api.expect(page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme.title()}")
        page.wait_for_selector("#jupyterlab-splash", state="detached")
        part.screenshot(path=Path(os.environ["REPLAY_SCREENSHOTS"]) / f"{name}-{theme}.png")


def test_rows_tick_pause_stops_the_clock_and_resume_finishes_the_run(page, open_notebook):
    expect = sync_api.expect
    open_notebook("watch", CELL)
    outputs = run_cell(page, 0)
    panel = outputs.first
    state, clock = (panel.locator(f'[data-figure="{name}"] b') for name in ("State", "Data time"))
    newest_row = panel.locator("table").last.locator("tr").nth(1)

    expect(clock).to_contain_text("2024-03-01 09:3")
    expect(state).to_have_text("running")
    expect(outputs.get_by_text("Data time").locator("visible=true")).to_have_count(1)
    for _ in range(3):
        expect(newest_row).not_to_have_text(newest_row.text_content())
    photograph(page, panel, "panel", ("dark", "light"))

    panel.get_by_role("button", name="Pause").click()
    expect(state).to_have_text("paused")
    paused_at = clock.text_content()
    page.wait_for_timeout(1000)  # ten seconds of data, and four redraws, if it were running
    assert clock.text_content() == paused_at

    panel.get_by_role("button", name="Step").click()
    expect(clock).not_to_have_text(paused_at)
    expect(state).to_have_text("paused")

    panel.get_by_role("combobox").select_option(label="As fast as possible")
    panel.get_by_role("button", name="Resume").click()
    expect(state).to_have_text("complete")
    assert re.search(r"([\d,]{7}) of \1 rows", panel.text_content())
    expect(panel.get_by_role("button")).to_have_count(0)


def test_running_the_cell_again_stops_the_old_run_which_leaves_the_file_alone(page, open_notebook, folder):
    expect = sync_api.expect
    # The subscriber holds the simulation, so the collector would never find it.
    cell = CELL.replace("sim.watch(", 'quotes.write_csv("out.csv").subscribe(lambda _, sim=sim: sim)\nsim.watch(')
    open_notebook(
        "again",
        cell,
        "sim.set_speed(None).wait()\n"
        "live = len(quotes.where(\"Timestamp >= '09:30'\"))\n"
        "print('beside', sim.summary().ran_beside_another, 'whole', len(open('out.csv').readlines()) == live + 1)",
    )
    (folder / "out.csv").write_text("earlier")
    outputs = run_cell(page, 0)
    expect(outputs.locator('[data-figure="Data time"] b')).to_contain_text("09:3")
    run_cell(page, 0)
    expect(outputs.filter(has_text="the cell that watched it was run again")).to_have_count(1)
    expect(outputs.locator('[data-figure="State"] b')).to_have_text("running")
    assert (folder / "out.csv").read_text() == "earlier"
    photograph(page, page, "again")
    expect(run_cell(page, 1)).to_contain_text("beside False whole True")


def test_an_error_during_step_is_shown_with_its_line_and_survives_reopening(page, open_notebook, folder):
    expect = sync_api.expect
    subscriber = "fuse = []\ndef check(batch):\n    if fuse:\n        raise fuse.pop()\nquotes.subscribe(check)\n"
    cell = CELL.replace("sim.watch(", f"{subscriber}sim.watch(").replace(".reverse())", ", rows=1)")
    open_notebook(
        "step",
        cell,
        "fuse.append(ValueError('bad <b>tick</b>')); print('armed')",
        "try: sim.wait()\nexcept ValueError as error: print('raised', error)",
    )
    panel = run_cell(page, 0).first
    state = panel.locator('[data-figure="State"] b')
    expect(panel.locator('[data-figure="Data time"] b')).to_contain_text("09:3")
    panel.get_by_role("button", name="Pause").click()
    expect(state).to_have_text("paused")
    armed = run_cell(page, 1)
    expect(armed).to_have_text("armed")
    panel.get_by_role("button", name="Step").click()
    expect(state).to_have_text("failed")
    expect(panel).to_contain_text("ValueError: bad <b>tick</b>")
    expect(panel).to_contain_text("Raised at Cell In[1], line 9: raise fuse.pop()")
    expect(panel).not_to_contain_text("ipykernel_")
    expect(run_cell(page, 2)).to_contain_text("raised bad <b>tick</b>")
    expect(page.get_by_text("Traceback")).to_have_count(0)
    photograph(page, page, "step")

    page.keyboard.press("Control+s")
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while "raised bad" not in (saved := (folder / "step.ipynb").read_text()) or not saved.endswith("}\n"):
        assert time.monotonic() < deadline
        page.wait_for_timeout(100)

    panel.get_by_role("button", name="Resume").click()
    expect(state).to_have_text("running")
    panel.get_by_role("combobox").select_option(label="As fast as possible")
    expect(state).to_have_text("complete")

    (folder / "copy.ipynb").write_text(saved)
    open_notebook("copy")
    expect(page.locator('[data-saved-figure="State"] b')).to_have_text("failed")
    expect(page.locator('[data-saved-figure="State"] b')).to_be_visible()
    expect(page.get_by_text("model not found").or_(page.get_by_text("Loading widget"))).to_be_hidden()
    photograph(page, page, "reopened")


@pytest.mark.parametrize("kind", ["verdict", "run"])
def test_a_phone_shows_both_answers_on_its_first_screen(page, tmp_path, kind):
    timer, path = ManualTimer(), tmp_path / "report.html"
    query = charging(bursty(60), usual, timer)
    if kind == "verdict":
        replay.capacity(query, timer=timer).report(path)
    else:
        query(sim := replay.AutoTuningSimulation(timer=timer, speed=1))
        sim.run().report(path)
    page.set_viewport_size({"width": 390, "height": 664})
    page.goto(path.as_uri())
    for answer in ("× the recorded volume.", "The slowest step"):
        box = page.get_by_text(answer).first.bounding_box()
        assert box["y"] + box["height"] < 664
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    # The charts' smallest text is 8.3 points, at 170 pixels to the inch.
    scales = page.evaluate("[...document.images].map(image => image.width / image.naturalWidth)")
    assert min(scales) * 8.3 * 170 / 72 > 8.5
    if folder := os.environ.get("REPLAY_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"report-{kind}.png"), full_page=True)
