"""From a model's settings to its untrained network."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from scatterzoo.data.text.tokens import Vocabulary
from scatterzoo.models.copynet.cursor import CursorDecoder
from scatterzoo.models.copynet.export import ExportableEncoder
from scatterzoo.models.copynet.model import CopyNet, CopyNetDecoder, PointerDecoder
from scatterzoo.models.copynet.transformer import (
    TransformerConfig,
    TransformerDecoder,
    TransformerEncoder,
)

EncoderName = Literal["gru", "lstm", "transformer"]
DecoderName = Literal["copynet", "pointer", "transformer"]


@dataclass(frozen=True)
class Architecture(TransformerConfig):
    """The sizes of all parts, and which of them to use."""

    encoder: EncoderName = "lstm"
    decoder: DecoderName = "copynet"
    cursor: bool = True


def network(settings: Mapping[str, Any]) -> CopyNet:
    """The network for the arguments of ``CopyTask``, with its ``vocabulary``."""
    vocabulary = Vocabulary(settings["vocabulary"])
    config = Architecture(
        **{f.name: settings[f.name] for f in fields(Architecture) if f.name in settings},
        vocabulary_size=len(vocabulary),
        encoder_cell=settings.get("encoder", Architecture.encoder),
        coverage=settings.get("coverage_from") is not None,
    )
    encoder = TransformerEncoder if config.encoder == "transformer" else ExportableEncoder
    decoder = {
        "copynet": CursorDecoder if config.copy and config.cursor else CopyNetDecoder,
        "pointer": PointerDecoder,
        "transformer": TransformerDecoder,
    }[config.decoder]
    built = CopyNet(config, encoder, decoder)
    built.vocabulary = vocabulary
    return built
