"""From a crystal file to a printable block: python design_from_crystal.py silicon.extxyz silicon.stl"""

import sys

import cellsmith


def main(crystal, output, voxels=48):
    (found,) = cellsmith.elastic(crystal)
    solid = {"K": found.bulk_modulus["hill"], "G": found.shear_modulus["hill"]}  # GPa, of the polycrystal
    cell = cellsmith.design([voxels] * 3, solid=solid, target={"E": 30, "nu": 0.2}, spacing=10 / voxels)  # mm
    print(cell)
    cellsmith.export(cell, output, tile=(2, 2, 2), one_piece=True)


if __name__ == "__main__":
    main(*sys.argv[1:3])
