"""Write two pixels of a convolution's output into an empty map, and train the convolution."""

import torch
from torch import Tensor, nn

from scatterzoo.layers import gather_nd, scatter_nd_update

READ = torch.tensor([[0, 0, 0], [0, 3, 4]])  # (image, row, column) in the convolution's output
WRITE = torch.tensor([[0, 1, 1], [0, 7, 2]])  # and in the map


def loss_of(conv: nn.Module, image: Tensor, base: Tensor) -> Tensor:
    features = conv(image).permute(0, 2, 3, 1)  # [1, 8, 8, 1]
    pixels = gather_nd(features, READ)  # [2, 1]
    return scatter_nd_update(base, WRITE, pixels).sigmoid().mean()


def main() -> float:
    """Returns the final loss. The 98 untouched pixels stay at sigmoid(0), so 0.49 is the floor."""
    torch.manual_seed(0)
    conv, image = nn.Conv2d(1, 1, 3), torch.randn(1, 1, 10, 10)
    base = torch.zeros(1, 10, 10, 1, requires_grad=True)

    first = loss_of(conv, image, base)
    weight_grad, base_grad = torch.autograd.grad(first, [conv.weight, base])
    print(f"gradient norm of the convolution's weights: {weight_grad.norm():.4f}")
    print("gradient of the base where it was overwritten:", gather_nd(base_grad, WRITE).tolist())

    optimizer = torch.optim.Adam(conv.parameters(), lr=0.1)
    for _ in range(50):
        optimizer.zero_grad()
        loss = loss_of(conv, image, base.detach())
        loss.backward()
        optimizer.step()
    print(f"loss: {first.item():.4f} -> {loss.item():.4f} (the least possible is 0.49)")
    return loss.item()


if __name__ == "__main__":
    main()
