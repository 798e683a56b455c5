"""A wheel, and an install from git with no Node, each give a working dashboard outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CHECK = """
import sys, qwidget
assert qwidget.__file__.startswith(sys.argv[1]), qwidget.__file__
dashboard = qwidget.demo().widget()
dashboard.wait()
assert "application/vnd.jupyter.widget-view+json" in str(dashboard._repr_mimebundle_())
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_works(source, tmp_path):
    tools, site = tmp_path / "tools", tmp_path / "site"
    tools.mkdir()
    (tools / "git").symlink_to(shutil.which("git"))
    without_node = os.environ | {"PATH": str(tools)}
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":  # by way of the source archive, which must be complete too
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT, env=without_node)
        requirement = next(tmp_path.glob("*.whl"))
    options = ["--no-deps", "--no-build-isolation", "--no-cache-dir", "--target", site]
    run(sys.executable, "-m", "pip", "install", *options, requirement, env=without_node)

    def bundle(root):
        return sorted(path.name for path in (root / "qwidget/widgets/static").iterdir())

    assert bundle(site) == bundle(ROOT)
    run(sys.executable, "-c", CHECK, site, cwd=tmp_path, env=without_node | {"PYTHONPATH": str(site)})
