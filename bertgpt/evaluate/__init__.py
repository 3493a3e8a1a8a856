"""Scores a model on a task, with intervals."""

import dataclasses

from bertgpt import tasks
from bertgpt.evaluate import corpus, prompting
from bertgpt.evaluate.options import Options
from bertgpt.inference.decoding.generate import settle
from bertgpt.inference.decoding.options import Generation
from bertgpt.pretrained import Model
from bertgpt.tasks.finetuning.contrastive import Contrastive
from bertgpt.tasks.finetuning.text2text import Text2Text
from bertgpt.utils.errors import require
from bertgpt.utils.scores import Scores

__all__ = ["Options", "score"]


def score(model: Model, options: Options) -> Scores:
    name, taught = options.task, tasks.taught(model.heads, model.framing)
    if name in ("perplexity", "causal", "masked"):
        return corpus.score(model, corpus.documents(options), options)
    if name == "pairs":
        return prompting.minimal_pairs(model, options)
    if name in ("last-word", "choice") or (name == "classify" and model.arch.token_head):
        return prompting.choose(model, options)

    task, subject = tasks.LABELLED[name.replace("retrieval", "contrastive")](), model.subject
    if name == "text2text":
        model.require_language_model("write")
        task = Text2Text(options.template or model.framing.template)
        task.body(model.arch)
        given = {key: getattr(options, key) for key in ("beams", "max_new_tokens", "early_stopping")}
        subject = subject._replace(generation=settle(Generation() if options.plain else model.generation, given))
    elif isinstance(task, Contrastive):
        task = Contrastive(pooling=model.framing.pooled_by(options.pool))
    else:
        has = f"was fine-tuned for {taught}" if taught else "has no task head"
        require(taught == name, f"this model {has}, so it cannot be scored on {name}: run finetune --task {name} first")
        prompted = options.template or options.shots or options.label_words
        require(not prompted, "this model has a head for the task, so it takes no template, shots or label words")
    if options.window:
        framing = dataclasses.replace(model.framing, window=options.window_for(model.arch.context))
        subject = subject._replace(form=dataclasses.replace(subject.form, framing=framing))
    examples = task.read(dataclasses.replace(options.wanted, count=model.framing.texts))
    if isinstance(task, Text2Text) and options.shots:
        return prompting.write_after_shots(subject, task, examples, options)
    return task.score(subject, task.aligned(examples[: options.limit], subject.form))
