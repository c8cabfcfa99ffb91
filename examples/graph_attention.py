"""Attention over a graph's edges with scatter_softmax.

Each node must report the colour of its one marked neighbour. Averaging over the neighbours blurs
that colour with the others; attention learns to look for the mark.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scatterzoo.layers import scatter, scatter_softmax

COLOURS = 4


class GraphAttention(nn.Module):
    def __init__(self, features: int, classes: int, heads: int = 2, width: int = 8) -> None:
        super().__init__()
        self.heads = heads
        self.score = nn.Linear(2 * features, heads)
        self.value = nn.Linear(features, heads * width)
        self.classify = nn.Linear(heads * width, classes)

    def forward(self, x: Tensor, sender: Tensor, receiver: Tensor, attend: bool = True) -> Tensor:
        scores = F.leaky_relu(self.score(torch.cat([x[sender], x[receiver]], dim=1)))  # [E, heads]
        # Each node's incoming edges get weights that sum to 1, however many there are.
        weights = scatter_softmax(scores if attend else 0 * scores, receiver, dim_size=len(x))
        values = self.value(x[sender]).unflatten(1, (self.heads, -1))  # [E, heads, width]
        received = scatter(weights[..., None] * values, receiver, dim_size=len(x))
        return self.classify(received.flatten(1))


def random_graph(nodes: int = 200, marked: int = 50) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Node features, each edge's sender and receiver, and each node's label."""
    colour = torch.randint(COLOURS, (nodes,))
    x = torch.cat([F.one_hot(colour, COLOURS), torch.arange(nodes)[:, None] < marked], dim=1)
    informant = torch.randint(marked, (nodes,))
    sender = torch.cat([informant, torch.randint(marked, nodes, (6 * nodes,))])
    receiver = torch.cat([torch.arange(nodes), torch.randint(nodes, (6 * nodes,))])
    return x.float(), sender, receiver, colour[informant]


def accuracy_after_training(attend: bool) -> float:
    torch.manual_seed(0)
    model = GraphAttention(COLOURS + 1, COLOURS)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(80):
        *graph, labels = random_graph()
        optimizer.zero_grad()
        F.cross_entropy(model(*graph, attend), labels).backward()
        optimizer.step()
    *graph, labels = random_graph()
    return (model(*graph, attend).argmax(1) == labels).float().mean().item()


def main() -> float:
    """Returns the accuracy with attention on a new graph."""
    averaged, attended = accuracy_after_training(False), accuracy_after_training(True)
    print(f"accuracy on a new graph: {averaged:.0%} by averaging, {attended:.0%} with attention")
    return attended


if __name__ == "__main__":
    main()
