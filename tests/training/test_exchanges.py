"""What 8 simulated devices exchange in a step. docs/performance.md has the same counts at published sizes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import slow

# Several chunks of the loss on each device, and stacks of matrices that go evenly round the devices.
SMALL = "model.width=128 tokenizer.vocab_size=1024 seq_len=64 batch_size=32 loss_chunk=16 remat=full unroll=false"
GPT = f"gpt {SMALL} model.decoder_layers=8"
MUON = f"modern_gpt {SMALL} model.decoder_layers=8"
BERT = f"bert {SMALL} model.encoder_layers=8"
T5 = f"t5 {SMALL} model.encoder_layers=4 model.decoder_layers=4 optim.name=adafactor"


def count(*cases):
    script = Path(__file__).with_name("exchanges.py")
    cases = [f"{case} precision=float32" for case in cases]
    done = subprocess.run([sys.executable, script, *cases], env=os.environ, capture_output=True, text=True)
    assert done.returncode == 0 and "Involuntary full remat" not in done.stderr, done.stderr[-3000:]
    found = [json.loads(line) for line in done.stdout.splitlines()]
    for one in found:
        assert one["planned_numbers"] == pytest.approx(one["numbers"], rel=0.15), one
    return found


@pytest.mark.parametrize("cases", [[MUON], slow([GPT, BERT, T5])], ids=["muon", "others"])
def test_fsdp_exchanges_at_most_four_numbers_for_each_parameter(cases):
    for one in count(*cases):
        assert 2.5 < one["per_parameter"] <= 4, one


@pytest.mark.slow
def test_under_tensor_a_sublayer_costs_at_most_three_all_reduces():
    for one in count(*(f"{case} mesh.tensor=2" for case in (MUON, BERT, T5))):
        assert 2 < one["all_reduces_per_sublayer"] <= 3, one


@pytest.mark.slow
def test_accumulation_can_exchange_the_parameters_only_once():
    (once,) = count(f"{GPT} accumulate=4 gather_once=true")
    assert once["per_parameter"] <= 2


@pytest.mark.slow
def test_along_mesh_expert_tokens_travel_and_the_experts_do_not():
    experts = f"{MUON} model.decoder_layers=2 model.mlp.name=experts mesh.expert=8 precision=float32"
    script = [sys.executable, Path(__file__).with_name("exchanges.py"), experts, f"{experts} model.mlp.width=2048"]
    narrow, wide = map(json.loads, subprocess.check_output(script, text=True).splitlines())
    assert narrow["numbers"] == wide["numbers"] and narrow["planned_numbers"] == pytest.approx(
        narrow["numbers"], rel=0.3
    )


@pytest.mark.slow
def test_the_plan_knows_what_accumulation_and_context_exchange():
    again, _ = count(f"{GPT} accumulate=4 gather_once=false", f"{MUON} mesh.context=2")
    assert again["per_parameter"] <= 4 * 3
