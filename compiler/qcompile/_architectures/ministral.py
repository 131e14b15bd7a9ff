"""Ministral 8B: the name that transformers gives a Mistral whose layer_types let only some layers slide."""

from qcompile._architectures import mistral

MODEL_TYPE = "ministral"
CLASS = "MinistralForCausalLM"
DEFAULTS = mistral.DEFAULTS
describe = mistral.describe
