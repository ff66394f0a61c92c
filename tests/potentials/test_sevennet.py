"""The engine against the `sevenn` package and against finite differences."""

import ase.io
import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.calculators.calculator import CalculationFailed
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.optimize import BFGS
from e3nn import o3
from scipy.spatial.transform import Rotation
from sevenn.calculator import SevenNetCalculator
from support import data
from support.make_sevennet import newer_sevennet, random_sevennet
from support.structures import assert_agree, attached, awkward, crystals, distorted

import cellsmith
from cellsmith.potentials.catalogue import locate
from cellsmith.potentials.checkpoints import conventions
from cellsmith.potentials.checkpoints.clebsch_gordan import clebsch_gordan

TOLERANCES = (1e-5, 2e-4, 2e-5)  # eV/atom, eV/A, eV/A^3


def test_awkward_cells(model, sevenn):
    cases = [atoms for name, atoms in awkward().items() if name not in ("large", "tiny", "atom")]
    for result in cellsmith.evaluate(cases + crystals(6), model):
        assert_agree(result, sevenn, *TOLERANCES)


@pytest.mark.parametrize(("name", "frames"), [("wbm-500.extxyz", "::10"), ("hard.extxyz", "::7")])
def test_public_structures(model, sevenn, name, frames):
    """benchmarks/relax_quality.py compares them all."""
    for result in cellsmith.evaluate(ase.io.read(data(name), frames), model):
        assert_agree(result, sevenn, *TOLERANCES)


def test_forces_and_stress_are_the_energys_derivatives(model64):
    for atoms in crystals(5)[1::3]:
        atoms.calc = cellsmith.Calculator(model64)
        np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), atol=1e-7)
        np.testing.assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-6), atol=1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_rotating_renumbering_and_repeating_change_nothing(model64, seed):
    atoms = crystals(5, seed)[4]
    turn, order = Rotation.random(rng=seed).as_matrix(), np.random.default_rng(seed).permutation(len(atoms))
    other = atoms[order]
    other.set_cell(atoms.cell @ turn, scale_atoms=True)
    a, b = cellsmith.evaluate([atoms, other * (2, 1, 1)], model64)
    assert b.get_potential_energy() == pytest.approx(2 * a.get_potential_energy(), abs=1e-5)
    np.testing.assert_allclose(b.get_forces()[: len(a)], a.get_forces()[order] @ turn, atol=1e-6)


@pytest.mark.parametrize(("name", "head"), [("sevennet-l3i5", None), ("sevennet-mf-0", "R2SCAN")])
def test_other_published_models(name, head):
    theirs = SevenNetCalculator(str(locate(name)[1]), device="cpu", modal=head)
    for result in cellsmith.evaluate(crystals(3), cellsmith.load_model(name, "cpu", head=head)):
        assert_agree(result, theirs, *TOLERANCES)


def test_the_architecture_of_omni(tmp_path):
    """MF-ompa differs in its tasks, and OMat is like l3i5. benchmarks/models.py has all at full width."""
    path = newer_sevennet(tmp_path / "omni.pth", "sevennet-omni", narrowing=16)
    theirs = SevenNetCalculator(str(path), device="cpu", modal="mpa")
    forces = []
    for head in ("mpa", "omol25_low"):
        theirs.modal = head
        theirs.reset()
        (result,) = cellsmith.evaluate(crystals(2)[1], path, device="cpu", head=head)
        assert_agree(result, theirs, *TOLERANCES)
        forces.append(result.get_forces())
    assert np.abs(forces[0] - forces[1]).max() > 100 * TOLERANCES[1]


def test_a_model_with_heads_lists_them():
    with pytest.raises(cellsmith.InputError, match="--head: R2SCAN, PBE"):
        cellsmith.load_model("sevennet-mf-0")


@pytest.mark.parametrize(
    "changes",
    [
        {"is_parity": True},
        {"is_parity": False, "use_bias_in_linear": True, "lmax_edge": 2},  # only one layer reads l = 2
    ],
)
def test_a_users_own_checkpoint(tmp_path, changes):
    path = random_sevennet(tmp_path / "own.pth", **changes)
    theirs = SevenNetCalculator(str(path), device="cpu")
    for result in cellsmith.evaluate(crystals(2), cellsmith.load_model(path, "cpu")):
        assert np.abs(result.get_forces()).max() > 1e-3
        assert_agree(result, theirs, 2e-6, 1e-5, 2e-6)


@pytest.mark.parametrize(
    "library", [{"use_flash_tp": True}, {"use_oeq": True}, {"cuequivariance_config": {"use": True}}]
)
def test_a_checkpoint_trained_with_fused_kernels(tmp_path, library):
    """Such a file holds the same weights, without e3nn's coefficients."""
    checkpoint = torch.load(random_sevennet(tmp_path / "e3nn.pth", is_parity=True), weights_only=False)
    weights = {
        key: value for key, value in checkpoint["model_state_dict"].items() if ".convolution." not in key
    }
    assert any("_w3j" in key for key in checkpoint["model_state_dict"].keys() - weights.keys())
    torch.save(
        {"config": checkpoint["config"] | library, "model_state_dict": weights}, tmp_path / "fused.pth"
    )
    theirs = SevenNetCalculator(str(tmp_path / "fused.pth"), device="cpu")
    for result in cellsmith.evaluate(crystals(2), tmp_path / "fused.pth"):
        assert_agree(result, theirs, 2e-6, 1e-5, 2e-6)


def test_a_checkpoint_in_flashtps_layout():
    path = data("faults/sevennet_flash_layout.pth")
    alloy = distorted(bulk("Cu", cubic=True), 0, rattle=0.2)
    alloy.symbols = "AuNiCu2"
    assert_agree(
        cellsmith.evaluate(alloy, path)[0], SevenNetCalculator(str(path), device="cpu"), 1e-6, 2e-6, 1e-6
    )


def test_our_constants_are_e3nns():
    from e3nn.math import normalize2mom

    for l1, l2 in np.ndindex(5, 5):
        for l3 in range(abs(l1 - l2), l1 + l2 + 1):
            exact = o3.wigner_3j(l1, l2, l3, dtype=torch.float64)
            np.testing.assert_allclose(clebsch_gordan(l1, l2, l3), exact, atol=1e-14)
    for name, function in conventions.FUNCTIONS.items():
        assert conventions.activation(name).gain == pytest.approx(normalize2mom(function).cst, rel=1e-12)


def test_an_unsupported_part_is_named(tmp_path):
    readout = {"readout_as_fcn": True, "readout_fcn_activation": "relu", "readout_fcn_hidden_neurons": [4]}
    with pytest.raises(cellsmith.InputError, match=r"readout_as_fcn.*ASE calculator"):
        cellsmith.load_model(random_sevennet(tmp_path / "own.pth", **readout))


def test_the_calculator_serves_ase(model, sevenn):
    calculator = cellsmith.Calculator(model)
    for atoms in (crystals(1)[0], crystals(5)[4]):  # the second needs a larger batch
        atoms.calc = calculator
        assert BFGS(atoms, logfile=None).run(fmax=0.02, steps=50)
        assert np.abs(attached(atoms, sevenn).get_forces()).max() < 0.021
    atoms.positions[1] = atoms.positions[0]
    with pytest.raises(CalculationFailed, match="overlap"):
        atoms.get_forces()
