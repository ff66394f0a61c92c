"""The options of a band, checked once."""

from dataclasses import dataclass

from cellsmith.atoms.relax.settings import Settings
from cellsmith.core.options import as_flag, as_whole_number

MOST_IMAGES = 200  # each looks at all the others of its band


@dataclass(frozen=True, kw_only=True)
class BandSettings:
    images: int  # between the ends
    fmax: float
    steps: int
    as_given: bool = False  # the end is not shifted, turned or renumbered

    def __post_init__(self) -> None:
        object.__setattr__(self, "images", as_whole_number("images", self.images, 1, MOST_IMAGES))
        object.__setattr__(self, "fmax", self.of_ends.fmax)
        object.__setattr__(self, "steps", self.of_ends.steps)
        object.__setattr__(self, "as_given", as_flag("as_given", self.as_given))

    @property
    def of_ends(self) -> Settings:
        return Settings(fmax=self.fmax, steps=self.steps, cell="fixed")
