"""A real Jupyter server on loopback, its three front ends in Chromium, and a line to each page's kernel."""

import ast
import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from jupyter_client import BlockingKernelClient
from playwright.sync_api import expect, sync_playwright

TIMEOUT = 180  # Seconds. Every wait is on a condition, so this is only reached by a test that fails.
REPOSITORY = Path(__file__).parents[2]
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/apputils-extension/themes": {"adaptive-theme": True},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}
PATHS = {"lab": "lab/workspaces/{name}/tree/{name}.ipynb", "notebook": "notebooks/{name}.ipynb"}
PATHS["voila"] = "voila/render/{name}.ipynb"


def until(condition, what="the condition"):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out waiting for {what}"
        time.sleep(0.05)
    return value


@contextmanager
def chromium():
    """The Chromium that QWIDGET_CHROMIUM names, or the one on PATH, or else Playwright's own."""
    names = ("chromium", "chromium-browser", "google-chrome")
    path = os.environ.get("QWIDGET_CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    expect.set_options(timeout=TIMEOUT * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        try:
            yield browser
        finally:
            browser.close()


class Kernel:
    """A second client of a page's kernel, to act and assert in Python without typing into cells."""

    def __init__(self, connection_file):
        self._client = BlockingKernelClient(connection_file=str(connection_file))
        self._client.load_connection_file()
        self._client.start_channels(iopub=False, stdin=False, hb=False, control=False)

    def run(self, code="", **expressions):
        reply = self._client.execute(code, silent=True, user_expressions=expressions, reply=True, timeout=TIMEOUT)
        for result in (reply["content"], *reply["content"].get("user_expressions", {}).values()):
            assert result["status"] == "ok", "\n".join(result.get("traceback", [result["status"]]))
        return reply["content"]["user_expressions"]

    def value(self, expression):
        """The value of an expression whose repr is a literal."""
        text = self.run(value=f"repr({expression})")["value"]["data"]["text/plain"]
        return ast.literal_eval(ast.literal_eval(text))

    def until(self, expression):
        return until(lambda: self.value(expression), expression)

    def close(self):
        self._client.stop_channels()


class Tab:
    """One open notebook: its `page`, its `kernel`, and the `errors` that its scripts threw."""

    def __init__(self, server, page, name):
        self.page, self.errors, self.kernel = page, [], None
        self.file = server.folder / "notebooks" / f"{name}.ipynb"
        self.server = server
        page.on("pageerror", self._note_error)
        page.on("console", lambda message: "<rect>" in message.text and self.errors.append(message.text))

    def start(self, url, has_cells):
        before = self._kernel_ids()
        self.page.goto(url)
        (self._kernel_id,) = until(lambda: self._kernel_ids() - before, "a kernel")
        if has_cells:
            self.wait_for_notebook()
            self.run_all()
        runtime = self.server.folder / "JUPYTER_RUNTIME_DIR"
        self.kernel = Kernel(until(lambda: next(runtime.glob(f"kernel-{self._kernel_id}.json"), None)))

    def stop(self):
        if self.kernel:
            self.kernel.close()
            self.server.api(self.page, f"kernels/{self._kernel_id}", "DELETE")
            self.kernel = None

    def wait_for_notebook(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.connectionStatus === 'connected'")
        self.page.evaluate(f"async () => {{ await jupyterapp.restored; await {kernel}.info; }}")

    def command(self, name):
        """Run a JupyterLab command to its end."""
        self.page.evaluate("async (name) => { await jupyterapp.commands.execute(name); }", name)

    def run_all(self):
        self.command("notebook:run-all-cells")

    def run_cell(self, index, source=None):
        script = """([index, source]) => {
            const notebook = jupyterapp.shell.currentWidget.content;
            notebook.deselectAll();
            notebook.activeCellIndex = index;
            if (source !== null) notebook.activeCell.model.sharedModel.setSource(source);
        }"""
        self.page.evaluate(script, [index, source])
        self.command("notebook:run-cell")

    def _kernel_ids(self):
        response = self.server.api(self.page, "kernels")  # Notebook 6 can answer with an error while one starts
        return {kernel["id"] for kernel in response.json()} if response.ok else set()

    def _note_error(self, error):
        """Keep the errors of our scripts, which load from blobs, and of bqplot. Jupyter has a few of its own."""
        if "blob:" in (error.stack or "") or "bqplot" in (error.stack or ""):
            self.errors.append(error.stack)


class Server:
    """Use it in a `with` block. It keeps its notebooks, settings and log in `folder`."""

    command = (
        *(sys.executable, "-m", "jupyterlab", "--port=0", "--expose-app-in-browser"),
        *("--JupyterNotebookApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly"),
    )
    tab_type = Tab

    def __init__(self, folder, browser):
        self.folder, self._browser = Path(folder), browser
        self._token = secrets.token_hex()
        self._names = (f"analysis{number or ''}" for number in itertools.count())

    def __enter__(self):
        for plugin, values in SETTINGS.items():
            file = self.folder / "settings" / f"{plugin}.jupyterlab-settings"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(values))
        (self.folder / "notebooks").mkdir(exist_ok=True)
        folders = ["JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"]
        environment = {
            **os.environ,
            **{name: str(self.folder / name) for name in [*folders, "JUPYTERLAB_WORKSPACES_DIR"]},
            "JUPYTERLAB_SETTINGS_DIR": str(self.folder / "settings"),
            "JUPYTER_TOKEN": self._token,
            "PYTHONPATH": str(REPOSITORY),
            "OMP_NUM_THREADS": "1",
        }
        with open(self.folder / "server.log", "w") as log:
            self._process = subprocess.Popen(
                [*self.command, "--no-browser", "--allow-root", "--ip=127.0.0.1"],
                cwd=self.folder / "notebooks",
                env=environment,
                stdout=log,
                stderr=log,
            )
        try:
            self.url = until(self._address, "the Jupyter server")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.wait(TIMEOUT)

    def _address(self):
        assert self._process.poll() is None, (self.folder / "server.log").read_text()
        for file in (self.folder / "JUPYTER_RUNTIME_DIR").glob("??server-*.json"):
            if (text := file.read_text()).rstrip().endswith("}"):
                return json.loads(text)["url"]
        return None

    @contextmanager
    def open(self, front_end, *cells, width=1400, height=1200, query="", **options):
        """A new notebook of these cells, open in "lab", "notebook" or "voila" and run."""
        name = next(self._names)
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(notebook, self.folder / "notebooks" / f"{name}.ipynb")
        context = self._browser.new_context(viewport={"width": width, "height": height}, **options)
        context.set_default_timeout(TIMEOUT * 1000)
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        tab = self.tab_type(self, context.new_page(), name)
        try:
            tab.start(
                f"{self.url}{PATHS[front_end].format(name=name)}?token={self._token}{query}", front_end != "voila"
            )
            yield tab
        finally:
            tab.stop()
            context.close()

    def api(self, page, path, method="GET"):
        headers = {"Authorization": f"token {self._token}"}
        return page.request.fetch(f"{self.url}api/{path}", method=method, headers=headers)
