"""The options of a band, checked once."""

from dataclasses import dataclass

from cellsmith.atoms.relax.settings import Settings
from cellsmith.core.options import as_flag, as_whole_number

MOST_IMAGES = 200  # each looks at all the others of its band
CLOSE_SHARE = 0.2  # of fmax. A force leaves an error of the energy that goes with its square
CLOSE_ENOUGH = 0.005  # eV/A


@dataclass(frozen=True, kw_only=True)
class BandSettings:
    images: int  # between the ends
    fmax: float
    steps: int
    as_given: bool = False  # the end is not shifted, turned or renumbered

    def __post_init__(self) -> None:
        object.__setattr__(self, "images", as_whole_number("images", self.images, 1, MOST_IMAGES))
        checked = Settings(fmax=self.fmax, steps=self.steps)
        object.__setattr__(self, "fmax", checked.fmax)
        object.__setattr__(self, "steps", checked.steps)
        object.__setattr__(self, "as_given", as_flag("as_given", self.as_given))

    @property
    def close_fmax(self) -> float:
        """For the ends and the climbing images, whose energies give the barrier."""
        return max(CLOSE_SHARE * self.fmax, min(self.fmax, CLOSE_ENOUGH))

    @property
    def of_ends(self) -> Settings:
        return Settings(fmax=self.close_fmax, steps=self.steps, cell="fixed")
