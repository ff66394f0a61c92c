"""Published models by name: where their files are, and under which licence."""

import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from cellsmith.core.cache import cache_folder
from cellsmith.core.errors import InputError

MACE_MP = "https://github.com/ACEsuit/mace-mp/releases/download/"
FOUNDATIONS = "https://github.com/ACEsuit/mace-foundations/releases/download/"
MACE_OFF = "https://raw.githubusercontent.com/ACEsuit/mace-off/main/mace_off23/"
ASL = "ASL (non-commercial)"
MATERIALS = "89: H-Bi, Ac-Pu"
ORGANIC = "10: H C N O F P S Cl Br I"


@dataclass(frozen=True)
class Packaged:
    """A checkpoint inside the makers' `sevenn` package, which is found but never imported."""

    file: str
    licence: str = "MIT"
    elements: str = MATERIALS

    def cached(self) -> Path | None:
        spec = find_spec("sevenn")
        path = (
            Path(spec.origin).parent / "pretrained_potentials" / self.file if spec and spec.origin else None
        )
        return path if path and path.is_file() else None

    def fetch(self) -> Path:
        if (path := self.cached()) is None:
            raise InputError("this model's weights come with the sevenn package: pip install sevenn")
        return path


@dataclass(frozen=True)
class Download:
    url: str
    licence: str
    sha256: str | None = None  # where it is published
    elements: str = MATERIALS

    @property
    def path(self) -> Path:
        return cache_folder("models") / self.url.rpartition("/")[2]

    def cached(self) -> Path | None:
        """Our copy, or the one that mace-torch keeps, under either of its ways to name it."""
        theirs = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mace"
        paths = [self.path, theirs / re.sub(r"\W", "", self.path.name), theirs / self.path.name]
        return next((path for path in paths if path.is_file()), None)

    def fetch(self) -> Path:
        import pooch

        if path := self.cached():
            if self.sha256 and pooch.file_hash(path) != self.sha256:
                raise InputError(
                    f"{path} does not have the published checksum; delete it to download it again"
                )
            return path
        try:
            download = pooch.HTTPDownloader(timeout=30)
            return Path(
                pooch.retrieve(self.url, self.sha256, self.path.name, self.path.parent, downloader=download)
            )
        except ValueError as error:
            raise InputError(
                f"{self.url} did not arrive with the published checksum, and was discarded"
            ) from error
        except OSError as error:
            raise InputError(
                f"cannot download {self.url} ({type(error).__name__}). "
                f"Fetch it elsewhere and save it as {self.path}"
            ) from error


# fmt: off
MODELS: dict[str, Packaged | Download] = {
    "sevennet-0": Packaged("SevenNet_0__11Jul2024/checkpoint_sevennet_0.pth"),
    "sevennet-l3i5": Packaged("SevenNet_l3i5/checkpoint_l3i5.pth"),
    "sevennet-mf-0": Packaged("SevenNet_MF_0/checkpoint_sevennet_mf_0.pth"),
    "mace-mp-0-small": Download(MACE_MP + "mace_mp_0/2023-12-10-mace-128-L0_energy_epoch-249.model", "MIT"),
    "mace-mp-0-medium": Download(MACE_MP + "mace_mp_0/2023-12-03-mace-128-L1_epoch-199.model", "MIT"),
    "mace-mp-0-large": Download(MACE_MP + "mace_mp_0/MACE_MPtrj_2022.9.model", "MIT"),
    "mace-mp-0b-small": Download(MACE_MP + "mace_mp_0b/mace_agnesi_small.model", "MIT"),
    "mace-mp-0b-medium": Download(MACE_MP + "mace_mp_0b/mace_agnesi_medium.model", "MIT"),
    "mace-mp-0b2-small": Download(MACE_MP + "mace_mp_0b2/mace-small-density-agnesi-stress.model", "MIT",
        "d5773bf9440e96d6eb8c598f84bd0e6369fcfa432f626a87f890e07da3c651c9"),
    "mace-mp-0b2-medium": Download(MACE_MP + "mace_mp_0b2/mace-medium-density-agnesi-stress.model", "MIT",
        "a90be07c8aa6623c390fcc4653d3e319c4a356f8b4a53d323f96b2012d375caf"),
    "mace-mp-0b2-large": Download(MACE_MP + "mace_mp_0b2/mace-large-density-agnesi-stress.model", "MIT",
        "348390e758e1c90011c7675e864850f8e9c5b3e7c217f79a2b4bad1baaa657ad"),
    "mace-mp-0b3": Download(MACE_MP + "mace_mp_0b3/mace-mp-0b3-medium.model", "MIT",
        "2f2be696351ac9e94fbe01cdfb6f017679acdbd2db7645209ef55fec9826b012"),
    "mace-mpa-0": Download(MACE_MP + "mace_mpa_0/mace-mpa-0-medium.model", "MIT",
        "75428afe3a1d7d8062e19bcaabd5c433623cabf308242ec9fb493e38604fb638"),
    "mace-omat-0-small": Download(MACE_MP + "mace_omat_0/mace-omat-0-small.model", ASL),
    "mace-omat-0-medium": Download(MACE_MP + "mace_omat_0/mace-omat-0-medium.model", ASL,
        "d4b14be9afa294eebdbe31a0280b26a0fa29715771e978cbfd3ca24e0d90307a"),
    "mace-matpes-pbe-0": Download(FOUNDATIONS + "mace_matpes_0/MACE-matpes-pbe-omat-ft.model", ASL),
    "mace-matpes-r2scan-0": Download(FOUNDATIONS + "mace_matpes_0/MACE-matpes-r2scan-omat-ft.model", ASL),
    "mace-mh-0": Download(FOUNDATIONS + "mace_mh_1/mace-mh-0.model", ASL),
    "mace-off23-small": Download(MACE_OFF + "MACE-OFF23_small.model", ASL, elements=ORGANIC),
    "mace-off23-medium": Download(MACE_OFF + "MACE-OFF23_medium.model", ASL, elements=ORGANIC),
    "mace-off23-large": Download(MACE_OFF + "MACE-OFF23_large.model", ASL, elements=ORGANIC),
}
# fmt: on


def locate(model: str | Path) -> tuple[str, Path]:
    """The name and the file of a model that is given by either."""
    if isinstance(model, str) and (name := model.strip().lower()) in MODELS:
        return name, MODELS[name].fetch()
    if not (path := Path(model).expanduser()).is_file():
        raise InputError(f"the model {model} is neither a file nor one of: {', '.join(MODELS)}")
    return path.name, path
