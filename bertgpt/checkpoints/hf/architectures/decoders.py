"""GPT-2, Llama, Qwen3 and Qwen3's mixture of experts."""

from dataclasses import replace
from typing import Any

from bertgpt.checkpoints.hf.architectures.architecture import (
    SIZES,
    SPANS,
    TAGGER,
    Architecture,
    Config,
    TaskHead,
    attention_names,
    layer_names,
    rope_parameters,
    rotary_base,
    shortest_pattern,
)
from bertgpt.model.arch import Filled
from bertgpt.model.experts import Experts
from bertgpt.utils.errors import require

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
        **layer_names(
            "decoder",
            "~h",
            **attention_names("self", "attn", "c_attn c_attn c_attn c_proj"),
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
    heads={"classify": _LAST_TOKEN_CLASSIFIER, "tag": TAGGER, "qa": SPANS},
)


def _llama(stem: str, qk_norm: bool, head_size: int | None, required: Config) -> Architecture:
    return Architecture(
        stem,
        "model.",
        "ForCausalLM",
        fixed={"positions": "rotary", "norm": "rms", "gated": True, "bias": False, "qk_norm": qk_norm},
        keys=SIZES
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
        read=lambda config: {"rotary_bases": [rotary_base(config.get("rope_parameters"), config, "rope_theta", 1e4)]},
        write=lambda arch: {
            "rope_parameters": rope_parameters(arch.rotary_bases[0]),
            "rope_theta": arch.rotary_bases[0],
        },
        names={
            "embedding": "~embed_tokens",
            **layer_names(
                "decoder",
                "~layers",
                **attention_names("self", "self_attn", "q_proj k_proj v_proj o_proj"),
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
        "mlp.layers": [int(sparse) for sparse in shortest_pattern(is_sparse, layers)],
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


LLAMA = _llama("Llama", qk_norm=False, head_size=None, required={"mlp_bias": False})
QWEN3 = _llama("Qwen3", qk_norm=True, head_size=128, required={"use_sliding_window": False})
QWEN3_MOE = replace(
    QWEN3,
    stem="Qwen3Moe",
    keys=QWEN3.keys | {"head_size": ("head_dim", None), "kv_heads": ("num_key_value_heads", 4)},
    read=_read_qwen3_moe,
    write=_write_qwen3_moe,
    names=QWEN3.names
    | layer_names(
        "decoder",
        "~layers",
        mlp__router="mlp.gate.weight",
        mlp__experts_gate="mlp.experts.{expert}.gate_proj.weight",
        mlp__experts_up="mlp.experts.{expert}.up_proj.weight",
        mlp__experts_down="mlp.experts.{expert}.down_proj.weight",
    ),
)
