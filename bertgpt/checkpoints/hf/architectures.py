"""One reversible description of each architecture: config keys <-> `Arch`, and tensor names <-> parameters.

In a name table, the left side is a parameter or module of ours, with `*` for "layers". The right side is its name in
Hugging Face's (HF's) files, with `{}` for the layer's number, `{expert}` for an expert's, and `~` for the base model's
prefix. Modules of ours that share an HF name are fused into one tensor there, in the order listed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from bertgpt.model.arch import Filled
from bertgpt.model.experts import Experts
from bertgpt.utils.errors import UserError, require

Config = dict[str, Any]

# HF's name, and ours. An export takes the first HF name that fits.
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class TaskHead:
    """What follows the body in an HF task class, such as `BertForSequenceClassification`."""

    names: dict[str, str]  # A name table, in which "head" is the classifier itself.
    pooling: Any = "token"  # This field and the next two are those of `Head`.
    through: Any = "none"
    bias: bool = True
    pooler: Any = None  # As in `Arch`.
    prefix: str | None = None  # The base model's prefix, where this class has another than the usual one.


@dataclass(frozen=True)
class Architecture:
    """A family of HF models, such as BERT or Llama."""

    stem: str  # How its class names begin.
    prefix: str  # Of the base model's tensors, in a class that has a head.
    language_model: str  # How the name of its class with an LM head ends.
    fixed: dict[str, Any]  # The `Arch` fields that its config has no key for.
    keys: dict[str, tuple[str, Any]]  # For each other `Arch` field: the HF key, and its default.
    names: dict[str, str]  # The name table.
    heads: dict[str, TaskHead]  # By task.
    required: Config = field(default_factory=dict)  # HF keys of which we implement only this one value.
    read: Callable[[Config], dict[str, Any]] = lambda config: {}  # Gives the `Arch` fields that `keys` cannot.
    write: Callable[[Filled], Config] = lambda arch: {}  # The inverse of `read`.
    copies: dict[str, str] = field(default_factory=dict)  # A pattern for tied tensors, and the parameter they repeat.
    ignored: str = ""  # A pattern for buffers, and for tensors that the HF model does not use either.
    transposed: bool = True  # Whether layers' matrices are stored (out, in).


def _layers(stack: str, hf_stack: str, **names: str) -> dict[str, str]:
    """Returns the name table of a stack's layers. The keyword `a__b` stands for our module `a/b`."""
    return {f"{stack}/*/{name.replace('__', '/')}": f"{hf_stack}.{{}}.{hf_name}" for name, hf_name in names.items()}


def _attention(module: str, hf_module: str, hf_projections: str) -> dict[str, str]:
    """Returns the keywords of `_layers` for an attention module's four projections."""
    pairs = zip(("query", "key", "value", "out"), hf_projections.split(), strict=True)
    return {f"{module}__{name}": f"{hf_module}.{hf_name}" for name, hf_name in pairs}


def _rotary_base(rope: Config | None, config: Config, old_key: str, default: float) -> float:
    """Returns RoPE's base frequency, which older configs hold under `old_key`."""
    rope = rope or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    require(rope_type == "default", f"rotary scaling of type {rope_type!r} is not supported")
    return rope.get("rope_theta") or config.get(old_key) or default


def _rope(base: float) -> Config:
    return {"rope_type": "default", "rope_theta": base}


_SIZES = {
    "vocab_size": ("vocab_size", None),
    "width": ("hidden_size", None),
    "heads": ("num_attention_heads", None),
    "mlp_width": ("intermediate_size", None),
    "context": ("max_position_embeddings", None),
}
_TAGGER = TaskHead({"head": "classifier"})
_SPANS = TaskHead({"head": "qa_outputs"})
_BERT_BLOCK = {"norm_position": "post", "embedding_norm": True, "output_transform": True, "output_bias": True}
_BERT_KEYS = _SIZES | {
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
    **_layers(
        "encoder",
        "~encoder.layer",
        **_attention("self", "attention", "self.query self.key self.value output.dense"),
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
        "tag": _TAGGER,
        "qa": _SPANS,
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
    heads={"classify": TaskHead(_ROBERTA_CLASSIFIER, "first", "pooler", pooler="tanh"), "tag": _TAGGER, "qa": _SPANS},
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
    heads={"tag": _TAGGER, "qa": _SPANS},
)

DISTILBERT = Architecture(
    "DistilBert",
    "distilbert.",
    "ForMaskedLM",
    fixed=_BERT_BLOCK | {"norm_eps": 1e-12},
    keys=_SIZES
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
        **_layers(
            "encoder",
            "~transformer.layer",
            **_attention("self", "attention", "q_lin k_lin v_lin out_lin"),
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
        "tag": _TAGGER,
        "qa": _SPANS,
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
    pattern = _shortest_pattern(is_local, layers)

    rope = config.get("rope_parameters") or {}
    global_base = _rotary_base(rope.get("full_attention"), config, "global_rope_theta", 160_000)
    local_base = _rotary_base(rope.get("sliding_attention"), config, "local_rope_theta", 10_000)
    window = config.get("local_attention", 128) // 2 + 1
    return {
        "windows": [window if local else 0 for local in pattern],
        "rotary_bases": [local_base if local else global_base for local in pattern],
    }


def _shortest_pattern(values: list[bool], layers: int) -> list[bool]:
    """Returns the shortest start of `values` that, repeated, gives every layer its value."""
    for period in range(1, len(values)):
        if all(values[layer] == values[layer % period] for layer in range(layers)):
            return values[:period]
    return [values[layer] for layer in range(layers)]


def _write_modernbert(arch: Filled) -> Config:
    windows = arch.each_layer(arch.windows)
    bases = arch.each_layer(arch.rotary_bases)
    layer_types = ["sliding_attention" if window else "full_attention" for window in windows]
    base_by_type = {"full_attention": bases[0], "sliding_attention": bases[0]}
    base_by_type.update(zip(layer_types, bases, strict=True))
    return {
        "layer_types": layer_types,
        "local_attention": 2 * (max(windows) - 1) if any(windows) else 128,
        "rope_parameters": {layer_type: _rope(base) for layer_type, base in base_by_type.items()},
        "classifier_activation": hf_activation(arch.activation),
    }


_AFTER_TRANSFORM = TaskHead({"head": "classifier"}, through="transform")
MODERNBERT = Architecture(
    "ModernBert",
    "model.",
    "ForMaskedLM",
    fixed={"positions": "rotary", "embedding_norm": True, "gated": True, "bias": False, "output_transform": True},
    keys=_SIZES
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
        **_layers(
            "encoder",
            "~layers",
            **_attention("self", "attn", "Wqkv Wqkv Wqkv Wo"),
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

_LAST_TOKEN_CLASSIFIER = TaskHead({"head": "score"}, "last", bias=False)
GPT2 = Architecture(
    "GPT2",
    "transformer.",
    "LMHeadModel",
    fixed={},
    keys={
        "vocab_size": ("vocab_size", None),
        "width": ("n_embd", None),
        "heads": ("n_head", None),
        "mlp_width": ("n_inner", None),
        "context": ("n_positions", None),
        "decoder_layers": ("n_layer", None),
        "activation": ("activation_function", "gelu_new"),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "tied": ("tie_word_embeddings", True),
        "dropout": ("resid_pdrop", 0.1),
        "attention_dropout": ("attn_pdrop", 0.1),
    },
    required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    write=lambda arch: {"embd_pdrop": arch.dropout},
    names={
        "embedding": "~wte",
        "decoder/positions": "~wpe",
        **_layers(
            "decoder",
            "~h",
            **_attention("self", "attn", "c_attn c_attn c_attn c_proj"),
            self_norm="ln_1",
            mlp__up="mlp.c_fc",
            mlp__down="mlp.c_proj",
            mlp_norm="ln_2",
        ),
        "decoder/final_norm": "~ln_f",
        "output": "lm_head",
    },
    copies={"lm_head.weight": "embedding"},
    ignored=r"h\.\d+\.attn\.(masked_)?bias",
    transposed=False,
    heads={"classify": _LAST_TOKEN_CLASSIFIER, "tag": _TAGGER, "qa": _SPANS},
)


def _llama(stem: str, qk_norm: bool, head_size: int | None, required: Config) -> Architecture:
    return Architecture(
        stem,
        "model.",
        "ForCausalLM",
        fixed={"positions": "rotary", "norm": "rms", "gated": True, "bias": False, "qk_norm": qk_norm},
        keys=_SIZES
        | {
            "decoder_layers": ("num_hidden_layers", None),
            "kv_heads": ("num_key_value_heads", None),
            "head_size": ("head_dim", head_size),
            "activation": ("hidden_act", "silu"),
            "norm_eps": ("rms_norm_eps", 1e-6),
            "tied": ("tie_word_embeddings", False),
            "attention_dropout": ("attention_dropout", 0.0),
        },
        required={"attention_bias": False, **required},
        read=lambda config: {"rotary_bases": [_rotary_base(config.get("rope_parameters"), config, "rope_theta", 1e4)]},
        write=lambda arch: {"rope_parameters": _rope(arch.rotary_bases[0]), "rope_theta": arch.rotary_bases[0]},
        names={
            "embedding": "~embed_tokens",
            **_layers(
                "decoder",
                "~layers",
                **_attention("self", "self_attn", "q_proj k_proj v_proj o_proj"),
                self__query_norm="self_attn.q_norm",
                self__key_norm="self_attn.k_norm",
                self_norm="input_layernorm",
                mlp__gate="mlp.gate_proj",
                mlp__up="mlp.up_proj",
                mlp__down="mlp.down_proj",
                mlp_norm="post_attention_layernorm",
            ),
            "decoder/final_norm": "~norm",
            "output": "lm_head",
        },
        copies={"lm_head.weight": "embedding"},
        ignored=r".*rotary_emb\.inv_freq",
        heads={
            "classify": _LAST_TOKEN_CLASSIFIER,
            "tag": TaskHead({"head": "score"}),
            "qa": TaskHead({"head": "qa_outputs"}, prefix="transformer."),
        },
    )


def _read_qwen3_moe(config: Config) -> dict[str, Any]:
    layers = config["num_hidden_layers"]
    experts = config.get("num_local_experts") or config.get("num_experts", 128)
    step = config.get("decoder_sparse_step", 1)
    dense_layers = config.get("mlp_only_layers") or []
    is_sparse = [experts > 0 and (layer + 1) % step == 0 and layer not in dense_layers for layer in range(layers)]
    fields = QWEN3.read(config)
    if not any(is_sparse):
        return fields
    active = config.get("num_experts_per_tok", 8)
    return fields | {
        "mlp.name": "experts",
        "mlp.layers": [int(sparse) for sparse in _shortest_pattern(is_sparse, layers)],
        "mlp.experts": experts,
        "mlp.active": active,
        "mlp.width": config.get("moe_intermediate_size", 768),
        "mlp.renormalize": config.get("norm_topk_prob", False),
        # Under even routing, HF's loss is `active` for the whole model, and ours is 1 for each layer.
        "mlp.balance_loss": config.get("router_aux_loss_coef", 0.001) * active / sum(is_sparse),
        "mlp.router_z_loss": 0,
    }


def _write_qwen3_moe(arch: Filled) -> Config:
    require(arch.mlp.module is Experts, "it has no experts")
    experts = arch.mlp.build(None, arch, None)
    is_sparse = arch.each_layer(arch.mlp.layers)
    return QWEN3.write(arch) | {
        "num_experts": experts.experts,
        "num_experts_per_tok": experts.active,
        "moe_intermediate_size": experts.hidden_width,
        "norm_topk_prob": experts.renormalizes,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [layer for layer, sparse in enumerate(is_sparse) if not sparse],
        "router_aux_loss_coef": experts.balance_loss * sum(is_sparse) / experts.active,
    }


QWEN3 = _llama("Qwen3", qk_norm=True, head_size=128, required={"use_sliding_window": False})
QWEN3_MOE = replace(
    QWEN3,
    stem="Qwen3Moe",
    keys=QWEN3.keys | {"head_size": ("head_dim", None), "kv_heads": ("num_key_value_heads", 4)},
    read=_read_qwen3_moe,
    write=_write_qwen3_moe,
    names=QWEN3.names
    | _layers(
        "decoder",
        "~layers",
        mlp__router="mlp.gate.weight",
        mlp__experts_gate="mlp.experts.{expert}.gate_proj.weight",
        mlp__experts_up="mlp.experts.{expert}.up_proj.weight",
        mlp__experts_down="mlp.experts.{expert}.down_proj.weight",
    ),
)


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
        **_layers(
            stack,
            f"~{stack}.block",
            **_attention("self", "layer.0.SelfAttention", "q k v o"),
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
            "decoder", 2, **_attention("cross", "layer.1.EncDecAttention", "q k v o"), cross_norm="layer.1.layer_norm"
        ),
        "output": "lm_head",
    },
    copies=_TIED_EMBEDDINGS,
    ignored=r".*EncDecAttention\.relative_attention_bias\.weight",
    heads={
        "classify": TaskHead(_CLASSIFICATION_HEAD, "last", "pooler", pooler="tanh", prefix="transformer."),
        "tag": TaskHead({"head": "classifier"}, prefix="transformer."),
        "qa": _SPANS,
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
        **_layers(
            stack,
            f"~{stack}.layers",
            **_attention("self", "self_attn", "q_proj k_proj v_proj out_proj"),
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
    keys=_SIZES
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
            **_attention("cross", "encoder_attn", "q_proj k_proj v_proj out_proj"),
            cross_norm="encoder_attn_layer_norm",
        ),
        "output/bias": "final_logits_bias",
    },
    copies=_TIED_EMBEDDINGS,
    ignored=r"(en|de)coder\.version|final_logits_bias",  # The bias is used unless it is all zeros.
    heads={"classify": TaskHead(_CLASSIFICATION_HEAD, "last", "pooler", pooler="tanh"), "qa": _SPANS},
)

# By `model_type`. An export takes the first that can express the model.
ARCHITECTURES = {
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": replace(ROBERTA, stem="XLMRoberta"),
    "distilbert": DISTILBERT,
    "modernbert": MODERNBERT,
    "gpt2": GPT2,
    "llama": _llama("Llama", qk_norm=False, head_size=None, required={"mlp_bias": False}),
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "t5": T5,
    "bart": BART,
    "electra": ELECTRA,
}
HEAD_CLASSES = {"classify": "ForSequenceClassification", "tag": "ForTokenClassification", "qa": "ForQuestionAnswering"}


def our_activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise UserError(f"the activation {name!r} is not supported")
    return ACTIVATIONS[name]


def hf_activation(name: str) -> str:
    return next(hf_name for hf_name, our_name in ACTIVATIONS.items() if our_name == name)
