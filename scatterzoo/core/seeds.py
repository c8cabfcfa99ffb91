"""Random streams that are functions of a few keys, such as the seed, the step and the rank."""

import numpy as np
import torch


def derive_seed(*keys: int | str) -> int:
    """A 63-bit seed that depends on every key, and is the same in every process."""
    numbers = [int.from_bytes(key.encode(), "big") if isinstance(key, str) else key for key in keys]
    entropy = np.random.SeedSequence([len(numbers), *numbers])
    return int(entropy.generate_state(1, np.uint64)[0]) >> 1


def seeded(*keys: int | str) -> torch.Generator:
    """A CPU generator whose stream depends only on ``keys``."""
    return torch.Generator().manual_seed(derive_seed(*keys))
