"""What a 2D cell that was designed for plane strain does when it is made as a plate.

For one isotropic solid with holes, the compliance is (A - nu R) / E, where A depends on the shape alone, and
E and nu are the solid's in the plane (Cherkaev, Lurie and Milton). So one plane's tensor gives the other's.
"""

import numpy as np

from cellsmith.topology.result import Design

POISSON_TERM = np.array([[0, 1, 0], [1, 0, 0], [0, 0, -2]])  # R, in Voigt's order with engineering shear


def in_plane_stress(stiffness: np.ndarray, poisson: float) -> np.ndarray:
    """From that in plane strain, in multiples of the solid's Young's modulus. It may be singular."""
    shift = poisson / (1 - poisson) - poisson
    return np.linalg.solve(np.eye(3) / (1 - poisson**2) + shift * stiffness @ POISSON_TERM, stiffness)


def plate_note(design: Design) -> str:
    solid = design.settings.solid
    plate = solid.young * in_plane_stress(design.tensor / solid.young, solid.poisson)

    def constants(tensor: np.ndarray) -> str:
        return ", ".join(
            f"{name} = {value:.4g}" for name, value in design.physics.mean_moduli(tensor).items()
        )

    return (
        "The design's figures are for plane strain, in which the cell cannot thicken or thin. As a free plate"
        f" it has the mean {constants(plate)}, and not {constants(design.tensor)}. Design a plate with"
        " --plane stress."
    )
