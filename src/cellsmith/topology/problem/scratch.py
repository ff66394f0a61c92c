"""Between two solves, CG's work fields lie idle. They are the room for all that need not outlast a solve."""

from torch import Tensor

from cellsmith.voxels.solver.solver import Solver


class IdleFields:
    """Hands out fields in the solver's precision, each once. Any solve overwrites them."""

    def __init__(self, solver: Solver) -> None:
        self._grid = solver.grid
        self._free = [field.flatten(0, 1) for field in solver.cg.work]

    def fields(self, count: int) -> Tensor:
        """So many design fields, evenly spaced in memory. They are new where CG has none left."""
        for number, block in enumerate(self._free):
            if len(block) >= count:
                self._free[number] = block[count:]
                return self._grid.own(block[:count])
        return self._grid.own(self._grid.field(count))

    def field(self) -> Tensor:
        return self.fields(1)[0]
