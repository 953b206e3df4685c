"""One writer per checkpoint format: the inverse of its reader in `quant.formats`."""

from nybble.quant.writers.awq import AwqWriter
from nybble.quant.writers.base import Writer
from nybble.quant.writers.bitsandbytes import BitsAndBytesWriter
from nybble.quant.writers.compressed_tensors import CompressedTensorsWriter
from nybble.quant.writers.gptq import GptqWriter
from nybble.quant.writers.mxfp4 import Mxfp4Writer
from nybble.quant.writers.trellis import TrellisWriter

WRITERS: dict[str, Writer] = {
    "compressed-tensors": CompressedTensorsWriter(),
    "gptq": GptqWriter(),
    "awq": AwqWriter(),
    "bitsandbytes": BitsAndBytesWriter(),
    "mxfp4": Mxfp4Writer(),
    "trellis": TrellisWriter(),
}
