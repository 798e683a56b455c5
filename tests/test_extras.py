"""Optional packages are loaded with their telemetry off."""

import importlib.util
import os
import subprocess
import sys

SCRIPT = """
import os, sys, types
package = sys.modules["qwidget"] = types.ModuleType("qwidget")  # spares the import of torch
package.__path__ = [sys.argv[1]]
from qwidget.extras import require_extra
require_extra(sys.argv[2])
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
if sys.argv[2] == "openvino":
    assert sys.modules["openvino.tools.ovc"].telemetry.__module__.endswith("telemetry_stub")
assert "openvino_telemetry" not in sys.modules
"""


def test_the_runtimes_start_without_telemetry_and_leave_no_identifier(tmp_path, request):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('its telemetry was loaded')")
    (home := tmp_path / "home").mkdir()
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_"))}
    extra = "openvino" if importlib.util.find_spec("openvino") else "onnx"
    command = [sys.executable, "-c", SCRIPT, str(request.config.rootpath / "qwidget"), extra]
    subprocess.run(command, env=inherited | {"HOME": str(home), "PYTHONPATH": str(tmp_path)}, check=True)
    assert not list(home.iterdir())
