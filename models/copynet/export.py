"""A network's two halves as modules for ``torch.export``: the encoder, and one decoder step."""

import torch
from torch import Tensor, nn

from scatterzoo.models.copynet.model import CopyNet, Memory, RecurrentEncoder, State


class Encoder(nn.Module):
    """``source [B, S]`` and ``tags [B, F]`` to the fields of `Memory`, and the first state."""

    def __init__(self, network: CopyNet) -> None:
        super().__init__()
        self.network = network

    def forward(self, source: Tensor, tags: Tensor) -> tuple[tuple[Tensor, ...], State]:
        memory, state = self.network.encode(source, tags)
        return tuple(memory), state


class DecoderStep(nn.Module):
    """The last ``word [B]`` to the next one's log-probabilities ``[B, V + S]``, and a new state."""

    def __init__(self, network: CopyNet) -> None:
        super().__init__()
        self.network = network

    def forward(
        self, word: Tensor, memory: tuple[Tensor, ...], state: State
    ) -> tuple[Tensor, State]:
        encoded = Memory(*memory)
        output, state = self.network.decode(word[:, None], encoded, state)
        return self.network.log_probs(output, encoded.ids)[:, 0], state


class ExportableEncoder(RecurrentEncoder):
    """Exports as a loop, since exporting ``nn.LSTM`` or ``nn.GRU`` fixes the source's length.

    The exported loop is for inference: the ONNX exporter cannot take one that has a gradient.
    """

    def run(self, rnn: nn.Module, x: Tensor) -> Tensor:
        if not torch.compiler.is_exporting():
            return super().run(rnn, x)
        from torch._higher_order_ops import scan

        input_weight, hidden_weight, input_bias, hidden_bias = map(Tensor.detach, rnn.parameters())

        def step(state: State, given: Tensor) -> tuple[State, Tensor]:
            recurrent = state[0] @ hidden_weight.T + hidden_bias
            state = _lstm(given + recurrent, state[1]) if lstm else _gru(given, recurrent, state[0])
            return state, state[0].clone()

        lstm = isinstance(rnn, nn.LSTM)
        first = tuple(x.new_zeros(x.shape[0], hidden_weight.shape[1]) for _ in range(1 + lstm))
        inputs = x.detach().transpose(0, 1) @ input_weight.T + input_bias  # [S, B, gates]
        return scan(step, first, inputs)[1].transpose(0, 1)


def _lstm(gates: Tensor, cell: Tensor) -> State:
    i, f, g, o = gates.unflatten(-1, (4, -1)).unbind(-2)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def _gru(given: Tensor, recurrent: Tensor, hidden: Tensor) -> State:
    (r, z, n), (hr, hz, hn) = (x.unflatten(-1, (3, -1)).unbind(-2) for x in (given, recurrent))
    new = (n + (r + hr).sigmoid() * hn).tanh()
    return (new + (z + hz).sigmoid() * (hidden - new),)
