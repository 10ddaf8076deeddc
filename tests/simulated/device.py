"""A simulated accelerator, `sim:0`, that holds real values and keeps CUDA's rules. Needs torch 2.13.

It refuses to mix its tensors with the CPU's and has no `.numpy()`. It counts kernels, waits for the device,
bytes moved and memory. It says nothing about time, and it is no proof that code runs on CUDA. Importing it changes
what torch takes for its accelerator, so it belongs in a process of its own.

    with Device() as device:
        scores = scores.to(DEVICE)
        device.clear()
        evaluator.update(scores, target)
        print(device.kernels.total(), device.waits, device.bytes_to_host, device.peak_growth)
"""

import collections
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
DEVICE = torch.device("sim", 0)

# On CUDA these read a value, or the size of their result, before they return.
WAITING = {
    "_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "bincount",
    "_unique2", "unique_consecutive", "unique_dim",
}  # fmt: skip
# CUDA has no deterministic kernel for these, nor for a cumulative sum of floats.
NOT_DETERMINISTIC = {"kthvalue", "median", "histc", "bincount", "put_", "scatter_reduce", "scatter_reduce_"}
FREE = ("empty", "new_empty", "_unsafe_view", "detach")


class Counters:
    def __init__(self):
        self.allocated, self._storages = 0, set()
        # Given the size of an allocation, whether it fails.
        self.is_out_of_memory = lambda size: False
        # No float64, and no `index_add_` of int64, as on MPS before torch 2.9.
        self.acts_as_mps = False
        # If True, a copy to the host that does not block holds zeros until `catch_up` or the next wait.
        self.lags = False
        self.unfinished_copies = []
        self.clear()

    def clear(self):
        self.kernels = collections.Counter()
        self.waits = self.bytes_to_host = self.bytes_to_device = 0
        self._start = self._peak = self.allocated

    @property
    def peak_growth(self):
        """The most bytes held since `clear`, beyond those held then."""
        return self._peak - self._start

    def catch_up(self):
        """The device finishes all its work."""
        for target, source in self.unfinished_copies:
            with torch.inference_mode(target.is_inference()):
                target.copy_(source)
        self.unfinished_copies = []

    def wait(self):
        self.waits += 1
        self.catch_up()

    def allocate(self, storage):
        if storage._cdata not in self._storages:
            if storage.nbytes() and self.is_out_of_memory(storage.nbytes()):
                raise torch.OutOfMemoryError("sim out of memory")
            self._storages.add(storage._cdata)
            self.allocated += storage.nbytes()
            self.borrow(0)
            weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())

    def borrow(self, size):
        self._peak = max(self._peak, self.allocated + size)

    def _free(self, key, size):
        self._storages.discard(key)
        self.allocated -= size


COUNTERS = Counters()


class Event:
    def record(self, stream):
        self._queue = COUNTERS.unfinished_copies

    def query(self):
        return not self._queue or self._queue is not COUNTERS.unfinished_copies

    def synchronize(self):
        COUNTERS.wait()


torch.sim.Event = Event
torch.sim.current_stream = lambda device=None: None


class SimTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        if COUNTERS.acts_as_mps and host.dtype == torch.float64:
            raise TypeError("Cannot convert to float64, as the device doesn't support it")
        with torch.inference_mode(host.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls,
                host.shape,
                strides=host.stride(),
                storage_offset=host.storage_offset(),
                dtype=host.dtype,
                device=DEVICE,
            )
        tensor.host = host
        COUNTERS.allocate(host.untyped_storage())
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})

    def as_subclass(self, cls):
        """A real device's plain tensors are of the class `torch.Tensor`."""
        return self if type(self) is SimTensor else SimTensor(self.host)

    def numpy(self):
        raise TypeError("can't convert sim:0 device type tensor to numpy. Use Tensor.cpu() first.")

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"SimTensor({self.host})"

    def __reduce_ex__(self, protocol):
        return SimTensor, (self.host,)

    def __deepcopy__(self, memo):
        return self.clone()


class Device(TorchDispatchMode):
    def __enter__(self):
        super().__enter__()
        return COUNTERS

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        device = kwargs.get("device") or next((arg for arg in args if isinstance(arg, torch.device)), None)
        if any(issubclass(kind, SimTensor) for kind in types) or (device is not None and device.type == "sim"):
            return _run(func, args, kwargs)
        return func(*args, **kwargs)


def _run(func, args, kwargs):
    name = func.overloadpacket.__name__
    if name not in WAITING and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
        with Device():
            return func.decompose(*args, **kwargs)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    device = kwargs.get("device")
    to_host = (device is not None and device.type == "cpu") or (name == "copy_" and not isinstance(args[0], SimTensor))
    if name in ("_to_copy", "copy_") and (to_host or not isinstance(tensors[-1], SimTensor)):
        if not (kwargs.get("non_blocking") or (len(args) > 2 and args[2])):
            COUNTERS.wait()
        COUNTERS.bytes_to_host += tensors[-1].nbytes * to_host
        COUNTERS.bytes_to_device += tensors[-1].nbytes * (not to_host)
    else:
        _count_kernel(func, name, tensors)
    wrappers = {id(tensor.host): tensor for tensor in tensors if isinstance(tensor, SimTensor)}
    args, kwargs = tree_map(lambda leaf: leaf.host if isinstance(leaf, SimTensor) else leaf, (args, kwargs))
    result = func(*args, **(kwargs if device is None else {**kwargs, "device": torch.device("cpu")}))
    if to_host and COUNTERS.lags and kwargs.get("non_blocking"):
        COUNTERS.unfinished_copies.append((result, result.clone()))
        result.zero_()

    def wrap(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return wrappers[id(leaf)] if id(leaf) in wrappers else SimTensor(leaf)

    return result if to_host else tree_map(wrap, result)


def _count_kernel(func, name, tensors):
    indexing = name in ("index", "index_put_")
    mixed = any(not isinstance(tensor, SimTensor) and tensor.ndim for tensor in (tensors[:1] if indexing else tensors))
    if mixed or (func._schema.is_mutable and not isinstance(tensors[0], SimTensor)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found sim:0 and cpu ({name})")
    if COUNTERS.acts_as_mps and name == "index_add_" and tensors[0].dtype == torch.int64:
        raise RuntimeError("index_add(): Expected non int64 dtype for source")
    if torch.are_deterministic_algorithms_enabled() and (
        name in NOT_DETERMINISTIC or (name.startswith("cumsum") and tensors[0].is_floating_point())
    ):
        raise RuntimeError(f"{name} does not have a deterministic implementation")
    if not func.is_view and not name.startswith(FREE):
        COUNTERS.kernels[name] += 1
    if name in WAITING or (name == "index" and any(index.dtype == torch.bool for index in tensors[1:])):
        COUNTERS.wait()
    if name == "sum" and tensors[0].dtype == torch.bool:  # torch first copies the mask to int64.
        COUNTERS.borrow(8 * tensors[0].numel())
