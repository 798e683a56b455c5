"""Classic Notebook 6 on Colab's widget libraries, from the environment that `make colab` lays over this one."""

import sys
from pathlib import Path

from tests.browser.jupyter import Server, Tab

PYTHON = Path(sys.prefix) / "colab" / "bin" / "python"


class ClassicTab(Tab):
    def wait_for_notebook(self):
        self.page.wait_for_function("window.Jupyter?.notebook?.kernel?.info_reply.status === 'ok'")
        self.page.wait_for_function("Boolean(Jupyter.notebook.kernel.widget_manager)")

    def run_all(self):
        self.page.evaluate("Jupyter.notebook.execute_all_cells()")


class ClassicServer(Server):
    command = (PYTHON, "-m", "notebook", "--port=18888")  # or the next free port; it cannot be given 0
    tab_type = ClassicTab
