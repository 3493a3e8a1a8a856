"""A model for lm-evaluation-harness. This runs the harness's own command line, with the model registered:

    python -m bertgpt.harness --model bertgpt --model_args model=runs/gpt --tasks lambada_openai

In Python, pass `BertGpt("runs/gpt")` to the harness as its model.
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
from bertgpt.utils.usercode import CodeArgument

if not importlib.util.find_spec("lm_eval"):
    _error_type = SystemExit if __name__ == "__main__" else ImportError  # A command gets no traceback.
    raise _error_type("this needs the harness: pip install 'bertgpt[harness]'")

from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

_DEFAULT_MAX_NEW_TOKENS = 256


@register_model("bertgpt")
class BertGpt(LM):
    def __init__(self, model: str | Model, precision: str = "float32", code: CodeArgument = (), **unused: Any) -> None:
        """`model` is any MODEL. The harness also passes a batch size and a device, which bertgpt chooses itself."""
        super().__init__()
        self.model = model if isinstance(model, Model) else load(str(model), precision=precision, code=code)
        self.model.require_language_model("be prompted")
        self._spec = self.model.subject.form

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        """For each context and continuation: its log-probability, and whether greedy decoding would give it."""
        cases_by_request = []
        for request in requests:
            context, continuation, *_ = request.args
            cases, _ = prompting.cases(self._spec, context, continuation, self.model.arch.context)
            cases_by_request.append(cases)
        log_p, is_greedy = self.model.judge.totals(cases_by_request)
        return list(zip(log_p.tolist(), is_greedy.tolist(), strict=True))

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        """As the harness asks: every token is scored, the first after a BOS, in windows that do not overlap."""
        require(self.model.arch.stacks == ("decoder",), "only a decoder gives a probability to a whole text")
        window = min(self.model.arch.context, corpus.LONGEST)
        bos = self._spec.tokenizer.special.start
        cases_by_request = []
        for ids in self._spec.encode([request.args[0] for request in requests]):
            windows = corpus.strided([bos, *ids], first=1, window=window, stride=window)
            cases_by_request.append([case for case, _ in windows])
        log_p, _ = self.model.judge.totals(cases_by_request)
        return log_p.tolist()

    def generate_until(self, requests: list[Any]) -> list[str]:
        """Generates a text for each prompt. Requests with the same generation arguments are batched together."""
        require(self.model.arch.decoder_layers, "an encoder cannot generate")
        prompts = [request.args[0] for request in requests]
        arguments = [request.args[1] for request in requests]
        groups = collections.defaultdict(list)
        for index, request_arguments in enumerate(arguments):
            groups[repr(request_arguments)].append(index)

        texts = [""] * len(requests)
        for indices in groups.values():
            generated = self._generate([prompts[index] for index in indices], arguments[indices[0]])
            for index, text in zip(indices, generated, strict=True):
                texts[index] = text
        return texts

    def _generate(self, prompts: list[str], arguments: dict[str, Any]) -> list[str]:
        """`arguments` has the harness's names for the generation settings."""
        max_new_tokens = arguments.get("max_gen_toks") or arguments.get("max_new_tokens") or _DEFAULT_MAX_NEW_TOKENS
        settings = {"max_new_tokens": max_new_tokens, "beams": arguments.get("num_beams")}
        if arguments.get("do_sample"):
            settings |= {name: arguments.get(name) for name in ("temperature", "top_k", "top_p")}
        stop = arguments.get("until") or []
        if isinstance(stop, str):
            stop = [stop]

        subject = self.model.subject._replace(generation=settle(Generation(), settings))
        prompt_ids, _ = prompting.fit_prompts(subject, prompts)
        generate = writer(subject, stop)
        return [result["text"] for result in generate(prompt_ids, seed=0, stream=None)]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
