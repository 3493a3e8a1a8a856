"""The step, lowered for accelerators that are not here. That proves shapes, dtypes and the kernels' constraints."""

from unittest import mock

import jax
import jax.extend
import pytest
from helpers import DIFFERENTIAL, PARALLEL, flags, labelled, make_job, write_jsonl
from jax._src import dispatch
from jax._src.cudnn import fused_attention_stablehlo

from bertgpt import UserError, config
from bertgpt.cli import main
from bertgpt.devices import sharding, tpus
from bertgpt.loaders.text import ValidationLoader
from bertgpt.model.arch import Compute
from bertgpt.tasks.finetuning import labelled as labelled_tasks
from bertgpt.training import setup
from bertgpt.training.job import Job

PLATFORMS = {"tpu": "v5e-8", "cuda": "h100-8"}
FORWARD = {"tpu": "splash_mha_fwd", "cuda": "dot_product_attention_fwd"}
BACKWARD = {"tpu": "splash_mha_dkv", "cuda": "dot_product_attention_bwd"}
IN_PROGRAM = {"tpu": 'kernel_name = "splash_mha_', "cuda": "custom_call @__cudnn$fmha"}
SHAPES = {"seq_len": 256, "batch_size": 16, "model__width": 256, "precision": "auto", "unroll": False}


@pytest.fixture(autouse=True)
def cudnn_is_installed(monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "cuda_versions", mock.Mock(cudnn_get_version=lambda: 91_500))
    # Its wrapper needs real devices only to partition itself, which it does not do inside `shard_map`.
    monkeypatch.setattr(dispatch, "prim_requires_devices_during_lowering", set())


def trainer_for(job, platform):
    return setup.trainer_on(job, sharding.abstract_mesh(job.settings.mesh, tpus.find(PLATFORMS[platform])))


def lowered(traced, platform):
    return traced.lower(lowering_platforms=(platform,)).as_text()


def equations(jaxpr, name):
    for equation in jaxpr.eqns:
        if equation.primitive.name.startswith(name):
            yield equation
        if equation.primitive.name == "jit" and not equation.outvars:  # Dead code, which XLA drops.
            continue
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner, name)


def kernel_calls(traced, platform):
    """How many forward passes and how many backward passes. It lowers the program, which must hold the kernel."""
    assert IN_PROGRAM[platform] in lowered(traced, platform)
    jaxpr = traced.jaxpr.jaxpr
    names = [call.params["name"] for call in equations(jaxpr, "pallas_call")]
    names += [call.primitive.name for call in equations(jaxpr, "dot_product_attention")]
    return tuple(sum(name.startswith(kind[platform]) for name in names) for kind in (FORWARD, BACKWARD))


def validation_step(job, trainer):
    stream = job.data.streams.valid["stories.txt"]
    batch = ValidationLoader(stream, job.task, job.data.layout, 100, job.settings.batch_size).at(0).batch
    return trainer.evaluate.trace(trainer.abstract_state.params, batch)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    "recipe, overrides, attentions",
    [
        ("gpt", {"data__isolate": False, "accumulate": 2, "model__dropout": 0.1}, 1),
        ("modern_gpt", {"mesh__context": 2, "model__kv_heads": 1, "splash__fused_backward": True}, 1),
        ("bert", {"mesh__tensor": 2}, 1),
        ("gpt", {"model__block__name": PARALLEL, "model__mlp__name": "experts", "mesh__expert": 4, "accumulate": 2}, 1),
        ("modern_bert", {"model__windows": "0,64"}, 2),
        ("bart", {"mesh__data": 2, "accumulate": 2}, 3),
        ("t5", {"seq_len": 1024, "target_len": 256, "accumulate": 2}, 3),  # Its validation rows are 216 long.
    ],
)
def test_each_family_trains_and_validates_with_the_fused_kernel(text, platform, recipe, overrides, attentions):
    job = make_job(recipe, text, **SHAPES | overrides)
    trainer = trainer_for(job, platform)
    if (recipe, platform) == ("t5", "tpu"):  # Splash has no bias, so it serves only cross-attention.
        attentions = 1
    assert (trainer.model.compute.dtype, trainer.model.compute.dropout_bits) == ("bfloat16", "hash")

    assert kernel_calls(trainer.trace(job.data.abstract_batch()), platform) == (attentions, attentions)
    assert kernel_calls(validation_step(job, trainer), platform) == (attentions, 0)


def test_a_tpu_gets_the_grouped_matmul_and_splash_for_values_of_another_size(text):
    keys = {"model__attention__name": DIFFERENTIAL, "model__mlp__name": "experts", "mesh__expert": 2}
    job = make_job("modern_gpt", text, **SHAPES | keys)
    program = lowered(setup.measuring_layers(trainer_for(job, "tpu")).trace(job.data.abstract_batch()), "tpu")
    assert "ragged_dot" in program and IN_PROGRAM["tpu"] in program


@pytest.fixture(scope="module")
def parents(trained, text, tmp_path_factory):
    """Runs to fine-tune. Lowering needs only their shapes."""
    t5 = tmp_path_factory.mktemp("parents") / "t5"
    assert main(["train", *flags("t5", text, steps=2, model__encoder_layers=1), f"--workdir={t5}"]) == 0
    return {"modern_bert": trained("modern_bert"), "t5": t5}


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("recipe, task, rank", [("modern_bert", "classify", 0), ("t5", "text2text", 2)])
def test_fine_tuning_and_its_validation_are_split_over_the_mesh(parents, tmp_path, platform, recipe, task, rank):
    data = write_jsonl(tmp_path / "a.jsonl", ({"text": x["text"], "label": x["animal"]} for x in labelled(40)))
    given = {"init": str(parents[recipe]), "data.train": str(data), "seq_len": 32, "adapter.rank": rank}
    given["attention_kernel"] = {"tpu": "splash", "cuda": "cudnn"}[platform]
    job = Job(config.resolve(config.override(config.to_flat(config.get_config(f"finetune:{task}")), given)))
    trainer = trainer_for(job, platform)
    assert min(kernel_calls(trainer.trace(job.data.abstract_batch()), platform)) > 0

    if task == "classify":
        module = job.model.module.clone(compute=Compute("bfloat16"))
        with sharding.using(trainer.mesh):
            outputs = labelled_tasks._outputs.__wrapped__
            traced = outputs.trace(job.task, module, trainer.abstract_state.params, job.data.abstract_batch())
            assert "sdy.manual_computation" in lowered(traced, platform)  # Attention, on each device's own rows.


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("remat, forward_passes", [("minimal", 1), ("save_attention", 1), ("save_qkv", 2), ("full", 2)])
def test_a_policy_that_keeps_attention_does_not_run_its_kernel_again(text, platform, remat, forward_passes):
    job = make_job("gpt", text, **SHAPES, remat=remat)
    assert kernel_calls(trainer_for(job, platform).trace(job.data.abstract_batch()), platform) == (forward_passes, 1)


def test_gather_once_is_refused_under_cudnn(text):
    with pytest.raises(UserError, match="gather_once=true cannot be used with cuDNN"):
        trainer_for(make_job("gpt", text, **SHAPES, accumulate=2, gather_once=True), "cuda")


def test_float32_is_not_rounded_inside_splash(text):
    job = make_job("gpt", text, **SHAPES | {"precision": "float32"})
    traced = trainer_for(job, "tpu").trace(job.data.abstract_batch())
    kernels = list(equations(traced.jaxpr.jaxpr, "pallas_call"))
    products = [product for kernel in kernels for product in equations(kernel.params["jaxpr"], "dot_general")]
    assert len(kernels) == 3
    assert {product.params["precision"] for product in products} == {(jax.lax.Precision.HIGHEST,) * 2}
    assert "tpu_custom_call" in lowered(traced, "tpu")


def test_on_a_gpu_every_product_of_a_bfloat16_step_has_bfloat16_operands_and_t5s_bias_no_large_scatter(text):
    job = make_job("t5", text, **SHAPES, optim__name="adamw")
    jaxpr = trainer_for(job, "cuda").trace(job.data.abstract_batch()).jaxpr.jaxpr
    operands = {str(x.aval.dtype) for product in equations(jaxpr, "dot_general") for x in product.invars}
    assert operands == {"bfloat16"}
    scattered = [scatter.invars[2].aval.shape for scatter in equations(jaxpr, "scatter-add")]
    assert scattered and not [shape for shape in scattered if shape.count(256) > 1 and shape[0] != 16]


def test_splashs_blocks_and_fused_backward_pass_follow_the_settings(text):
    def grids(**splash):
        job = make_job("bert", text, **SHAPES | {"seq_len": 512}, **splash)
        calls = equations(trainer_for(job, "tpu").trace(job.data.abstract_batch()).jaxpr.jaxpr, "pallas_call")
        return [call.params["grid_mapping"].grid[-2:] for call in calls]

    assert grids()[0] == (1, 1) and len(grids()) == 3
    changed = grids(splash__block_q=128, splash__block_kv=256, splash__fused_backward=True)
    assert changed[0] == (4, 2) and len(changed) == 2
