"""Accounts for each field of a checkpoint's configs: it is obeyed, known to be harmless, or named to the user."""

import re

from bertgpt.checkpoints.hf.architectures import Architecture, Config
from bertgpt.utils import console
from bertgpt.utils.errors import require

# Fields of `config.json` that the import reads, beside those in an architecture's `keys` and `required`.
_READ = """
    architectures model_type id2label num_labels problem_type classifier_pooling quantization_config bertgpt auto_map
    bos_token_id eos_token_id pad_token_id decoder_start_token_id is_causal partial_rotary_factor pruned_heads
    rope_parameters rope_scaling rope_theta global_rope_theta local_rope_theta layer_types local_attention
    global_attn_every_n_layers classifier_activation embedding_size num_experts num_local_experts num_experts_per_tok
    decoder_sparse_step mlp_only_layers moe_intermediate_size norm_topk_prob router_aux_loss_coef feed_forward_proj
    dense_act_fn is_gated_act num_decoder_layers scale_decoder_outputs tie_word_embeddings decoder_attention_heads
    decoder_ffn_dim sentence_transformers sbert_ce_default_activation_function
""".split()
# These change nothing that a trained model computes in `transformers`, or only what its tensors also show.
_HARMLESS = """
    transformers_version dtype torch_dtype label2id return_dict use_cache is_encoder_decoder is_decoder
    add_cross_attention chunk_size_feed_forward gradient_checkpointing finetuning_task task_specific_params prefix
    tokenizer_class cls_token_id sep_token_id mask_token_id unk_token_id init_std pretraining_tp sliding_window
    max_window_layers sinusoidal_pos_embds deterministic_flash_attn reorder_and_upcast_attn reference_compile
    sparse_prediction sparse_pred_ignore_index repad_logits_with_grad position_embedding_type layer_norm_eps
    n_ctx n_special predict_special_tokens tie_weights_ directionality pooler_fc_size pooler_num_attention_heads
    pooler_num_fc_layers pooler_size_per_head pooler_type num_hidden_layers normalize_embedding add_bias_logits
    static_position_embeddings extra_pos_embeddings force_bos_token_to_be_generated is_llama_config rope_interleaved
    tf_legacy_loss torchscript use_bfloat16 tie_encoder_decoder cross_attention_hidden_size attn_implementation
    transformers.js_config
""".split()
_HARMLESS_PATTERN = re.compile(r"_.*|output_.*|summary_.*|initializer_.*|.*(dropout|pdrop|layerdrop)")

# Settings of generation that we do not have, each with the value at which it does nothing.
_OTHER_GENERATION = {
    **dict.fromkeys(("typical_p", "encoder_repetition_penalty", "guidance_scale", "num_beam_groups"), 1),
    **dict.fromkeys(
        """
        bad_words_ids suppress_tokens begin_suppress_tokens min_p top_h epsilon_cutoff eta_cutoff stop_strings max_time
        encoder_no_repeat_ngram_size exponential_decay_length_penalty sequence_bias token_healing watermarking_config
        penalty_alpha dola_layers diversity_penalty constraints force_words_ids forced_decoder_ids renormalize_logits
        """.split()
    ),
}
_GENERATION = """
    max_length min_length max_new_tokens min_new_tokens do_sample temperature top_k top_p num_beams length_penalty
    early_stopping no_repeat_ngram_size repetition_penalty forced_bos_token_id forced_eos_token_id num_return_sequences
    return_dict_in_generate remove_invalid_values
""".split()


def unknown(family: Architecture, config: Config) -> list[str]:
    """The fields that are neither read nor known to be harmless."""
    known = {*_READ, *_HARMLESS, *_GENERATION, *_OTHER_GENERATION, *family.required}
    known |= {key for key, _ in family.keys.values()}
    return [key for key in config if key not in known and not _HARMLESS_PATTERN.fullmatch(key)]


def check(family: Architecture, config: Config) -> None:
    """Refuses what would make any architecture compute something else than we do."""
    own_classes = [name for name in config.get("auto_map") or {} if name.startswith("AutoModel")]
    if own_classes:
        console.say_once("warning: auto_map names code of its own, which is never run, so the results may differ")
    is_decoder = "decoder_layers" in family.keys
    require(not is_decoder or config.get("is_causal") is not False, "is_causal=False is not supported")
    require(not config.get("pruned_heads"), "pruned_heads is not supported")
    rotary_share = (config.get("rope_parameters") or {}).get("partial_rotary_factor")
    for share in (rotary_share, config.get("partial_rotary_factor")):
        require(share in (None, 1), f"partial_rotary_factor={share} is not supported")
    if is_decoder:
        other_types = set(config.get("layer_types") or ()) - {"full_attention"}
        require(not other_types, f"layer_types has {', '.join(sorted(other_types))}, which is not supported")
    cross_encoder = config.get("sentence_transformers") or {}
    activation = str(cross_encoder.get("activation_fn") or config.get("sbert_ce_default_activation_function") or "")
    if activation and not activation.endswith("Identity"):
        console.say_once(f"warning: a score is given before this cross-encoder's activation, {activation!r}")
    if names := unknown(family, config):
        listing = console.visible(", ".join(names[:10]))
        console.say_once(f"warning: config.json has fields that are not known, and are ignored: {listing}")


def warn_of_generation(config: Config) -> None:
    for key, neutral in _OTHER_GENERATION.items():
        if config.get(key) and config[key] != neutral:
            console.warn(f"this checkpoint's generation setting {key} is not supported, and is ignored")
    if config.get("do_sample") and (config.get("num_beams") or 1) > 1:
        console.warn("this checkpoint samples within a beam search, which is not supported, so it only samples")
