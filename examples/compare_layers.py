"""Do differential attention, short convolutions or a parallel block beat the standard layer at equal FLOPs?

bertgpt sweep examples/compare_layers.py --config.data.train=wikipedia/ --workdir runs/layers
"""

import bertgpt


def get_experiment(size: str = "tiny") -> bertgpt.Experiment:
    return bertgpt.Experiment(
        base=f"modern_gpt:{size}",
        variants={
            "standard": {},
            "differential": {"model.attention.name": "differential_attention.py:DifferentialAttention"},
            "convolution": {
                "model.attention.name": "short_convolution.py:ShortConvolution",
                "model.attention.layers": [1, 0],
            },
            "parallel": {"model.block.name": "parallel_block.py:Parallel"},
        },
        equal="flops",
    )
