"""Batches for an ONNX model from `.npz` files, as the command line takes them."""

from pathlib import Path

import numpy as np

from qwidget.errors import QwidgetError


def read_feeds(path: Path) -> list[dict[str, np.ndarray]]:
    """One batch from a file, or one from each file of a folder, in the order of their names."""
    if not path.is_dir():
        return [_read(path)]
    files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".npz" and not file.name.startswith("."))
    if not files:
        raise QwidgetError(f"There is no .npz file in {path}. Save each batch with numpy.savez(file, **feeds).")
    return list(map(_read, files))


def _read(file: Path) -> dict[str, np.ndarray]:
    try:
        with np.lib.npyio.NpzFile(file.open("rb"), own_fid=True, allow_pickle=False) as arrays:
            return dict(arrays)
    except OSError as error:
        raise QwidgetError(f"Could not read {file}: {error.strerror or error}. Check the path.") from error
    except Exception as error:
        problem = (
            "holds Python objects, which are never unpickled" if "pickle" in str(error) else "is no sound .npz file"
        )
        raise QwidgetError(f"{file} {problem}. Save arrays of numbers with numpy.savez(file, **feeds).") from error
