"""Does the best learning rate stay put as a model grows, with the transfer rules on?

    bertgpt sweep transfer --workdir runs/transfer
    bertgpt sweep transfer:modern_bert:d2 --workdir runs/transfer-bert

Its size is any CONFIG, or `tiny`, `base` or `dN` for `modern_gpt`. docs/transfer.md says how to choose the shapes.
"""

from bertgpt import Experiment, dial, transfer_experiment


def get_experiment(size: str = "tiny") -> Experiment:
    if size == "base":
        return transfer_experiment(
            "modern_gpt:d12", widths=(256, 512, 1024), coordinate_widths=(256, 512, 1024, 2048), tokens=10**9
        )
    return transfer_experiment(f"modern_gpt:{size}" if size == "tiny" or dial.depth(size) else size)
