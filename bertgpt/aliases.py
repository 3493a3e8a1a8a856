"""Released import paths, and where each one leads. `import bertgpt.tasks.masked` gives `tasks.pretraining.masked`."""

import importlib
import importlib.abc
import importlib.util
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


def _moved_into(package: str, old_names: str) -> dict[str, str]:
    """Modules that keep their last name. A package brings its own modules along."""
    return {old: f"{package}.{old.rpartition('.')[2]}" for old in old_names.split()}


MODULES = {
    **_moved_into("utils", "allocator console errors figures records schema scores sheets signals storage usercode"),
    **_moved_into("devices", "hardware hosts process sharding tpus"),
    **_moved_into("checkpoints", "checkpoint exports formats hf runs stored"),
    **_moved_into("data", "tokenizers"),
    **_moved_into("data.tables", "data.columns data.conll data.delimited data.templates"),
    **_moved_into("tasks.pretraining", "tasks.causal tasks.denoise tasks.masked tasks.span"),
    **_moved_into("tasks.pretraining", "tasks.pairs tasks.spans tasks.wrapping"),
    **_moved_into("tasks.finetuning", "tasks.classify tasks.contrastive tasks.qa tasks.tag tasks.text2text"),
    **_moved_into("tasks.finetuning", "tasks.labelled"),
    **_moved_into("training", "metrics"),
    "decode": "inference.decoding",
    "framing": "data.tokenizers.template",
    "inference.likelihood": "inference.scoring",
    "tasks.form": "tasks.finetuning.spec",
}

# By released module: the names that the new one has another word for.
NAMES = {
    "framing": {
        "Framing": "data.tokenizers.template:TokenTemplate",
        "Generation": "inference.decoding.options:Generation",
    },
    "inference.likelihood": {
        "Judge": "inference.scoring:Scorer",
        "Verdict": "inference.scoring:LabelScores",
        "judge": "inference.scoring:score_cases",
        "surprisals": "inference.scoring:token_losses",
    },
    "tasks.form": {"Form": "tasks.finetuning.spec:TaskSpec"},
    "tasks.labelled": {"Subject": "tasks.finetuning.labelled:EvaluatedModel"},
}


def _new_path(old_path: str) -> str | None:
    for old, new in MODULES.items():
        if old_path == f"bertgpt.{old}" or old_path.startswith(f"bertgpt.{old}."):
            return old_path.replace(f"bertgpt.{old}", f"bertgpt.{new}", 1)
    return None


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An old path gives the very module that the new one does, so no class exists twice."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        new_path = _new_path(name)
        if new_path is None or importlib.util.find_spec(new_path) is None:
            return None
        return ModuleSpec(name, self, loader_state=new_path)

    def exec_module(self, placeholder: ModuleType) -> None:
        assert placeholder.__spec__
        module = importlib.import_module(placeholder.__spec__.loader_state)
        for old, new in NAMES.get(placeholder.__name__.removeprefix("bertgpt."), {}).items():
            setattr(module, old, pkgutil.resolve_name(f"bertgpt.{new}"))
        sys.modules[placeholder.__name__] = module


def install() -> None:
    # It goes first, or Python would find an old package's modules in the new one's folder, and run them again.
    sys.meta_path.insert(0, _Importer())
