"""Choose 4 of 50 columns with ``topk_mask``, while training the network that reads them.

The network sees four columns at a time. The others still get a gradient, which says whether they
would have helped, so a random choice turns into the four columns that decide the target.
"""

import torch
from torch import nn

from scatterzoo.layers import temperature_at, topk_mask

COLUMNS, STEPS = 50, 400
USEFUL = [7, 19, 31, 44]


def main() -> float:
    torch.manual_seed(0)
    table = torch.randn(4000, COLUMNS)
    a, b, c, d = table[:, USEFUL].T
    target = a + b.sin() - c.relu() + d * a.sigmoid()

    scores = nn.Parameter(torch.zeros(COLUMNS))
    network = nn.Sequential(nn.Linear(COLUMNS, 32), nn.ReLU(), nn.Linear(32, 1))
    groups = [{"params": network.parameters()}, {"params": [scores], "lr": 0.05}]
    optimizer = torch.optim.Adam(groups, lr=0.01)
    for step in range(STEPS):
        rows = torch.randint(len(table), (64,))
        mask = topk_mask(  # Each row draws its own four columns, so that all of them get tried.
            scores.expand(len(rows), COLUMNS),
            len(USEFUL),
            method="gumbel",
            temperature=temperature_at(step, start=2.0, end=0.5, steps=STEPS),
            training=True,
        )
        loss = nn.functional.mse_loss(network(table[rows] * mask).squeeze(-1), target[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    chosen = topk_mask(scores, len(USEFUL)).nonzero().flatten().tolist()
    print(f"chose columns {chosen}; the target depends on {USEFUL}")
    return len(set(chosen) & set(USEFUL)) / len(USEFUL)


if __name__ == "__main__":
    main()
