"""One reversible description of each architecture: config keys <-> `Arch`, and tensor names <-> parameters.

`architecture.py` explains the notation. To add one, describe it beside its kind and list it here.
"""

from dataclasses import replace

from bertgpt.checkpoints.hf.architectures.architecture import (
    ACTIVATIONS,
    Architecture,
    Config,
    TaskHead,
    hf_activation,
    our_activation,
)
from bertgpt.checkpoints.hf.architectures.decoders import GPT2, LLAMA, QWEN3, QWEN3_MOE
from bertgpt.checkpoints.hf.architectures.encoder_decoders import BART, T5
from bertgpt.checkpoints.hf.architectures.encoders import BERT, DISTILBERT, ELECTRA, MODERNBERT, ROBERTA

__all__ = [
    "ACTIVATIONS",
    "ARCHITECTURES",
    "HEAD_CLASSES",
    "Architecture",
    "Config",
    "TaskHead",
    "hf_activation",
    "our_activation",
]

# By `model_type`. An export takes the first that can express the model.
ARCHITECTURES = {
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": replace(ROBERTA, stem="XLMRoberta"),
    "distilbert": DISTILBERT,
    "modernbert": MODERNBERT,
    "gpt2": GPT2,
    "llama": LLAMA,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "t5": T5,
    "bart": BART,
    "electra": ELECTRA,
}
HEAD_CLASSES = {"classify": "ForSequenceClassification", "tag": "ForTokenClassification", "qa": "ForQuestionAnswering"}
