"""Ministral 8B: Mistral with a window on only some layers. llama.cpp converts it to `llama`, with no window."""

from nybble.models.families.mistral import Mistral


class Ministral(Mistral):
    model_types = ("ministral",)
