import pytest
from helpers import random_model

from bertgpt import get_config
from bertgpt.config import resolve, to_flat
from bertgpt.model import cost
from bertgpt.training.job import Job


# Counted by `transformers`: GPT2LMHeadModel, BertForPreTraining and RobertaForMaskedLM.
@pytest.mark.parametrize(
    "name, count", [("gpt:small", 124_439_808), ("bert:base", 110_106_428), ("roberta:base", 124_697_433)]
)
def test_published_parameter_counts(cli, name, count):
    info = cli.json("info", "--config", name)
    assert info["parameters"] == sum(info["by_part"].values()) == count


def test_gpt3_is_counted_without_being_allocated(cli):
    info = cli.json("info", "--config", "gpt:gpt3-175b")
    assert (info["per_layer"], info["per_layer_estimate"]) == (12 * 12288**2 + 13 * 12288, 12 * 12288**2)
    assert info["parameters"] == pytest.approx(174.6e9, rel=1e-3)


GPT = {"gpt1": 117e6, "medium": 355e6, "large": 774e6, "xl": 1558e6, "gpt3-125m": 125e6, "gpt3-350m": 356e6}
GPT |= {"gpt3-760m": 760e6, "gpt3-1.3b": 1.3e9, "gpt3-2.7b": 2.65e9, "gpt3-6.7b": 6.7e9, "gpt3-13b": 12.9e9}
SIZES = {f"gpt:{size}": count for size, count in GPT.items()} | {"bert:large": 336e6, "roberta:large": 355e6}
SIZES |= {"modern_gpt:small": 124e6, "modern_gpt:gpt1": 124e6, "modern_bert:base": 110e6, "modern_bert:large": 340e6}


@pytest.mark.parametrize("name", SIZES)
def test_each_size_is_near_its_name(name):
    model = Job(resolve(to_flat(get_config(name)))).model.module
    assert sum(cost.parameters(model).values()) == pytest.approx(SIZES[name], rel=0.02)


def test_flops_count_half_of_causal_attention_and_only_the_logits_computed():
    body, attention, output = 6 * 2 * 12 * 32**2, 12 * 2 * 32 * 100, 6 * 50 * 32
    assert cost.flops_per_token(random_model("gpt")[0], 100, 1) == body + attention / 2 + output
    assert cost.flops_per_token(random_model("bert")[0], 100, 0.25) == body + attention + (output + 6 * 32**2) / 4
    local = cost.flops_per_token(random_model("gpt", windows=[0, 10])[0], 100, 1)
    assert local == body + attention / 2 * (0.5 + 0.095) + output
