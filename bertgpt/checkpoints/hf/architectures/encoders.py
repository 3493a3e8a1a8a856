"""BERT, RoBERTa, ELECTRA, DistilBERT and ModernBERT."""

from typing import Any

from bertgpt.checkpoints.hf.architectures.architecture import (
    SIZES,
    SPANS,
    TAGGER,
    Architecture,
    Config,
    TaskHead,
    attention_names,
    hf_activation,
    layer_names,
    rope_parameters,
    rotary_base,
    shortest_pattern,
)
from bertgpt.model.arch import Filled
from bertgpt.utils.errors import require

_BERT_BLOCK = {"norm_position": "post", "embedding_norm": True, "output_transform": True, "output_bias": True}
_BERT_KEYS = SIZES | {
    "encoder_layers": ("num_hidden_layers", None),
    "activation": ("hidden_act", "gelu"),
    "norm_eps": ("layer_norm_eps", 1e-12),
    "token_types": ("type_vocab_size", 2),
    "dropout": ("hidden_dropout_prob", 0.1),
    "attention_dropout": ("attention_probs_dropout_prob", 0.1),
}
_BERT_REQUIRED = {"is_decoder": False, "position_embedding_type": "absolute", "tie_word_embeddings": True}
_BERT_EMBEDDINGS = {
    "embedding": "~embeddings.word_embeddings",
    "encoder/positions": "~embeddings.position_embeddings",
    "encoder/embedding_norm": "~embeddings.LayerNorm",
}
_BERT_BODY = {
    **_BERT_EMBEDDINGS,
    "encoder/types": "~embeddings.token_type_embeddings",
    **layer_names(
        "encoder",
        "~encoder.layer",
        **attention_names("self", "attention", "self.query self.key self.value output.dense"),
        self_norm="attention.output.LayerNorm",
        mlp__up="intermediate.dense",
        mlp__down="output.dense",
        mlp_norm="output.LayerNorm",
    ),
    "pooler": "~pooler.dense",
}

BERT = Architecture(
    "Bert",
    "bert.",
    "ForMaskedLM",
    fixed=_BERT_BLOCK,
    keys=_BERT_KEYS,
    required=_BERT_REQUIRED,
    names=_BERT_BODY
    | {
        "transform/dense": "cls.predictions.transform.dense",
        "transform/norm": "cls.predictions.transform.LayerNorm",
        "output": "cls.predictions",
        "head_next_sentence": "cls.seq_relationship",
    },
    copies={"cls.predictions.decoder.weight": "embedding", "cls.predictions.decoder.bias": "output/bias"},
    heads={
        "classify": TaskHead({"head": "classifier"}, "first", "pooler", pooler="tanh"),
        "tag": TAGGER,
        "qa": SPANS,
    },
)

_ROBERTA_CLASSIFIER = {"pooler": "classifier.dense", "head": "classifier.out_proj"}
ROBERTA = Architecture(
    "Roberta",
    "roberta.",
    "ForMaskedLM",
    fixed=_BERT_BLOCK,
    keys=_BERT_KEYS,
    required=_BERT_REQUIRED,
    # Positions count on from the pad token's id.
    read=lambda config: {
        "position_offset": config.get("pad_token_id", 1) + 1,
        "context": config["max_position_embeddings"] - config.get("pad_token_id", 1) - 1,
    },
    write=lambda arch: {"max_position_embeddings": arch.context + arch.position_offset},
    names=_BERT_BODY
    | {"transform/dense": "lm_head.dense", "transform/norm": "lm_head.layer_norm", "output": "lm_head"},
    copies={"lm_head.decoder.weight": "embedding", "lm_head.decoder.bias": "output/bias"},
    heads={"classify": TaskHead(_ROBERTA_CLASSIFIER, "first", "pooler", pooler="tanh"), "tag": TAGGER, "qa": SPANS},
)


def _read_electra(config: Config) -> dict[str, Any]:
    embedding_size = config.get("embedding_size", 128)
    require(embedding_size == config["hidden_size"], f"embedding_size={embedding_size} is not supported")
    return {}


# The discriminator. A classifier that is fine-tuned from it has BERT's head, and exports as BERT.
ELECTRA = Architecture(
    "Electra",
    "electra.",
    "ForMaskedLM",
    fixed=_BERT_BLOCK,
    keys=_BERT_KEYS,
    required=_BERT_REQUIRED,
    read=_read_electra,
    write=lambda arch: {"embedding_size": arch.width},
    names=_BERT_BODY
    | {"pooler": "discriminator_predictions.dense", "head_replaced": "discriminator_predictions.dense_prediction"},
    heads={"tag": TAGGER, "qa": SPANS},
)

DISTILBERT = Architecture(
    "DistilBert",
    "distilbert.",
    "ForMaskedLM",
    fixed=_BERT_BLOCK | {"norm_eps": 1e-12},
    keys=SIZES
    | {
        "width": ("dim", None),
        "heads": ("n_heads", None),
        "mlp_width": ("hidden_dim", None),
        "encoder_layers": ("n_layers", None),
        "activation": ("activation", "gelu"),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.1),
    },
    required={"tie_word_embeddings": True},
    names={
        **_BERT_EMBEDDINGS,
        **layer_names(
            "encoder",
            "~transformer.layer",
            **attention_names("self", "attention", "q_lin k_lin v_lin out_lin"),
            self_norm="sa_layer_norm",
            mlp__up="ffn.lin1",
            mlp__down="ffn.lin2",
            mlp_norm="output_layer_norm",
        ),
        "transform/dense": "vocab_transform",
        "transform/norm": "vocab_layer_norm",
        "output": "vocab_projector",
    },
    copies={"vocab_projector.weight": "embedding"},
    heads={
        "classify": TaskHead({"pooler": "pre_classifier", "head": "classifier"}, "first", "pooler", pooler="relu"),
        "tag": TAGGER,
        "qa": SPANS,
    },
)


def _read_modernbert(config: Config) -> dict[str, Any]:
    hidden = config.get("hidden_activation", "gelu")
    last = config.get("classifier_activation", "gelu")
    require(hidden == last, f"classifier_activation={last!r} beside hidden_activation={hidden!r} is not supported")

    layers = config["num_hidden_layers"]
    if layer_types := config.get("layer_types"):
        is_local = [layer_type == "sliding_attention" for layer_type in layer_types]
    else:
        global_every = config.get("global_attn_every_n_layers", 3)
        is_local = [layer % global_every > 0 for layer in range(layers)]
    pattern = shortest_pattern(is_local, layers)

    rope = config.get("rope_parameters") or {}
    global_base = rotary_base(rope.get("full_attention"), config, "global_rope_theta", 160_000)
    local_base = rotary_base(rope.get("sliding_attention"), config, "local_rope_theta", 10_000)
    window = config.get("local_attention", 128) // 2 + 1
    return {
        "windows": [window if local else 0 for local in pattern],
        "rotary_bases": [local_base if local else global_base for local in pattern],
    }


def _write_modernbert(arch: Filled) -> Config:
    windows = arch.each_layer(arch.windows)
    bases = arch.each_layer(arch.rotary_bases)
    layer_types = ["sliding_attention" if window else "full_attention" for window in windows]
    base_by_type = {"full_attention": bases[0], "sliding_attention": bases[0]}
    base_by_type.update(zip(layer_types, bases, strict=True))
    return {
        "layer_types": layer_types,
        "local_attention": 2 * (max(windows) - 1) if any(windows) else 128,
        "rope_parameters": {layer_type: rope_parameters(base) for layer_type, base in base_by_type.items()},
        "classifier_activation": hf_activation(arch.activation),
    }


_AFTER_TRANSFORM = TaskHead({"head": "classifier"}, through="transform")
MODERNBERT = Architecture(
    "ModernBert",
    "model.",
    "ForMaskedLM",
    fixed={"positions": "rotary", "embedding_norm": True, "gated": True, "bias": False, "output_transform": True},
    keys=SIZES
    | {
        "encoder_layers": ("num_hidden_layers", None),
        "activation": ("hidden_activation", "gelu"),
        "norm_eps": ("norm_eps", 1e-5),
        "output_bias": ("decoder_bias", True),
        "tied": ("tie_word_embeddings", True),
        "dropout": ("mlp_dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
    },
    required=dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), False),
    read=_read_modernbert,
    write=_write_modernbert,
    names={
        "embedding": "~embeddings.tok_embeddings",
        "encoder/embedding_norm": "~embeddings.norm",
        **layer_names(
            "encoder",
            "~layers",
            **attention_names("self", "attn", "Wqkv Wqkv Wqkv Wo"),
            self_norm="attn_norm",
            mlp__gate="mlp.Wi",
            mlp__up="mlp.Wi",
            mlp__down="mlp.Wo",
            mlp_norm="mlp_norm",
        ),
        "encoder/final_norm": "~final_norm",
        "transform/dense": "head.dense",
        "transform/norm": "head.norm",
        "output": "decoder",
    },
    copies={"decoder.weight": "embedding"},
    heads={
        "classify": TaskHead({"head": "classifier"}, "first", "transform"),
        "tag": _AFTER_TRANSFORM,
        "qa": _AFTER_TRANSFORM,
    },
)
