"""A pretend GPU, so that the `cuda` branches run anywhere.

Its tensors lie in host memory and its kernels are the CPU's, but it keeps CUDA's rules. Tensors of the card
and the host do not mix. A capture runs nothing and may not wait, and a replay has the same arguments.
"""

import gc
import time
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from cellsmith.core import device, trust
from cellsmith.core.kernels import launch as kernel

from .audit import WAITING

NAME = "pretend card"
CUDA = torch.device("cuda", 0)
PLACE = {"device": CUDA, "is_cuda": True, "is_cpu": False}
UPLOADS = ("tensor", "as_tensor", "asarray", "new_tensor")


@contextmanager
def _unwatched():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _on_card(tensor):
    return getattr(tensor.untyped_storage(), "on_card", False)


def _put(tensor, on_card):
    tensor.untyped_storage().on_card = on_card
    return tensor


def _is_cuda(place):
    return torch.device(place).type == "cuda"


class Card:
    """`counts` has the captures and replays, and `graphs` the names of what each graph launches."""

    def __init__(self):
        self.counts, self.graphs = Counter(), []
        self.capture = None  # the calls of the graph that is being captured
        self.destination = None  # of the tensors that the current function makes from nothing
        self.fault = None  # called with the name and arguments of each kernel that ran

    def wait(self, what):
        if self.capture is not None:
            raise RuntimeError(f"CUDA error: {what} is not permitted when stream is capturing")

    def launch(self, name, call):
        if self.capture is None:
            call()
        else:
            self.capture.append((name, call))


class _Functions(TorchFunctionMode):
    """Takes `cuda` out of calls, and tells a tensor where it is."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if function is torch.device:
            return function(*args, **kwargs)
        on_card = bool(args) and isinstance(args[0], torch.Tensor) and _on_card(args[0])
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            return PLACE[attribute] if on_card and attribute in PLACE else function(*args)
        if on_card and name in ("numpy", "__array__", "pin_memory"):
            raise TypeError(f"can't call {name} on a cuda tensor")
        if name == "pin_memory" or kwargs.pop("pin_memory", False) or (on_card and name == "tolist"):
            self.card.wait(name)
        if name == "pin_memory":
            return args[0].clone()
        if name in ("to", "cpu", "cuda"):
            return self._move(name, on_card, args, kwargs)
        return self._call(function, name, args, kwargs)

    def _move(self, name, on_card, args, kwargs):
        given = [*args[1:], *kwargs.values(), *([] if name == "to" else [name])]
        places = [item for item in given if isinstance(item, str | torch.device)]
        places += [CUDA if _on_card(item) else "cpu" for item in _tensors(given)]
        dtypes = [item for item in given if isinstance(item, torch.dtype)]
        dtypes += [item.dtype for item in _tensors(given)]
        converted = args[0].to([*dtypes, args[0].dtype][0], copy=kwargs.get("copy", False))
        if not places or _is_cuda(places[0]) == on_card:
            return converted
        self.card.wait("a copy between devices")
        with _disable_current_modes():
            return _put(converted.clone(), not on_card)

    def _call(self, function, name, args, kwargs):
        destination = any(map(_on_card, _tensors(args, kwargs)))
        asked = kwargs.get("device") is not None
        if asked:
            destination = _is_cuda(kwargs["device"])
            kwargs["device"] = "cpu"
        outer, self.card.destination = self.card.destination, (destination, asked)
        try:
            result = function(*args, **kwargs)
        finally:
            self.card.destination = outer
        if name in UPLOADS and destination and not _on_card(result):
            self.card.wait("an upload")
            with _disable_current_modes():
                return _put(result.clone(), True)
        return result


class _Operations(TorchDispatchMode):
    """Refuses mixed devices, marks what is made on the card, and records it in a capture."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            call = partial(operation, *args, **kwargs or {})
            name, inputs = operation.overloadpacket.__name__, _tensors(args, kwargs)
            on_card, asked = self.card.destination or (False, False)
            if inputs and not asked:
                on_card = any(map(_on_card, inputs))
            if (
                not on_card
                or name == "lift_fresh"
                or operation.is_view
                or torch.Tag.inplace_view in operation.tags
            ):
                return call()
            if not asked:
                self._check(name, inputs)
            if operation._schema.is_mutable:
                self.card.launch(name, call)
                outs = tuple(kwargs[item.name] for item in operation._schema.arguments if item.is_out)
                return outs if len(outs) > 1 else (*outs, args[0] if args else None)[0]
            return self._make(name, call, inputs)

    def _check(self, name, inputs):
        hosted = [tensor for tensor in inputs if not _on_card(tensor) and tensor.dim()]
        if name in WAITING or (name == "copy_" and not all(map(_on_card, inputs))):
            self.card.wait(name)
        elif hosted and name in ("index", "index_put_") and _on_card(inputs[0]):
            self.card.wait("indexing from the host")
        elif hosted:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")

    def _make(self, name, call, inputs):
        result = call()
        known = {tensor.untyped_storage()._cdata for tensor in inputs}
        made = [
            _put(tensor, True) for tensor in _tensors(result) if tensor.untyped_storage()._cdata not in known
        ]
        if made and self.card.capture is not None and "empty" not in name:
            targets = [tensor.detach() for tensor in _tensors(result)]
            self.card.launch(name, lambda: torch._foreach_copy_(targets, _tensors(call())))
        return result


class _Graph:
    def __init__(self, card):
        self.card, self.calls = card, []

    def capture_begin(self, **_):
        assert not gc.isenabled(), "the collector could destroy a graph during this capture"
        self.card.capture = self.calls

    def capture_end(self):
        self.card.capture = None
        self.card.counts["captures"] += 1
        self.card.graphs.append([name for name, _ in self.calls])

    def replay(self):
        self.card.counts["replays"] += 1
        with _unwatched(), torch.no_grad():
            for _, call in self.calls:
                call()

    def reset(self):
        self.calls = None


class _Event:
    def __init__(self, card, **_):
        self.card, self.moment = card, time.perf_counter()

    def record(self, *_):
        self.moment = time.perf_counter()

    def query(self):
        self.card.wait("an event's query")
        return True

    synchronize = query

    def elapsed_time(self, later):
        return 1000 * (later.moment - self.moment)


def _builder(card, plain, built):
    """Kernels for the card are the CPU's. Their arguments must be on the card, and a capture records them."""

    def build(self, where, *rest):
        with _unwatched():
            launch = plain(self, torch.device("cpu"), *rest)
        if where.type == "cpu":
            return launch
        name = f"kernel {self.body.__name__.strip('_')}"
        built.add(self)

        def run(programs, args):
            launch(programs, args)
            if card.fault:
                card.fault(name, args)

        def on_card(programs, args):
            with _unwatched():
                if not all(_on_card(tensor) for tensor in _tensors(args) if tensor.numel()):
                    raise ValueError(
                        f"Pointer argument cannot be accessed from Triton (cpu tensor?) in {name}"
                    )
                card.launch(name, partial(run, programs, args))

        return on_card

    return build


@contextmanager
def pretend_card(free_bytes=78 * 2**30):
    card, built = Card(), weakref.WeakSet()
    stream = SimpleNamespace(wait_stream=lambda _: None, record_event=partial(_Event, card))
    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: False,
        "device_count": lambda: 1,
        "set_device": lambda _: None,
        "synchronize": lambda *_: card.wait("synchronize"),
        "CUDAGraph": partial(_Graph, card),
        "Event": partial(_Event, card),
        "Stream": lambda: stream,
        "current_stream": lambda *_: stream,
        "stream": lambda _: nullcontext(),
        "device": lambda _: nullcontext(),
        "is_current_stream_capturing": lambda: card.capture is not None,
        "memory_reserved": lambda _: 0,
        "memory_allocated": lambda _: 0,
        "mem_get_info": lambda _: (free_bytes, free_bytes),
        "get_device_name": lambda _: NAME,
        "get_device_properties": lambda _: SimpleNamespace(uuid=NAME, name=NAME, total_memory=free_bytes),
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(
            mock.patch.object(kernel.kernel, "_build", _builder(card, kernel.kernel._build, built))
        )
        stack.enter_context(mock.patch.object(device, "uses_triton", lambda _: False))
        stack.enter_context(mock.patch.object(trust, "setting", lambda _: NAME))
        stack.enter_context(_Operations(card))
        stack.enter_context(_Functions(card))
        try:
            yield card
        finally:
            for each in built:  # a real card must not meet these
                each.launchers = {key: launch for key, launch in each.launchers.items() if CUDA not in key}
