"""Working through a large tensor piece by piece, so that the temporaries stay small."""

from torch import Tensor

_ON_CPU = 1 << 17  # elements; so many stay in the cache over several passes
_ON_ACCELERATOR = 1 << 23  # so many keep it busy for longer than a launch takes


def chunk_size(x: Tensor, on_cpu: int = _ON_CPU) -> int:
    """In elements."""
    return on_cpu if x.is_cpu else _ON_ACCELERATOR


def row_chunks(rows: Tensor) -> tuple[Tensor, ...]:
    """A matrix in runs of whole rows."""
    return rows.split(max(chunk_size(rows) // max(rows.shape[1], 1), 1))


def with_float64(x: Tensor) -> Tensor:
    """The tensor, on a device that has float64. MPS has none."""
    return x.cpu() if x.is_mps else x
