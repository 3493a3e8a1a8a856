"""T5 and BART."""

from typing import Any

from bertgpt.checkpoints.hf.architectures.architecture import (
    SIZES,
    SPANS,
    Architecture,
    Config,
    TaskHead,
    attention_names,
    hf_activation,
    layer_names,
    our_activation,
)
from bertgpt.model.arch import Filled
from bertgpt.utils.errors import require


def _read_t5(config: Config) -> dict[str, Any]:
    mlp_type = config.get("feed_forward_proj") or "relu"
    activation = "gelu_new" if mlp_type == "gated-gelu" else mlp_type.removeprefix("gated-")
    activation = config.get("dense_act_fn") or activation
    tied = config.get("scale_decoder_outputs", True) and config.get("tie_word_embeddings") is not False
    return {
        "decoder_layers": config.get("num_decoder_layers") or config["num_layers"],
        "gated": config.get("is_gated_act", mlp_type.startswith("gated-")),
        "activation": our_activation(activation),
        "tied": tied,
        "scale_output": tied,
    }


def _write_t5(arch: Filled) -> Config:
    activation = hf_activation(arch.activation)
    mlp_type = f"gated-{activation}" if arch.gated else activation
    return {
        "num_decoder_layers": arch.decoder_layers,
        "feed_forward_proj": mlp_type.replace("gated-gelu_new", "gated-gelu"),
        "tie_word_embeddings": arch.tied,
        "is_encoder_decoder": True,
    }


def _t5_stack(stack: str, mlp: int, **cross_attention: str) -> dict[str, str]:
    """Returns the name table of a stack in which the MLP is sublayer number `mlp`."""
    return {
        f"{stack}/buckets": f"~{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
        **layer_names(
            stack,
            f"~{stack}.block",
            **attention_names("self", "layer.0.SelfAttention", "q k v o"),
            self_norm="layer.0.layer_norm",
            mlp__gate=f"layer.{mlp}.DenseReluDense.wi_0",
            mlp__up=f"layer.{mlp}.DenseReluDense.wi{{gated}}",
            mlp__down=f"layer.{mlp}.DenseReluDense.wo",
            mlp_norm=f"layer.{mlp}.layer_norm",
            **cross_attention,
        ),
        f"{stack}/final_norm": f"~{stack}.final_layer_norm",
    }


_CLASSIFICATION_HEAD = {"pooler": "classification_head.dense", "head": "classification_head.out_proj"}
_TIED_EMBEDDINGS = {r"(en|de)coder.embed_tokens.weight|lm_head.weight": "embedding"}
T5 = Architecture(
    "T5",
    "",
    "ForConditionalGeneration",
    fixed={"positions": "buckets", "norm": "rms", "bias": False, "attention_scale": 1.0},
    keys={
        "vocab_size": ("vocab_size", None),
        "width": ("d_model", None),
        "heads": ("num_heads", None),
        "head_size": ("d_kv", 64),
        "mlp_width": ("d_ff", None),
        "context": ("n_positions", 512),
        "encoder_layers": ("num_layers", None),
        "buckets": ("relative_attention_num_buckets", 32),
        "bucket_reach": ("relative_attention_max_distance", 128),
        "norm_eps": ("layer_norm_epsilon", 1e-6),
        "dropout": ("dropout_rate", 0.1),
    },
    read=_read_t5,
    write=_write_t5,
    names={
        "embedding": "~shared",
        **_t5_stack("encoder", 1),
        **_t5_stack(
            "decoder",
            2,
            **attention_names("cross", "layer.1.EncDecAttention", "q k v o"),
            cross_norm="layer.1.layer_norm",
        ),
        "output": "lm_head",
    },
    copies=_TIED_EMBEDDINGS,
    ignored=r".*EncDecAttention\.relative_attention_bias\.weight",
    heads={
        "classify": TaskHead(_CLASSIFICATION_HEAD, "last", "pooler", pooler="tanh", prefix="transformer."),
        "tag": TaskHead({"head": "classifier"}, prefix="transformer."),
        "qa": SPANS,
    },
)


def _read_bart(config: Config) -> dict[str, Any]:
    for key in ("attention_heads", "ffn_dim"):
        require(config[f"encoder_{key}"] == config[f"decoder_{key}"], f"stacks that differ in {key} are not supported")
    return {}


def _bart_stack(stack: str, **cross_attention: str) -> dict[str, str]:
    return {
        f"{stack}/positions": f"~{stack}.embed_positions",
        f"{stack}/embedding_norm": f"~{stack}.layernorm_embedding",
        **layer_names(
            stack,
            f"~{stack}.layers",
            **attention_names("self", "self_attn", "q_proj k_proj v_proj out_proj"),
            self_norm="self_attn_layer_norm",
            mlp__up="fc1",
            mlp__down="fc2",
            mlp_norm="final_layer_norm",
            **cross_attention,
        ),
    }


BART = Architecture(
    "Bart",
    "model.",
    "ForConditionalGeneration",
    fixed={"norm_position": "post", "embedding_norm": True, "position_offset": 2},
    keys=SIZES
    | {
        "width": ("d_model", None),
        "heads": ("encoder_attention_heads", None),
        "mlp_width": ("encoder_ffn_dim", None),
        "encoder_layers": ("encoder_layers", None),
        "decoder_layers": ("decoder_layers", None),
        "activation": ("activation_function", "gelu"),
        "scale_embedding": ("scale_embedding", False),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.0),
    },
    required={"tie_word_embeddings": True, "normalize_before": False, "add_final_layer_norm": False},
    read=_read_bart,
    write=lambda arch: {
        "decoder_attention_heads": arch.heads,
        "decoder_ffn_dim": arch.mlp_width,
        "is_encoder_decoder": True,
    },
    names={
        "embedding": "~shared",
        **_bart_stack("encoder"),
        **_bart_stack(
            "decoder",
            **attention_names("cross", "encoder_attn", "q_proj k_proj v_proj out_proj"),
            cross_norm="encoder_attn_layer_norm",
        ),
        "output/bias": "final_logits_bias",
    },
    copies=_TIED_EMBEDDINGS,
    ignored=r"(en|de)coder\.version|final_logits_bias",  # The bias is used unless it is all zeros.
    heads={"classify": TaskHead(_CLASSIFICATION_HEAD, "last", "pooler", pooler="tanh"), "qa": SPANS},
)
