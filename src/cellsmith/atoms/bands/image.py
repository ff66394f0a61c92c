"""An inner image inside a kernel: its vectors, and what it carries from step to step. A program is a slot."""

from typing import Generic, NamedTuple

from cellsmith.atoms.bands.algebra import Expression, ImageVector
from cellsmith.atoms.bands.hessian import MEMORY, ImageHessian, Workshop
from cellsmith.atoms.bands.survey import Outlook
from cellsmith.atoms.relax.springs import SpringNetwork
from cellsmith.core.kernels.launch import Array
from cellsmith.core.kernels.trace import Pointer, Trace, Value
from cellsmith.potentials.batch import Membership


class ImageRecord(NamedTuple, Generic[Array]):
    """What an image carries from step to step."""

    moves: Array  # [MEMORY, atoms, 3]: a ring, whose latest item follows from the image's force calls
    misfits: Array  # the new gradient less the springs' forecast. Until it is known, the latest holds that
    forecasts: Array  # of the new gradient, by the whole model
    at_stake: Array  # the size of the gradient before the last move, or of the change foreseen
    radius: Array
    is_settled: Array  # it did not move
    steps: Array  # of its band
    has_converged: Array  # its band


class InnerImage:
    def __init__(
        self,
        k: Trace,
        outlook: Outlook[Pointer],
        members: Membership[Pointer],
        network: SpringNetwork[Pointer],
        shop: Workshop[Pointer, Value],
    ) -> None:
        self.k = k
        self._outlook = outlook
        self._floats = shop.floats[k.program]
        self._atoms = shop.atoms
        self._size = members.size[k.program]
        self._row = members.start[k.program]
        self.spacing = (outlook.behind[k.program] + outlook.ahead[k.program]) / 2
        self.hessian = ImageHessian(network, shop, self.vector(outlook.courses), outlook.curvature[k.program])

    def vector(self, array: Pointer, number: Value | int = 0) -> ImageVector:
        return ImageVector(self.k, self._size, array, self._row + number * self._atoms)

    def felt(self, force: Expression) -> Expression:
        """Only a climbing image feels a force along the band."""
        tangent = self.vector(self._outlook.tangents)
        return force - tangent * self.k.where(self._outlook.climbs[self.k.program], 0.0, force @ tangent)

    def in_place(self, move: Expression) -> Expression:
        """Images that drifted apart as wholes would make a long band, with few of them left for its humps."""
        return move - move.mean() * self.k.where(self._floats, 1.0, 0.0)

    def lesson(self, record: ImageRecord[Pointer], number: Value) -> tuple[ImageVector, ImageVector]:
        """The move after so many earlier ones, and its misfit."""
        place = number % MEMORY
        return self.vector(record.moves, place), self.vector(record.misfits, place)
