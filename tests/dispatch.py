"""Counting what would be costly on an accelerator, on any machine."""

import weakref
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_WAITS = {"_local_scalar_dense", "equal", "is_nonzero", "nonzero"}


class _Transfers(TorchFunctionMode):
    """On a CPU these reach no kernel."""

    def __init__(self, work):
        super().__init__()
        self.work = work

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.work.waits += func in (torch.Tensor.tolist, torch.Tensor.numpy)
        return func(*args, **(kwargs or {}))


class Work(TorchDispatchMode):
    """Kernels by name, waits for the host, elements uploaded from it, float64 elements made, and the peak of bytes."""

    def __init__(self):
        super().__init__()
        self.kernels = Counter()
        self.waits = self.uploaded = self.float64 = self.peak = self._held = 0
        self._storages = weakref.WeakSet()
        self._transfers = _Transfers(self)

    def __enter__(self):
        self._transfers.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._transfers.__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        self.kernels[name] += 1
        self.waits += name in _WAITS
        if name == "lift_fresh" and result.dim():
            self.uploaded += result.numel()
        given = {id(each.untyped_storage()) for each in _tensors((args, kwargs))}
        for tensor in _tensors(result):
            if id(storage := tensor.untyped_storage()) not in given and storage not in self._storages:
                self._storages.add(storage)
                self.float64 += tensor.numel() * (tensor.dtype == torch.float64)
                self._hold(storage.nbytes())
                weakref.finalize(storage, self._hold, -storage.nbytes())
        return result

    def _hold(self, size):
        self._held += size
        self.peak = max(self.peak, self._held)


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor) and not each.is_meta]
