"""Scores a model on a task: by perplexity, by prompting, or with its fine-tuned head. `bertgpt eval` runs this."""

import dataclasses

from bertgpt import tasks
from bertgpt.data.tables import templates
from bertgpt.evaluate import corpus, minimal_pairs, prompting
from bertgpt.evaluate.options import Options
from bertgpt.inference.decoding.generate import settle
from bertgpt.inference.decoding.options import Generation
from bertgpt.pretrained import Model
from bertgpt.tasks.finetuning.labelled import EvaluatedModel
from bertgpt.tasks.finetuning.text2text import Text2Text
from bertgpt.utils.errors import require
from bertgpt.utils.scores import Scores

__all__ = ["Options", "score"]


def score(model: Model, options: Options) -> Scores:
    """The metrics of `options.task`, with each example's prediction."""
    if options.task in ("perplexity", "causal", "masked"):
        return corpus.score(model, corpus.documents(options, model.tokenizer), options)
    if options.task == "pairs":
        return minimal_pairs.score(model, options)
    classifies_by_prompting = options.task == "classify" and model.arch.token_head
    if options.task in ("last-word", "choice") or classifies_by_prompting:
        return prompting.choose(model, options)

    task = _labelled_task(model, options)
    subject = _with_options(model, options)
    classes = model.heads[0].labels if model.heads else ()
    examples = task.read(dataclasses.replace(options.wanted, count=model.framing.texts, classes=classes))
    if isinstance(task, Text2Text) and (options.shots or options.chat):
        return prompting.write_after_shots(subject, task, examples, options)
    first = examples[0]
    shown = templates.fill(task.template_for(subject.form), first.texts) if isinstance(task, Text2Text) else first.texts
    prompting.show_example(shown, first.label)
    return task.score(subject, task.aligned(examples[: options.limit], subject.form))


def _labelled_task(model: Model, options: Options) -> tasks.Labelled:
    """The fine-tuning task that reads and scores the data. A model that cannot do it is an error."""
    name = options.task
    if name == "text2text":
        model.require_language_model("write")
        template = options.template or model.framing.template
        task = dataclasses.replace(model.labelled_task(name), template=template)  # type: ignore[call-arg]
        task.body(model.arch)  # Refuses a model with no decoder.
        return task
    if name in ("retrieval", "contrastive"):
        pooling = model.framing.pooled_by(options.pool)
        return dataclasses.replace(model.labelled_task("contrastive"), pooling=pooling)  # type: ignore[call-arg]

    finetuned_for = tasks.taught(model.heads, model.framing)
    state = f"was fine-tuned for {finetuned_for}" if finetuned_for else "has no task head"
    advice = f"run finetune --task {name} first"
    require(finetuned_for == name, f"this model {state}, so it cannot be scored on {name}: {advice}")
    is_prompted = options.template or options.shots or options.label_words or options.chat
    require(
        not is_prompted, "this model has a head for the task, so it takes no template, shots, label words or --chat"
    )
    return model.labelled_task(name)


def _with_options(model: Model, options: Options) -> EvaluatedModel:
    """The model, with the generation settings and the window that the options ask for."""
    subject = model.subject
    if options.task == "text2text":
        defaults = Generation() if options.plain else model.generation
        overrides = {key: getattr(options, key) for key in ("beams", "max_new_tokens", "early_stopping")}
        subject = subject._replace(generation=settle(defaults, overrides))
    if options.task in ("retrieval", "contrastive") and model.framing.embed_window and not options.window:
        options = dataclasses.replace(options, window=min(model.framing.embed_window, model.arch.context))
    if options.window:
        framing = dataclasses.replace(model.framing, window=options.window_for(model.arch.context))
        subject = subject._replace(form=dataclasses.replace(subject.form, framing=framing))
    return subject
