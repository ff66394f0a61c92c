"""`cellsmith neb`: from files to files, alone and on ranks, stopped and resumed."""

import json

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from support.bands import adatom, morse, vacancy
from support.processes import call, forked_ranks

import cellsmith
from cellsmith.atoms.bands import job

MORSE = morse()


def small(seed):
    return vacancy((2, 1, 1), seed)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_command_reports_each_band_in_order_and_a_bad_one_fails_alone(tmp_path):
    start, end = small(0)
    start.info["id"] = "hop $x^$"
    ase.io.write("in.extxyz", [start, end, start, bulk("Al"), start])
    (tmp_path / "damaged.cif").write_text("data_x\n")
    start.write("start.vasp")
    end.write("end.cif")
    command = ["neb", "in.extxyz", "damaged.cif", "start.vasp", "end.cif", "--images", 3, "--plot", "b.png"]
    done = call(*command, "--json")
    summary = json.loads(done.out, parse_constant=pytest.fail)
    assert done.status == 1 and "other atoms: Cu7 and Al" in done.err and "damaged.cif" in done.err
    assert [summary[key] for key in ("converged", "failed", "unreadable")] == [2, 1, 1]
    first, failed, last = summary["bands"]
    assert (first["id"], failed["barrier"], last["index"]) == ("hop $x^$", None, 3)
    assert first["barrier"] == pytest.approx(last["barrier"], abs=2e-3)

    images = ase.io.read("bands.extxyz", ":")
    assert [image.info["band"] for image in images] == [0] * 5 + [1] * 2 + [3] * 5
    energies = [image.get_potential_energy() for image in images[:5]]
    assert max(energies) - energies[0] == first["barrier"] == images[2].info["barrier"]
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")

    assert call(*command).status == 2
    again = json.loads(call(*command, "--json", "--resume").out)
    assert again["finished_before"] and (again["bands"], again["unreadable"]) == (summary["bands"], 1)
    printed = call(*command, "--resume").out
    assert f"hop $x^$: {first['barrier']:.3f} eV forward" in printed and "failed: the ends have" in printed
    assert "images" in call(*command, "--resume", "--images", 4).err


def test_an_odd_number_of_structures_is_refused(tmp_path):
    ase.io.write("in.extxyz", [*small(0), bulk("Cu")])
    done = call("neb", "in.extxyz")
    assert done.status == 2 and "odd number: 3" in done.err
    assert [path.name for path in tmp_path.iterdir()] == ["in.extxyz"]


@pytest.mark.parametrize(("output", "format"), [("out.db", None), ("out.cif", None), ("out", "poscar")])
def test_other_formats_hold_the_bands_too(output, format, tmp_path):
    ase.io.write("in.extxyz", [*adatom(), *small(0)])
    first, again = (
        cellsmith.neb_files("in.extxyz", output, MORSE, images=2, output_format=format, resume=True)
        for _ in range(2)
    )
    assert again.finished_before and again.bands == first.bands and len(first.bands) == 2
    if format:
        names = [f"band{band}_0{image}.vasp" for band in range(2) for image in range(4)]
        assert sorted(path.name for path in (tmp_path / output).glob("*.vasp")) == names


def test_a_stopped_job_goes_on_with_the_bands_that_it_lacks(tmp_path, monkeypatch):
    ase.io.write("in.extxyz", [atoms for seed in range(3) for atoms in small(seed)])
    cellsmith.neb_files("in.extxyz", "whole.extxyz", MORSE)
    packed = job._packed
    finished = []

    def stopping(band):
        finished.append(band.index)
        if len(finished) == 2:
            raise KeyboardInterrupt
        return packed(band)

    monkeypatch.setattr(job, "_packed", stopping)
    with pytest.raises(KeyboardInterrupt):
        cellsmith.neb_files("in.extxyz", "out.extxyz", MORSE)
    cellsmith.neb_files("in.extxyz", "out.extxyz", MORSE, resume=True)
    assert finished.count(finished[0]) == 1
    assert (tmp_path / "out.extxyz").read_bytes() == (tmp_path / "whole.extxyz").read_bytes()


def test_ranks_write_what_one_process_does(tmp_path):
    ase.io.write("in.extxyz", [atoms for seed in range(3) for atoms in small(seed)])
    command = ["neb", tmp_path / "in.extxyz", "--images", 1, "-o"]
    ranks = forked_ranks(2, tmp_path / "log.txt", *command, tmp_path / "two.extxyz")
    assert call(*command, "one.extxyz").status == 0
    assert [rank.end()[0] for rank in ranks] == [0, 0]
    for one, two in zip(ase.io.read("one.extxyz", ":"), ase.io.read("two.extxyz", ":"), strict=True):
        np.testing.assert_array_equal(one.positions, two.positions)
