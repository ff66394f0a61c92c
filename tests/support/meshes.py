"""Reads exported meshes with trimesh, and checks them."""

import trimesh


def corner_links(mesh):
    """Pairs of triangles' corners that are at one vertex and have an edge in common."""
    pairs, shared = mesh.face_adjacency, mesh.face_adjacency_edges
    places = (mesh.faces[pairs][:, None] == shared[..., None, None]).argmax(-1)
    return (3 * pairs[:, None] + places).reshape(-1, 2)


def closed_mesh(path):
    """Every edge has two triangles that agree, and the triangles around each vertex form one fan."""
    mesh = trimesh.load(path, force="mesh")
    assert mesh.is_watertight and mesh.is_winding_consistent and mesh.area_faces.min() > 0
    fans = trimesh.graph.connected_component_labels(corner_links(mesh), 3 * len(mesh.faces))
    assert fans.max() + 1 == len(mesh.vertices)
    return mesh
