"""The families of encoders, one in each file."""

from nybble.models.encoders.bert import Bert, DistilBert, Roberta
from nybble.models.encoders.modernbert import ModernBert
from nybble.models.encoders.mpnet import Mpnet
from nybble.models.encoders.nomic_bert import NomicBert
from nybble.models.layers.encoder import Encoder

ENCODERS: dict[str, type[Encoder]] = {
    model_type: family
    for family in (Bert, Roberta, DistilBert, Mpnet, ModernBert, NomicBert)
    for model_type in family.model_types
}
GGUF_ENCODERS = {name: family for family in (Bert, NomicBert) for name in family.gguf.names}
ENCODER_NAMES = frozenset([*ENCODERS, *GGUF_ENCODERS])
