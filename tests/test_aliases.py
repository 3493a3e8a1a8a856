"""The import paths of format 1's configs, experiments, linked modules and task classes."""

import importlib
import subprocess
import sys

import pytest

from bertgpt import aliases, tasks

RELEASED = {
    "batch": "Batch Target Tokens",
    "config": "defaults get_config pick to_flat",
    "data.columns": "Columns Wanted",
    "data.packing": "pad_rows",
    "data.windows": "Reader Windows",
    "evaluate": "Options",
    "evaluate.corpus": "score",
    "framing": "Framing Generation",
    "inference.likelihood": "Case Judge continuation judge",
    "inference.vectors": "unit",
    "model.arch": "Adapter Arch Compute Filled Head",
    "model.stack": "unstack",
    "settings": "Data Optim Settings",
    "study.experiment": "Evaluate Experiment Finetune Probe Variant",
    "study.scales": "scale",
    "tasks": "BUILT_IN LABELLED Labelled Layout Task",
    "tasks.causal": "Causal",
    "tasks.classify": "Classify Regress",
    "tasks.contrastive": "Contrastive",
    "tasks.denoise": "Denoise",
    "tasks.form": "Example Form Row",
    "tasks.labelled": "Labelled Subject",
    "tasks.masked": "Masked",
    "tasks.qa": "Qa",
    "tasks.span": "Span",
    "tasks.tag": "Tag",
    "tasks.task": "Layout Task",
    "tasks.text2text": "Text2Text",
    "tokenizers.tokenizer": "SPECIALS Tokenizer",
}


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_path_has_its_names(path):
    module = importlib.import_module(f"bertgpt.{path}")
    assert [name for name in RELEASED[path].split() if not hasattr(module, name)] == []


def test_an_old_path_gives_the_same_module_and_leaves_its_identity():
    for old, new in aliases.MODULES.items():
        module = importlib.import_module(f"bertgpt.{old}")
        assert module is importlib.import_module(f"bertgpt.{new}")
        assert module.__name__ == module.__spec__.name == f"bertgpt.{new}"
    assert importlib.import_module("bertgpt.tasks.masked").Masked is tasks.BUILT_IN["masked"]


def test_every_form_of_import_works_before_the_new_module_is_loaded():
    program = """
import bertgpt.tokenizers.tokenizer
from bertgpt import storage
from bertgpt.data.tokenizers.tokenizer import Tokenizer
assert bertgpt.tokenizers.tokenizer.Tokenizer is Tokenizer
assert storage is bertgpt.utils.storage
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_module_that_never_existed_is_not_found_under_the_name_that_was_asked():
    with pytest.raises(ModuleNotFoundError, match=r"'bertgpt\.tokenizers\.nothing'"):
        importlib.import_module("bertgpt.tokenizers.nothing")
