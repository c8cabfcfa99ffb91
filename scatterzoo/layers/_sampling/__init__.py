"""Reading and writing tensors at fractional positions, and the warps built on that."""

from scatterzoo.layers._sampling.functional import interpolate_index, sample, splat
from scatterzoo.layers._sampling.geometry import (
    affine_coords,
    off_image_share,
    projective_coords,
    similarity_matrix,
)
from scatterzoo.layers._sampling.landmarks import homography_from_corners, thin_plate_coords
from scatterzoo.layers._sampling.transformer import SpatialTransformer, Transformed
from scatterzoo.layers._sampling.warps import (
    warp_affine,
    warp_projective,
    warp_similarity,
    warp_thin_plate,
)

__all__ = [
    "SpatialTransformer",
    "Transformed",
    "affine_coords",
    "homography_from_corners",
    "interpolate_index",
    "off_image_share",
    "projective_coords",
    "sample",
    "similarity_matrix",
    "splat",
    "thin_plate_coords",
    "warp_affine",
    "warp_projective",
    "warp_similarity",
    "warp_thin_plate",
]
