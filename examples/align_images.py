"""Align two images by gradient descent on the angle, scale and shift between them."""

import math

import torch

from scatterzoo.layers import affine_coords, similarity_matrix, warp_similarity

SIZE = 64


def scene(points: torch.Tensor) -> torch.Tensor:
    """Coloured blobs, worked out exactly at any points: [1, H, W, 2] -> [1, 3, H, W]."""
    generator = torch.Generator().manual_seed(0)
    centres = SIZE * (0.2 + 0.6 * torch.rand(24, 2, generator=generator))
    colours = torch.rand(24, 3, generator=generator)
    blobs = torch.exp(-(points[..., None, :] - centres).square().sum(-1) / 12)
    return (blobs @ colours).movedim(-1, 1)


def align(moving: torch.Tensor, fixed: torch.Tensor) -> dict[str, torch.Tensor]:
    """The arguments for `warp_similarity` that lay `moving` on `fixed`."""
    angle, log_scale, shift = (torch.zeros(shape, requires_grad=True) for shape in ((), (), (2,)))
    # A pixel's gradient sees only its neighbours, so start on small, blurred copies.
    for shrink in (8, 4, 2, 1):
        size = SIZE // shrink
        source, target = (
            warp_similarity(image, size, scale=1 / shrink, antialias=True)
            for image in (moving, fixed)
        )
        optimizer = torch.optim.Adam([angle, log_scale, shift], lr=0.003 * shrink)
        for _ in range(50):
            warped = warp_similarity(source, angle=angle, scale=log_scale.exp(), shift=shift * size)
            optimizer.zero_grad()
            (warped - target).square().mean().backward()
            optimizer.step()
    return {
        "angle": angle.detach(),
        "scale": log_scale.detach().exp(),
        "shift": shift.detach() * SIZE,
    }


def main() -> float:
    """Returns the largest distance, in pixels, between the true warp and the one found."""
    truth = affine_coords(similarity_matrix(SIZE, angle=0.4, scale=1.15, shift=(4.0, -6.0)), SIZE)
    moving, fixed = scene(affine_coords(torch.eye(2, 3), SIZE)), scene(truth)

    found = align(moving, fixed)

    error = (
        (affine_coords(similarity_matrix(SIZE, **found), SIZE) - truth).norm(dim=-1).max().item()
    )
    down, right = found["shift"].tolist()
    print(f"true:  {math.degrees(0.4):.2f} degrees, scale 1.150, 4.00 px down, -6.00 px right")
    print(
        f"found: {math.degrees(found['angle']):.2f} degrees, scale {found['scale']:.3f}, "
        f"{down:.2f} px down, {right:.2f} px right (at most {error:.2f} px off)"
    )
    return error


if __name__ == "__main__":
    main()
