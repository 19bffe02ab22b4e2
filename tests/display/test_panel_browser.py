"""The panel in real JupyterLab. Set REPLAY_SCREENSHOTS to a folder to keep a picture of each theme."""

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


@pytest.fixture
def notebook_url(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "watch.ipynb")
    themes = tmp_path / "settings/@jupyterlab/apputils-extension/themes.jupyterlab-settings"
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
    environment = os.environ | {name: str(tmp_path / folder) for name, folder in folders.items()}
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
    log = tmp_path / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            cwd=tmp_path,
            env=environment,
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + PATIENCE_MS / 1000
        while not (address := re.search(r"http://127\.0\.0\.1:[1-9]\d*/lab", log.read_text())):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield f"{address[0]}/tree/watch.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait(30)


@pytest.fixture
def page(notebook_url):
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(PATIENCE_MS)
        sync_api.expect.set_options(timeout=PATIENCE_MS)
        page.goto(notebook_url)
        yield page
        browser.close()


def photograph(page, panel, folder):
    for theme in ("dark", "light"):
        page.emulate_media(color_scheme=theme)
        sync_api.expect(page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme.title()}")
        page.wait_for_selector("#jupyterlab-splash", state="detached")
        panel.screenshot(path=Path(folder) / f"panel-{theme}.png")


def test_rows_tick_pause_stops_the_clock_and_resume_finishes_the_run(page):
    expect = sync_api.expect
    page.get_by_text("| Idle").wait_for()
    page.locator(".jp-Notebook .cm-content").first.click()
    page.keyboard.press("Control+Enter")
    panel = page.locator(".jp-OutputArea-output")
    state, clock = (panel.locator(f'[data-figure="{name}"] b') for name in ("State", "Data time"))
    newest_row = panel.locator("table").last.locator("tr").nth(1)

    expect(clock).to_contain_text("2024-03-01 09:3")
    expect(state).to_have_text("running")
    expect(panel).to_have_count(1)
    for _ in range(3):
        expect(newest_row).not_to_have_text(newest_row.text_content())
    if folder := os.environ.get("REPLAY_SCREENSHOTS"):
        photograph(page, panel, folder)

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
    expect(panel).to_contain_text("1,000,000 of 1,000,000 rows")
    expect(panel.get_by_role("button", name="Resume")).to_be_disabled()
