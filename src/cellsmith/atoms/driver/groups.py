"""Groups of slots, such as the images of a band, which move and end together.

A group's slots are consecutive, and so are their rows. Its first slot, the leader, stands for it in whatever
is reduced over the group. A relaxation has groups of one.

A member that needs no force call may rest: its stepper shows it as EMPTY from `place` until `advance`.
"""

import numpy as np
import torch

from cellsmith.core.kernels.launch import kernel
from cellsmith.core.kernels.trace import Pointer, Trace
from cellsmith.core.kernels.walks import span
from cellsmith.potentials.batch import Batch, Status

CELL_ROWS = 3  # of each slot, which follow the atoms' rows in a vector


@kernel
def _agree(k: Trace, status: Pointer, active: Pointer, members: Pointer) -> None:
    """A program is a group."""
    leader = k.program
    idle = k.variable(0, torch.int32, wide=True)
    ended = k.variable(0, torch.int32, wide=True)
    for slot, exists in span(k, leader, members[leader]):
        own = status.load(slot, exists)
        idle += exists & ~active.load(slot, exists) & (own != Status.EMPTY)
        ended += exists & (own > Status.RUNNING)
    is_over = k.sum(ended) > 0
    moves = (k.sum(idle) == 0) & ~is_over
    k.barrier()
    for slot, exists in span(k, leader, members[leader]):
        own = status.load(slot, exists)
        status.store(slot, k.where(is_over & (own <= Status.RUNNING), Status.DONE, own), exists)
        active.store(slot, moves & (own != Status.EMPTY), exists)


class Groups:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        zeros = batch.device.zeros
        # A leader has its group's counts, and any other slot has zero.
        self.members = zeros(batch.slots, dtype=torch.int64)
        self.atoms = zeros(batch.slots, dtype=torch.int64)
        self.row_leaders = zeros(batch.atoms + CELL_ROWS * batch.slots, dtype=torch.int64)  # of a vector

    def arrange(self, leaders: np.ndarray, row_slots: np.ndarray) -> None:
        """From each slot's leader and each atom's slot, which are 0 where they are free."""
        to_device = self._batch.device.tensor
        atom_leaders = leaders[row_slots]
        for counts, owners in ((self.members, leaders), (self.atoms, atom_leaders)):
            counts.copy_(to_device(np.bincount(owners[owners > 0], minlength=len(leaders)), torch.int64))
        self.row_leaders.copy_(
            to_device(np.concatenate([atom_leaders, leaders.repeat(CELL_ROWS)]), torch.int64)
        )

    def agree(self) -> None:
        """Where one member sits the step out, all do. Where one has ended, the others are done."""
        batch = self._batch
        _agree(batch.slots, batch.status, batch.active, self.members)
