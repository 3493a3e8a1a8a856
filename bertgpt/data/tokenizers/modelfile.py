"""The fields of a SentencePiece `.model` file that we read or change. All others pass through untouched.

The library's own generated class demands a newer protobuf than Apache Beam allows.
"""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Types of piece.
NORMAL = 1
UNKNOWN = 2
CONTROL = 3

# Types of model.
UNIGRAM = 1
BPE = 2

# Each field's number, type and default.
_MESSAGES: dict[str, dict[str, tuple[int, str, str | None]]] = {
    "Piece": {"piece": (1, "string", None), "score": (2, "float", None), "type": (3, "int32", "1")},
    "Trainer": {
        "model_type": (3, "int32", "1"),
        "treat_whitespace_as_suffix": (24, "bool", None),
        "byte_fallback": (35, "bool", None),
    },
    "Normalizer": {
        "precompiled_charsmap": (2, "bytes", None),
        "add_dummy_prefix": (3, "bool", "true"),
        "remove_extra_whitespaces": (4, "bool", "true"),
    },
    "Model": {
        "pieces": (1, "Piece", None),
        "trainer_spec": (2, "Trainer", None),
        "normalizer_spec": (3, "Normalizer", None),
    },
}


@functools.cache
def _model_class() -> Any:
    file: Any = descriptor_pb2.FileDescriptorProto(name="model.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind, default) in fields.items():
            field_type = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            label = "LABEL_REPEATED" if name == "pieces" else "LABEL_OPTIONAL"
            message.field.add(name=name, number=number, label=label, default_value=default, **field_type)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


def parse(content: bytes) -> Any:
    """The file as a protobuf message."""
    return _model_class().FromString(content)
