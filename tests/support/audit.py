"""Finds, on the CPU, the operations that would make the host wait for a GPU."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from cellsmith.core.loop import DeviceLoop

# Their result or its shape is needed on the host, or (lift_fresh) they copy Python data to the device.
WAITING = {
    "_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "argwhere", "masked_select",
    "masked_scatter", "masked_scatter_", "bincount", "histc", "_unique", "_unique2", "unique_dim",
    "unique_consecutive", "lift_fresh", "_linalg_check_errors", "linalg_matrix_exp", "_linalg_eigh",
    "linalg_eig", "_linalg_svd", "linalg_lstsq", "linalg_pinv", "one_hot", "segment_reduce",
}  # fmt: skip
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
HOST_METHODS = {"numpy", "tolist", "cpu", "item"}
HOST_METHODS |= {"__array__", "__bool__", "__int__", "__float__", "__index__"}


class HostWait(AssertionError):
    pass


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        masked = name in INDEXING and any(i is not None and i.dtype == torch.bool for i in args[1])
        unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
        if name in WAITING or masked or unsized:
            raise HostWait(f"{func} makes the host wait")
        return func(*args, **kwargs)


class _Methods(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        copied = name in ("as_tensor", "asarray") and not isinstance(args[0], torch.Tensor)
        if name in HOST_METHODS or copied:
            raise HostWait(f"{name} makes the host wait")
        return func(*args, **(kwargs or {}))


@contextmanager
def no_host_wait():
    with _Methods(), _Operations():
        yield


@contextmanager
def audit_steps():
    """Audit every step of every device loop in the block. Yield a list that grows by one for each."""
    steps, plain = [], DeviceLoop.__init__

    def audited(loop, step, *watched, **options):
        def checked():
            with no_host_wait():
                steps.append(step())

        plain(loop, checked, *watched, **options)

    with mock.patch.object(DeviceLoop, "__init__", audited):
        yield steps
