"""The examples and the experts give one device's losses under every way of computing them."""

import json
import signal

import numpy as np
import pytest
from helpers import CONVOLUTION, DIFFERENTIAL, EXAMPLES, OWN, PARALLEL, flags, losses, on_eight_devices, sample, start

CASES = {
    "differential": ("t5", {"model__attention__name": DIFFERENTIAL, "model__activation": "gelu_tanh"}),
    "convolution": ("modern_gpt", {"model__attention__name": CONVOLUTION, "model__attention__layers": "1,0"}),
    "parallel": ("roberta", {"model__block__name": PARALLEL}),
    "low rank": ("modern_bert", {"model__mlp__name": f"{OWN}:LowRank", "optim__name": "adafactor"}),
    "lion": ("gpt", {"optim__name": f"{EXAMPLES}/lion.py:lion", "optim__lr": 3e-4, "optim__args__dtype": "float32"}),
    "callback": ("gpt", {"log__callbacks": f"{EXAMPLES}/samples_callback.py:Samples"}),
    "experts": ("modern_gpt", {"model__mlp__name": "experts"}),
    "together": (
        "modern_gpt",
        {
            "model__attention__name": CONVOLUTION,
            "model__attention__layers": "1,0",
            "model__mlp__name": "experts",
            "model__mlp__layers": "0,1",
            "model__block__name": PARALLEL,
            "model__decoder_layers": 2,
        },
    ),
}
SCANNED = {"unroll": False, "remat": "full"}
LAYOUTS = {
    "fsdp x tensor": {"mesh__fsdp": 4, "mesh__tensor": 2},
    "accumulated": {"mesh__data": 2, "accumulate": 2},
    "scanned": {"mesh__context": 2, **SCANNED},
    "experts": {"mesh__fsdp": 2, "mesh__tensor": 2, "mesh__expert": 2, **SCANNED},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", sample(CASES, "together"))
def test_every_layout_and_a_kill_give_the_one_device_losses(cli, text, tmp_path, case):
    recipe, keys = CASES[case]
    layouts = dict(LAYOUTS)
    if case == "together":
        layouts = {"experts": LAYOUTS["experts"]}
    if case == "experts":  # The balance loss goes by micro-batch, so only a run without it is the same in several.
        layouts["accumulated"] = LAYOUTS["accumulated"] | {"model__mlp__balance_loss": 0}

    def command(name, **layout):
        fixed = {"steps": 20, "batch_size": 16, "log__every": 1, "eval__every": 10, "checkpoint__every": 10}
        options = flags(recipe, text, model__dropout=0.1, optim__warmup=10, **fixed, **keys | layout)
        return ["train", *options, "--workdir", str(tmp_path / name)]

    with start(*command("killed", log__callbacks=f"{OWN}:kill")) as killed:
        cli(*command("one"))
        killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    *_, last_layout = layouts.values()
    layouts["killed"] = last_layout
    on_eight_devices("training/on_mesh.py", json.dumps([command(name, **layout) for name, layout in layouts.items()]))

    for name, layout in layouts.items():
        reference = "one"
        if "model__mlp__balance_loss" in layout:
            cli(*command(reference := "unbalanced", model__mlp__balance_loss=0))
        found, expected = losses(tmp_path / name), losses(tmp_path / reference)
        print(case, name, np.abs(np.subtract(found, expected)).max())
        tolerance = 1e-3 if keys.get("model__mlp__name") == "experts" else 1e-4  # Rounding can decide a near tie.
        np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0, err_msg=name)
