"""Published models by name: where their files are, under which licence, and which hold dispersion."""

import os
import re
from pathlib import Path

from cellsmith.core.errors import InputError
from cellsmith.potentials.downloads import Coverage, Hosted, MaceFile, NequixFile, Packaged, SevenNetFile

SEVENNET_SOURCE = (
    "https://raw.githubusercontent.com/MDIL-SNU/SevenNet/8d9905cc4f4b7ca93be02b37a263785add53c759"
    "/sevenn/pretrained_potentials/"
)
SEVENNET_RELEASES = "https://github.com/MDIL-SNU/SevenNet/releases/download/"
NEQUIX_MP = "https://github.com/atomicarchitects/nequix/raw/7c2854de8e754b1a60274c7d9d2e014989ed632e/models/"
NEQUIX_OAM = "https://github.com/atomicarchitects/nequix/raw/9c852a9c4cce69ae5e75bc5a2cf670be21ff8c28/models/"
MACE_MP = "https://github.com/ACEsuit/mace-mp/releases/download/"
FOUNDATIONS = "https://github.com/ACEsuit/mace-foundations/releases/download/"
MACE_OFF = "https://raw.githubusercontent.com/ACEsuit/mace-off/main/mace_off23/"
ASL = "ASL (non-commercial)"
ORGANIC = Coverage("H C N O F P S Cl Br I", (1, 6, 7, 8, 9, 15, 16, 17, 35, 53))

MODELS: dict[str, Hosted] = {
    "sevennet-0": Packaged(
        SEVENNET_SOURCE + "SevenNet_0__11Jul2024/checkpoint_sevennet_0.pth",
        "MIT",
        "7052cb42b7b3be42b40b97fa0d21077a48c54b5548948fc4dcf346629f813c36",
    ),
    "sevennet-l3i5": Packaged(
        SEVENNET_SOURCE + "SevenNet_l3i5/checkpoint_l3i5.pth",
        "MIT",
        "a7ff190d41efe5b8317a03d20a468e4036a1a3e64e0b14fdbab64ac3f4bfc09d",
    ),
    "sevennet-mf-0": Packaged(
        SEVENNET_SOURCE + "SevenNet_MF_0/checkpoint_sevennet_mf_0.pth",
        "MIT",
        "81791329b37d445f46b531578c182c41792d98c7814222c9e5dde276402225fd",
    ),
    "sevennet-mf-ompa": SevenNetFile(
        SEVENNET_RELEASES + "v0.11.0.cp/checkpoint_sevennet_mf_ompa.pth",
        "MIT",
        "7b7c97509f063cc49bcd4ce9205524a8ac937cbbbc453026eac14b8f4f1f91c8",
        folder="SevenNet_MF_ompa",
    ),
    "sevennet-omat": SevenNetFile(
        SEVENNET_RELEASES + "v0.11.0.cp/checkpoint_sevennet_omat.pth",
        "MIT",
        "52d7111451a39e6d66b1f4c85cb7cb240dbda48e7bb7341b834ffa0cd8bdc29a",
        folder="SevenNet_omat",
    ),
    "sevennet-omni": SevenNetFile(
        SEVENNET_RELEASES + "v0.12.0.cp/checkpoint_sevennet_omni.pth",
        "MIT",
        "ca81bd3aac9fc2696c93dd386615f5a0fe41b92ab9ed7f69fa9526baaa9bab64",
        with_dispersion=("odac23", "omol25_low", "omol25_high"),
        folder="SevenNet_omni",
    ),
    "nequix-mp-1": NequixFile(
        NEQUIX_MP + "nequix-mp-1.nqx",
        "MIT",
        "1647af8e627e1afa11e2bfadeab0797326513a521afd7dd01606a96f56783eee",
    ),
    "nequix-mp-1-pft": NequixFile(
        NEQUIX_MP + "nequix-mp-1-pft.nqx",
        "MIT",
        "a88aeaed71fd447572dc57af21d469207d7737b85a6dbb66f8c38156f175c5f1",
    ),
    "nequix-omat-1": NequixFile(
        NEQUIX_OAM + "nequix-omat-1.nqx",
        "MIT",
        "2d0802ae7f5915cb488c44d25649d98404a103697e6500abb40f515e003a46a6",
    ),
    "nequix-oam-1": NequixFile(
        NEQUIX_OAM + "nequix-oam-1.nqx",
        "MIT",
        "6a43475eaeb32a7a049f36c1306d78aa1e7a17e8af37aeda7901c8fec0ca845c",
    ),
    "nequix-oam-1-pft": NequixFile(
        NEQUIX_OAM + "nequix-oam-1-pft.nqx",
        "MIT",
        "4ce693d68886512aab50c84ea2400efd68163e11155f7c7babe98e695177e809",
    ),
    "mace-mp-0-small": MaceFile(
        MACE_MP + "mace_mp_0/2023-12-10-mace-128-L0_energy_epoch-249.model",
        "MIT",
        "2ddb079cee0e131eaaf6912ba581b394551ead283e95c99cfe78c605d10b5736",
    ),
    "mace-mp-0-medium": MaceFile(
        MACE_MP + "mace_mp_0/2023-12-03-mace-128-L1_epoch-199.model",
        "MIT",
        "01bfe22100139f424713cf921144e5509cbe353d67aa9fa1be9c6e1e0ed35845",
    ),
    "mace-mp-0-large": MaceFile(
        MACE_MP + "mace_mp_0/MACE_MPtrj_2022.9.model",
        "MIT",
        "f80e992b65ab8f88fdf26964511357c022e92704e4d9bcd086652635a8495b32",
    ),
    "mace-mp-0b-small": MaceFile(
        MACE_MP + "mace_mp_0b/mace_agnesi_small.model",
        "MIT",
        "7e3a0abcaf41e03a80e69f778e1b11b29de1cca704783dc25917a736392f8cf0",
    ),
    "mace-mp-0b-medium": MaceFile(
        MACE_MP + "mace_mp_0b/mace_agnesi_medium.model",
        "MIT",
        "ab8baff639a8f295f3eccad3d3ccf574efb6fb63220bd52cd88664211569e521",
    ),
    "mace-mp-0b2-small": MaceFile(
        MACE_MP + "mace_mp_0b2/mace-small-density-agnesi-stress.model",
        "MIT",
        "d5773bf9440e96d6eb8c598f84bd0e6369fcfa432f626a87f890e07da3c651c9",
    ),
    "mace-mp-0b2-medium": MaceFile(
        MACE_MP + "mace_mp_0b2/mace-medium-density-agnesi-stress.model",
        "MIT",
        "a90be07c8aa6623c390fcc4653d3e319c4a356f8b4a53d323f96b2012d375caf",
    ),
    "mace-mp-0b2-large": MaceFile(
        MACE_MP + "mace_mp_0b2/mace-large-density-agnesi-stress.model",
        "MIT",
        "348390e758e1c90011c7675e864850f8e9c5b3e7c217f79a2b4bad1baaa657ad",
    ),
    "mace-mp-0b3": MaceFile(
        MACE_MP + "mace_mp_0b3/mace-mp-0b3-medium.model",
        "MIT",
        "2f2be696351ac9e94fbe01cdfb6f017679acdbd2db7645209ef55fec9826b012",
    ),
    "mace-mpa-0": MaceFile(
        MACE_MP + "mace_mpa_0/mace-mpa-0-medium.model",
        "MIT",
        "75428afe3a1d7d8062e19bcaabd5c433623cabf308242ec9fb493e38604fb638",
    ),
    "mace-omat-0-small": MaceFile(
        MACE_MP + "mace_omat_0/mace-omat-0-small.model",
        ASL,
        "0abfde07862cf1e93b8b4d03cb702f29ce9c344ff2fc4de2ec0d7166d6c113a5",
    ),
    "mace-omat-0-medium": MaceFile(
        MACE_MP + "mace_omat_0/mace-omat-0-medium.model",
        ASL,
        "d4b14be9afa294eebdbe31a0280b26a0fa29715771e978cbfd3ca24e0d90307a",
    ),
    "mace-matpes-pbe-0": MaceFile(
        FOUNDATIONS + "mace_matpes_0/MACE-matpes-pbe-omat-ft.model",
        ASL,
        "e618ad582b84239905b9c3b77ce6e9ce111b0ecd1533223a1a6aac7a696b8aa0",
    ),
    "mace-matpes-r2scan-0": MaceFile(
        FOUNDATIONS + "mace_matpes_0/MACE-matpes-r2scan-omat-ft.model",
        ASL,
        "8f147ecffa1d06a696e5648b13b81abda9c96fda9d0fb3faba3cd3fb27d9bba9",
    ),
    "mace-mh-0": MaceFile(
        FOUNDATIONS + "mace_mh_1/mace-mh-0.model",
        ASL,
        "d62ff8f293664e6556cfa49364b28ee72a70cf1e6150f3c111a578397fed609d",
        with_dispersion=("omol", "spice_wB97M", "rgd1_b3lyp"),
    ),
    "mace-off23-small": MaceFile(
        MACE_OFF + "MACE-OFF23_small.model",
        ASL,
        "165cce4cfec5a34b9c64d4ebf95de15d71106bb584b7291c8470f0749977c46f",
        ORGANIC,
        with_dispersion=(None,),
    ),
    "mace-off23-medium": MaceFile(
        MACE_OFF + "MACE-OFF23_medium.model",
        ASL,
        "4842c52ad210d6e1f84d6cf1ffa70fae25a7e0d755ed55cf223f43913f587db7",
        ORGANIC,
        with_dispersion=(None,),
    ),
    "mace-off23-large": MaceFile(
        MACE_OFF + "MACE-OFF23_large.model",
        ASL,
        "a29e397dbf3e7a24ac50a9b0dfc919bd5a62efa346f5895a6237b0950c1d76f4",
        ORGANIC,
        with_dispersion=(None,),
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
REFUSED = ("mace-mh-1", "mh-1")  # its radial networks take both elements, in their order, so no table serves


def holds_dispersion(sha256: str, head: str | None) -> bool:
    """Whether this head of a published file was trained on energies with dispersion, whatever its name."""
    return any(model.sha256 == sha256 and head in model.with_dispersion for model in MODELS.values())


def trained_elements(sha256: str, numbers: list[int]) -> list[int]:
    """Of those that a file has weights for. A published one may have them for every element."""
    published = [model.elements.numbers for model in MODELS.values() if model.sha256 == sha256]
    return [number for number in numbers if all(number in trained for trained in published)]


def check_not_damaged(name: str, sha256: str) -> None:
    """A Nequix file has no checksum of its own, so one under a published name is held to that file's."""
    published = MODELS.get(name.removesuffix(".nqx"))
    if isinstance(published, NequixFile) and published.sha256 != sha256:
        raise InputError(
            "it differs from the published file of that name. "
            "Download it again, or rename it if it is your own"
        )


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
    if name in REFUSED:
        raise InputError(
            f"the fused engine does not support {model}, whose radial networks depend on the elements. "
            "Use mace-mh-0, or pass mace-torch's ASE calculator to cellsmith.relax in Python"
        )
    message = f"the model {model} is neither a file nor one of: {', '.join(MODELS)}"
    if name.startswith("sevennet-"):
        message += f". For another of SevenNet's, give the file that `sevenn checkpoint {model}` fetches"
    raise InputError(message)
