"""A model for lm-evaluation-harness. This runs the harness's own command line, with the model registered:

python -m bertgpt.harness --model bertgpt --model_args model=runs/gpt --tasks lambada_openai
"""

import collections
import importlib.util
from typing import Any

from bertgpt.evaluate import corpus, prompting
from bertgpt.inference.decoding.generate import settle
from bertgpt.inference.decoding.options import Generation
from bertgpt.pretrained import Model, load
from bertgpt.tasks.finetuning.text2text import writer
from bertgpt.utils.errors import require

if not importlib.util.find_spec("lm_eval"):
    raise (SystemExit if __name__ == "__main__" else ImportError)(
        "this needs the harness: pip install 'bertgpt[harness]'"
    )

from lm_eval.api.model import LM
from lm_eval.api.registry import register_model


@register_model("bertgpt")
class BertGpt(LM):
    def __init__(self, model: str | Model, precision: str = "float32", **unused: Any) -> None:
        """`model` is any MODEL. The harness also passes a batch size and a device, which bertgpt chooses itself."""
        super().__init__()
        self.model = model if isinstance(model, Model) else load(str(model), precision=precision)
        self.model.require_language_model("be prompted")
        self._form = self.model.subject.form

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        cases = [prompting.cases(self._form, r.args[0], r.args[1], self.model.arch.context)[0] for r in requests]
        log_p, likeliest = self.model.judge.totals(cases)
        return list(zip(log_p.tolist(), likeliest.tolist(), strict=True))

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        """As the harness asks: every token is scored, the first after a start token, in windows that do not overlap."""
        require(self.model.arch.stacks == ("decoder",), "only a decoder gives a probability to a whole text")
        window, start = min(self.model.arch.context, corpus.LONGEST), self._form.tokenizer.special.start
        encoded = self._form.encode([request.args[0] for request in requests])
        cases = [[case for case, _ in corpus.strided([start, *ids], 1, window, window)] for ids in encoded]
        return self.model.judge.totals(cases)[0].tolist()

    def generate_until(self, requests: list[Any]) -> list[str]:
        require(self.model.arch.decoder_layers, "an encoder cannot generate")
        groups, found = collections.defaultdict(list), [""] * len(requests)
        for index, request in enumerate(requests):
            groups[repr(request.args[1])].append(index)
        for indices in groups.values():
            asked = requests[indices[0]].args[1]
            stop, most = asked.get("until") or [], asked.get("max_gen_toks") or asked.get("max_new_tokens") or 256
            sampling = ("temperature", "top_k", "top_p") if asked.get("do_sample") else ()
            given = {name: asked.get(name) for name in sampling} | {
                "max_new_tokens": most,
                "beams": asked.get("num_beams"),
            }
            subject = self.model.subject._replace(generation=settle(Generation(), given))
            prompts, _ = prompting.fitted(subject, [requests[index].args[0] for index in indices])
            for index, result in zip(
                indices, writer(subject, [stop] if isinstance(stop, str) else stop)(prompts, 0, None), strict=True
            ):
                found[index] = result["text"]
        return found


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
