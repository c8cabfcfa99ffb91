"""The networks against plain loops, finite differences and the papers' own counts."""

import pytest
import torch
from torch import nn

from scatterzoo.models.copynet.model import START, Config, RecurrentEncoder, coverage_loss


def test_the_loss_is_read_from_a_distribution_that_sums_to_one(network, batch):
    source, target, tags = batch
    output = network.teacher_force(source, target, tags)
    log_probs = network.log_probs(output, source, 10)
    torch.testing.assert_close(log_probs.exp().sum(-1), torch.ones(3, 5))
    assert log_probs[1:, :, 7:].isneginf().all(), "another row's unknown words"
    words = target if network.config.copy else target.where(target < 7, 1)
    expected = -log_probs.gather(2, words[..., None])[..., 0] * (target != 0)
    torch.testing.assert_close(network.nll(output, source, target, "none"), expected)
    torch.testing.assert_close(network.loss(*batch), expected.sum() / 10)
    torch.testing.assert_close(network(*batch)[..., :10], log_probs)


def test_only_copying_produces_an_unknown_word(network, batch):
    output = network.teacher_force(*batch)
    unknown = network.log_probs(output, batch[0], 10)[0, :, 7:].exp()
    torch.testing.assert_close(network.copy_probs(output, batch[0])[0][:, [0, 2, 4]], unknown)


def test_one_step_at_a_time_equals_all_at_once(network, batch):
    source, target, tags = batch
    whole = network.teacher_force(source, target, tags)
    memory, state = network.encode(source, tags)
    for t in range(5):
        words = target[:, t - 1, None] if t else torch.full((3, 1), START)
        step, state = network.decode(words, memory, state)
        for part, expected in zip(step[:3], whole, strict=False):
            torch.testing.assert_close(part[:, 0], expected[:, t])


def test_padding_changes_nothing(network, batch):
    source, target, tags = batch
    padded = network.nll(network.teacher_force(source, target, tags), source, target, "none")[1, :3]
    source, tags, target = source[1:2, :3], tags[1:2, :1], target[1:2, :3]
    alone = network.nll(network.teacher_force(source, target, tags), source, target, "none")[0]
    torch.testing.assert_close(padded, alone)


def test_gradients_match_finite_differences(network, batch):
    network = network.double()

    def loss():
        output = network.teacher_force(*batch)
        return network.nll(output, batch[0], batch[1]) + output.attention.square().mean()

    loss().backward()
    for name, parameter in network.named_parameters():
        direction = torch.randn_like(parameter)
        if name == "embedding.weight":
            direction[0] = 0  # padding
        with torch.no_grad():
            parameter += 1e-6 * direction
            above = loss()
            parameter -= 2e-6 * direction
            below = loss()
            parameter += 1e-6 * direction
        slope = float((parameter.grad * direction).sum())
        assert slope == pytest.approx(float(above - below) / 2e-6, rel=1e-3, abs=1e-7), name


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_the_encoder_equals_a_packed_bidirectional_one(cell):
    encoder = RecurrentEncoder(
        Config(encoder_cell=cell, embedding_size=3, encoder_size=8, dropout=0.0)
    )
    packed = (nn.GRU if cell == "gru" else nn.LSTM)(3, 4, batch_first=True, bidirectional=True)
    backwards = {f"{k}_reverse": v for k, v in encoder.backwards[0].state_dict().items()}
    packed.load_state_dict(encoder.forwards[0].state_dict() | backwards)
    x, lengths = torch.randn(3, 5, 3), torch.tensor([5, 2, 1])
    mask = torch.arange(5) < lengths[:, None]
    states, summary = encoder(x, mask)
    expected, last = packed(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))
    expected = nn.utils.rnn.pad_packed_sequence(expected, batch_first=True)[0]
    torch.testing.assert_close(states[mask], expected[mask])
    torch.testing.assert_close(summary, torch.cat(list(last if cell == "gru" else last[0]), -1))


def test_the_copynet_decoder_follows_the_papers_equations(make_network, batch):
    network = make_network(cursor=False)
    source, target, tags = (x[:1] for x in batch)
    output, decoder = network.teacher_force(source, target, tags), network.decoder
    memory, (s, *_) = network.encode(source, tags)
    h, s, previous = memory.states[0], s[0], START
    for t, word in enumerate(target[0].tolist()):
        attentive = (decoder.attention_keys(h) @ s / 2).softmax(0) @ h
        weights = (decoder.copy_keys(h).tanh() @ s).exp() * (source[0] == previous)
        selective = weights @ h / weights.sum() if weights.any() else torch.zeros(6)
        embedded = network.embedding.weight[previous if previous < 7 else 1] + memory.tags[0, 0]
        s, previous = decoder.cell(torch.cat([embedded, attentive, selective]), s), word
        torch.testing.assert_close(output.hidden[0, t], s)
        torch.testing.assert_close(output.copy_logits[0, t], decoder.copy_keys(h).tanh() @ s)


@pytest.mark.parametrize(("generate_bias", "position"), [(-50.0, 4), (50.0, 1)])
def test_the_cursor_moves_past_a_copy_and_waits_at_a_generated_word(
    make_network, generate_bias, position
):
    network = make_network()
    network.decoder.generate.bias.data.fill_(generate_bias)
    memory, state = network.encode(torch.tensor([[7, 4, 8, 5, 3]]), torch.zeros(1, 0, dtype=int))
    _, (*_, cursor) = network.decode(torch.tensor([[START, 7, 5]]), memory, state)
    torch.testing.assert_close(cursor[0], torch.eye(5)[position])


def test_coverage_counts_earlier_steps_only():
    mask = torch.ones(1, 3, dtype=torch.bool)
    assert coverage_loss(torch.eye(3)[None], mask) == 0
    attention = torch.tensor([[[1.0, 0.0], [0.25, 0.75], [0.0, 1.0]]])
    assert float(coverage_loss(attention, mask)) == pytest.approx((0 + 0.25 + 0.75) / 3)
    assert float(coverage_loss(attention, torch.tensor([[True, True, False]]))) == 0.125


def test_a_saturated_gate_leaves_the_loss_and_gradient_finite(make_network, batch):
    network = make_network(decoder="pointer")
    output = network.teacher_force(*batch)
    gate = torch.full((3, 5), 100.0, requires_grad=True)
    loss = network.nll(output._replace(gate_logits=gate), batch[0], batch[1])
    loss.backward()
    assert loss.isfinite()
    assert float(gate.grad[0, 1]) == pytest.approx(1 / 10), "the gradient reopens the gate"


def test_the_summariser_has_the_papers_parameter_count(build, tmp_path):
    from scatterzoo.models.copynet.module import CopyTask

    (tmp_path / "a.csv").write_text("article,highlights\na,b\nc,d\ne,f\n")
    task, _ = build("experiment=pointer_cnndm_paper", f"data.train={tmp_path}/a.csv")
    settings = task.settings | {"vocabulary": [str(i) for i in range(50_000 - 4)]}

    def count(**changes):
        with torch.device("meta"):
            parameters = CopyTask(**settings | changes).named_parameters()
        # PyTorch's LSTMs have two bias vectors where TensorFlow's have one.
        return sum(p.numel() for name, p in parameters if "bias_hh" not in name)

    assert count(copy=False, coverage_from=None) == 21_499_600
    assert count(coverage_from=None) == 21_499_600 + 1_153
    assert count() == 21_499_600 + 1_153 + 512
