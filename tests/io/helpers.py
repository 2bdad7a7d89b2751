"""Affines for the geometry tests."""

import nibabel
from scipy.spatial.transform import Rotation


def make_oblique_affine(rotation_vector, spacing=(1, 1, 1)):
    """Return a RAS affine with a non-zero origin. `rotation_vector` is in degrees."""
    matrix = Rotation.from_rotvec(rotation_vector, degrees=True).as_matrix() * spacing
    return nibabel.affines.from_matvec(matrix, [7.0, -30, 12])


def make_random_affine(rng):
    """Return an affine with a random rotation, spacing and flips."""
    rotation_vector = rng.uniform(-100, 100, 3)
    signed_spacing = rng.uniform(0.5, 4, 3) * rng.choice([-1, 1], 3)
    return make_oblique_affine(rotation_vector, signed_spacing)
