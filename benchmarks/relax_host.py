"""The host's cost for each structure of `relax`, from file to file. It bounds what a GPU can reach.

    python benchmarks/relax_host.py host DATA/wbm-500.extxyz [COUNT]

The job is the command's own, in batches of a GPU's size and with reports that come a step late. The step is a
stub that ends each structure after about five calls, and its time is left out.
"""

import gc
import time
from dataclasses import dataclass
from pathlib import Path

import ase.io
import torch
from measuring import check, main, scratch

from cellsmith.atoms.driver.runner import GPU_EDGES, Runner
from cellsmith.atoms.jobs.job import Job, Request
from cellsmith.atoms.jobs.outputs import Outputs
from cellsmith.atoms.jobs.tasks import Relaxing
from cellsmith.atoms.relax.method import Ending, Minimizer, Relaxation
from cellsmith.atoms.relax.settings import Settings
from cellsmith.cli import GC_THRESHOLD
from cellsmith.core.device import choose_device
from cellsmith.core.loop import DeviceLoop
from cellsmith.potentials.batch import Status
from cellsmith.potentials.potential import Term

STEP_STAGES = ("neighbours", "model", "optimizer")
REPEATS = 3


class Nothing(Term):
    """It adds nothing, and its list is empty: a GPU's search leaves the host's caches alone too."""

    name = "nothing"
    cutoff = 0.5
    device = choose_device("cpu")

    def on_cpu(self):
        return self

    def bind(self, batch, neighbours):
        return lambda: None


class Counter(Minimizer):
    """Admits as the real stepper does. Its results have all their digits, which take time to write."""

    def advance(self):
        batch = self._context.batch
        batch.forces.copy_(0.0123 * batch.positions)
        batch.virial.copy_(0.0123 * batch.cell)
        last = self._context.calls >= 3 + torch.arange(batch.slots) % 5
        batch.status.masked_fill_(batch.active & last, Status.DONE)
        self._ending.fill_(Ending.CONVERGED)


class Counting(Relaxation):
    def bind(self, context):
        return Counter(context, self.settings)


@dataclass(frozen=True)
class Stubbed(Relaxing):
    def streamer(self, potential, timers, recorder):
        return Runner(potential, Counting(self.settings), timers=timers, batch_edges=GPU_EDGES)


def host(wbm, count=20_000):
    gc.set_threshold(GC_THRESHOLD)
    DeviceLoop.LAG["cpu"] = DeviceLoop.LAG["cuda"]
    copies = max(int(count) // len(ase.io.read(wbm, ":")), 1)
    scratch("in.extxyz").write_text(copies * Path(wbm).read_text())
    request = Request(
        inputs=[scratch("in.extxyz")],
        outputs=Outputs(scratch("out.extxyz")),
        model=Nothing(),
        overwrite=True,
        resume=False,
        **dict.fromkeys(("format", "types", "head", "device", "precision")),
    )
    costs = []
    for _ in range(REPEATS):
        wall = time.perf_counter()
        busy = time.process_time()
        with Job(Stubbed(Settings()), request) as job:
            outcome = job.run()
        share = (time.process_time() - busy) / (time.perf_counter() - wall)  # of a core that others use too
        stages = {name: spent for name, spent in outcome.stages.items() if name not in STEP_STAGES}
        each = {name: 1e6 * share * spent / outcome.counts["converged"] for name, spent in stages.items()}
        print(", ".join(f"{name} {cost:.1f}" for name, cost in each.items()), "us")
        costs.append(sum(each.values()))
    check("host microseconds a structure", min(costs), most=100)


if __name__ == "__main__":
    main([host], __doc__)
