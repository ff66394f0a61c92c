"""A model, not a measurement, of one design step on several GPUs. docs/cluster-voxels.md holds the results.

python benchmarks/homogenize_model.py 512 4      the last stage of a default 512^3 design, on 4 GPUs
python benchmarks/homogenize_model.py 512 4 1    the same with --phase-field 1

One rank's slab is built on the CPU, which takes about 9 GiB, and a step is run with its kernels and messages
counted in place of being carried out. A field that a kernel reads or writes passes through memory once.
"""

import math
import sys
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cellsmith.core.device import GPU_LANES, choose_device
from cellsmith.core.kernels import launch as kernels
from cellsmith.core.kernels.trace import Trace
from cellsmith.core.ranks import Ranks
from cellsmith.topology.inputs.options import DesignOptions
from cellsmith.topology.optimizers.linearized import MODEL_STEPS
from cellsmith.topology.optimizers.model import ProximalModel
from cellsmith.topology.problem import problem
from cellsmith.topology.problem.slabs import new_field
from cellsmith.topology.recipes import recipe_for
from cellsmith.voxels.solver.grid import Tiling
from cellsmith.voxels.solver.operator import Fused


class Link(NamedTuple):
    rate: float
    delay: float  # of an exchange


# The assumed machine, in bytes a second and seconds.
MEMORY_RATE = 1.6e12
LAUNCH_SECONDS = 3e-6
NODE_GPUS = 8
INSIDE_NODE = Link(200e9, 10e-6)
BETWEEN_NODES = Link(25e9, 20e-6)
ITERATIONS = 5  # of a warm-started load case

counts = Counter()
held = {}  # the bytes of each block of memory that a kernel touches, by its address


@dataclass(frozen=True)
class CountedRanks(Ranks):
    def _reduce(self, tensor, operation):
        counts.update(reductions=1, reduced=tensor.nbytes)
        return tensor

    def swap(self, send, receive):
        counts.update(exchanges=1, sent=sum(tensor.nbytes for tensor, _ in send))
        return lambda: None


class CountedOperations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
            counts.update(launches=1, memory=sum(t.nbytes for t in tensors))
        return result


def operator_share(args):
    """Of the slab's voxels, in one launch of the operator. Its tiling comes last."""
    tiling = Tiling(*args[-len(Tiling._fields) :])
    boxes = tiling.boxes.numpy()[: tiling.tiles, :6]
    covered = (boxes[:, 1::2] - boxes[:, ::2]).prod(1).sum()
    return covered / (tiling.planes * tiling.ny * tiling.nz)


def counted_kernel(self, where, kinds, groups, lanes, constants):
    name = self.body.__name__
    k = Trace(GPU_LANES, triton=True)
    self.body(k, *kernels._symbols(k, kinds, groups), **constants)
    accesses = {(s.op, s.detail[0]) for s in k.statements if s.op in ("load", "store")}
    if name == "_operator":
        accesses.discard(("load", 0))  # it adds to lines that it has just written

    def launch(programs, args):
        sizes = {i: args[i].nbytes for _, i in accesses}
        for i in sizes:
            storage = args[i].untyped_storage()
            held[storage.data_ptr()] = storage.nbytes()
        share = operator_share(args) if name == "_operator" else 1
        # Of all cases of u, a slot touches one: as much as of its own fields.
        if name == "_update":
            sizes[0] = sizes[1]
        if name == "_operator" and constants["kind"].fused is Fused.STRAINED:
            sizes[1] = sizes[0]
            share /= ITERATIONS  # it is masked in all but a solve's first iteration
        counts.update(launches=1, memory=share * sum(sizes[i] for _, i in accesses))

    return launch


def count(*calls):
    for _ in range(2):  # the first pass traces the kernels
        counts.clear()
        with CountedOperations():
            for call in calls:
                call()
    return counts.copy()


def seconds(counted, gpus):
    """In memory, launches and messages. A reduction is a tree for its delay, and a ring for its bytes."""
    rate, delay = INSIDE_NODE if gpus <= NODE_GPUS else BETWEEN_NODES
    messages = delay * (counted["exchanges"] + counted["reductions"] * math.log2(gpus))
    messages += (counted["sent"] + 2 * counted["reduced"]) / rate
    return counted["memory"] / MEMORY_RATE, counted["launches"] * LAUNCH_SECONDS, messages


def main(size, gpus, phase_field=None):
    kernels.kernel._build = counted_kernel
    problem.QUICK_ITERATIONS = ITERATIONS  # no solve ever converges
    options = DesignOptions(
        (size,) * 3, target={"K": 0.1, "G": 0.05}, symmetry="none", phase_field=phase_field
    )
    recipe = recipe_for(options.checked())
    job = recipe.problem(recipe.stages(0, started=False)[-1], choose_device("cpu"), CountedRanks(0, gpus))
    grid = job.grid
    x = new_field(grid)
    model = ProximalModel(job, x)
    solver = job.solvers[0]
    parts = {
        "one CG iteration": count(solver.loop.step),
        "solves and sensitivities": count(
            lambda: job.evaluate(x, 1e-3, problem.Effort.QUICK), lambda: job.linearize(x)
        ),
        "model steps": count(lambda: model.begin(1.0), lambda: model.run(MODEL_STEPS)),
    }
    parts["design step"] = parts["solves and sensitivities"] + parts["model steps"]
    print(f"{size}^3 on {gpus} GPUs: {grid.owned} planes and {sum(held.values()) / 2**30:.1f} GiB each")
    for name, c in parts.items():
        memory, launches, messages = (1e3 * t for t in seconds(c, gpus))
        print(
            f"{name}: {c['memory'] / 1e9:.1f} GB, {c['launches']} launches, {c['exchanges']} exchanges of"
            f" {c['sent'] / 1e6:.0f} MB, {c['reductions']} reductions of {c['reduced'] / 1e6:.2f} MB;"
            f" {memory:.1f} + {launches:.1f} + {messages:.1f} = {memory + launches + messages:.1f} ms"
        )


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*map(int, sys.argv[1:]))
