"""Published models by name: where their files are, and under which licence."""

import hashlib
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
PATIENCE_SECONDS = 30  # with a silent server; a node without a network should not hang


@dataclass(frozen=True)
class Packaged:
    """A checkpoint inside the makers' `sevenn` package, which is found but never imported."""

    file: str
    licence: str = "MIT"
    elements: str = MATERIALS

    def cached(self) -> Path | None:
        spec = find_spec("sevenn")
        if spec is None or spec.origin is None:
            return None
        path = Path(spec.origin).parent / "pretrained_potentials" / self.file
        return path if path.is_file() else None

    def fetch(self) -> Path:
        path = self.cached()
        if path is None:
            raise InputError("this model's weights come with the sevenn package: pip install sevenn")
        return path


@dataclass(frozen=True)
class Hosted:
    """A checkpoint that is downloaded from its makers."""

    url: str
    licence: str
    sha256: str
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
        path = self.cached()
        if path is not None:
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() == self.sha256:
                    return path
            raise InputError(
                f"{path} does not have the published checksum; delete it to download it again, "
                "or give its path as the model to use it as it is"
            )
        import pooch  # slow to import

        by_hand = f"Fetch it elsewhere and save it as {self.path}"
        try:
            download = pooch.HTTPDownloader(timeout=PATIENCE_SECONDS)
            return Path(
                pooch.retrieve(self.url, self.sha256, self.path.name, self.path.parent, downloader=download)
            )
        except OSError as error:
            raise InputError(f"cannot download {self.url}: {_cause(error)}. {by_hand}") from error
        except ValueError as error:
            raise InputError(
                f"{self.url} did not arrive with the published checksum, and was discarded. "
                "To use it all the same, fetch it yourself and give its path as the model"
            ) from error


def _cause(error: OSError) -> str:
    response = getattr(error, "response", None)
    if response is not None:
        return f"the server answered with status {response.status_code}"
    if error.filename:
        return f"{error.filename} cannot be written ({error.strerror}); CELLSMITH_CACHE moves the cache"
    return error.strerror or "the connection failed"


MODELS: dict[str, Packaged | Hosted] = {
    "sevennet-0": Packaged("SevenNet_0__11Jul2024/checkpoint_sevennet_0.pth"),
    "sevennet-l3i5": Packaged("SevenNet_l3i5/checkpoint_l3i5.pth"),
    "sevennet-mf-0": Packaged("SevenNet_MF_0/checkpoint_sevennet_mf_0.pth"),
    "mace-mp-0-small": Hosted(
        MACE_MP + "mace_mp_0/2023-12-10-mace-128-L0_energy_epoch-249.model",
        "MIT",
        "2ddb079cee0e131eaaf6912ba581b394551ead283e95c99cfe78c605d10b5736",
    ),
    "mace-mp-0-medium": Hosted(
        MACE_MP + "mace_mp_0/2023-12-03-mace-128-L1_epoch-199.model",
        "MIT",
        "01bfe22100139f424713cf921144e5509cbe353d67aa9fa1be9c6e1e0ed35845",
    ),
    "mace-mp-0-large": Hosted(
        MACE_MP + "mace_mp_0/MACE_MPtrj_2022.9.model",
        "MIT",
        "f80e992b65ab8f88fdf26964511357c022e92704e4d9bcd086652635a8495b32",
    ),
    "mace-mp-0b-small": Hosted(
        MACE_MP + "mace_mp_0b/mace_agnesi_small.model",
        "MIT",
        "7e3a0abcaf41e03a80e69f778e1b11b29de1cca704783dc25917a736392f8cf0",
    ),
    "mace-mp-0b-medium": Hosted(
        MACE_MP + "mace_mp_0b/mace_agnesi_medium.model",
        "MIT",
        "ab8baff639a8f295f3eccad3d3ccf574efb6fb63220bd52cd88664211569e521",
    ),
    "mace-mp-0b2-small": Hosted(
        MACE_MP + "mace_mp_0b2/mace-small-density-agnesi-stress.model",
        "MIT",
        "d5773bf9440e96d6eb8c598f84bd0e6369fcfa432f626a87f890e07da3c651c9",
    ),
    "mace-mp-0b2-medium": Hosted(
        MACE_MP + "mace_mp_0b2/mace-medium-density-agnesi-stress.model",
        "MIT",
        "a90be07c8aa6623c390fcc4653d3e319c4a356f8b4a53d323f96b2012d375caf",
    ),
    "mace-mp-0b2-large": Hosted(
        MACE_MP + "mace_mp_0b2/mace-large-density-agnesi-stress.model",
        "MIT",
        "348390e758e1c90011c7675e864850f8e9c5b3e7c217f79a2b4bad1baaa657ad",
    ),
    "mace-mp-0b3": Hosted(
        MACE_MP + "mace_mp_0b3/mace-mp-0b3-medium.model",
        "MIT",
        "2f2be696351ac9e94fbe01cdfb6f017679acdbd2db7645209ef55fec9826b012",
    ),
    "mace-mpa-0": Hosted(
        MACE_MP + "mace_mpa_0/mace-mpa-0-medium.model",
        "MIT",
        "75428afe3a1d7d8062e19bcaabd5c433623cabf308242ec9fb493e38604fb638",
    ),
    "mace-omat-0-small": Hosted(
        MACE_MP + "mace_omat_0/mace-omat-0-small.model",
        ASL,
        "0abfde07862cf1e93b8b4d03cb702f29ce9c344ff2fc4de2ec0d7166d6c113a5",
    ),
    "mace-omat-0-medium": Hosted(
        MACE_MP + "mace_omat_0/mace-omat-0-medium.model",
        ASL,
        "d4b14be9afa294eebdbe31a0280b26a0fa29715771e978cbfd3ca24e0d90307a",
    ),
    "mace-matpes-pbe-0": Hosted(
        FOUNDATIONS + "mace_matpes_0/MACE-matpes-pbe-omat-ft.model",
        ASL,
        "e618ad582b84239905b9c3b77ce6e9ce111b0ecd1533223a1a6aac7a696b8aa0",
    ),
    "mace-matpes-r2scan-0": Hosted(
        FOUNDATIONS + "mace_matpes_0/MACE-matpes-r2scan-omat-ft.model",
        ASL,
        "8f147ecffa1d06a696e5648b13b81abda9c96fda9d0fb3faba3cd3fb27d9bba9",
    ),
    "mace-mh-0": Hosted(
        FOUNDATIONS + "mace_mh_1/mace-mh-0.model",
        ASL,
        "d62ff8f293664e6556cfa49364b28ee72a70cf1e6150f3c111a578397fed609d",
    ),
    "mace-off23-small": Hosted(
        MACE_OFF + "MACE-OFF23_small.model",
        ASL,
        "165cce4cfec5a34b9c64d4ebf95de15d71106bb584b7291c8470f0749977c46f",
        ORGANIC,
    ),
    "mace-off23-medium": Hosted(
        MACE_OFF + "MACE-OFF23_medium.model",
        ASL,
        "4842c52ad210d6e1f84d6cf1ffa70fae25a7e0d755ed55cf223f43913f587db7",
        ORGANIC,
    ),
    "mace-off23-large": Hosted(
        MACE_OFF + "MACE-OFF23_large.model",
        ASL,
        "a29e397dbf3e7a24ac50a9b0dfc919bd5a62efa346f5895a6237b0950c1d76f4",
        ORGANIC,
    ),
}
# The makers' own names. mace-torch's bare "small", "medium" and "large" each stand for two models.
ALIASES = {
    "sevennet-0-11jul2024": "sevennet-0",
    "sevennet-0-11july2024": "sevennet-0",
    "small-0b": "mace-mp-0b-small",
    "medium-0b": "mace-mp-0b-medium",
    "small-0b2": "mace-mp-0b2-small",
    "medium-0b2": "mace-mp-0b2-medium",
    "large-0b2": "mace-mp-0b2-large",
    "medium-0b3": "mace-mp-0b3",
    "mace-mp-0b3-medium": "mace-mp-0b3",
    "medium-mpa-0": "mace-mpa-0",
    "mace-mpa-0-medium": "mace-mpa-0",
    "small-omat-0": "mace-omat-0-small",
    "medium-omat-0": "mace-omat-0-medium",
    "mh-0": "mace-mh-0",
}


def _our_spelling(name: str) -> str:
    name = re.sub("^7net-", "sevennet-", name.replace("_", "-"))
    return ALIASES.get(name, name)


def locate(model: str | Path) -> tuple[str, Path]:
    """The name and the file of a model that is given by either. A file goes before a maker's name."""
    path = Path(os.path.expanduser(model))
    name = model.strip().lower() if isinstance(model, str) else ""
    if name not in MODELS and os.path.isfile(path):
        return path.name, path
    name = _our_spelling(name)
    if name in MODELS:
        return name, MODELS[name].fetch()
    message = f"the model {model} is neither a file nor one of: {', '.join(MODELS)}"
    if name.startswith("sevennet-"):
        message += f". For another of SevenNet's, give the file that `sevenn checkpoint {model}` fetches"
    raise InputError(message)
