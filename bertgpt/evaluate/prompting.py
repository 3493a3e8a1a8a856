"""Tasks that a pretrained model does as it is, by which text it finds likelier."""

import dataclasses
import os
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from scipy.special import log_softmax

from bertgpt.data.keyed import mix
from bertgpt.data.tables import columns, templates
from bertgpt.evaluate import questions
from bertgpt.evaluate.options import Options
from bertgpt.inference import scoring
from bertgpt.inference.scoring import Case
from bertgpt.pretrained import Model
from bertgpt.tasks.finetuning.labelled import EvaluatedModel
from bertgpt.tasks.finetuning.spec import Example, TaskSpec
from bertgpt.tasks.finetuning.text2text import Text2Text, overlap_scores, write
from bertgpt.utils import console, scores
from bertgpt.utils.errors import require

BETWEEN_SHOTS = "\n\n"
_PAIRS = [
    ("sentence_good", "sentence_bad"),
    ("good", "bad"),
    ("grammatical", "ungrammatical"),
    ("correct", "incorrect"),
]


def choose(model: Model, options: Options) -> scores.Scores:
    """Multiple choice, classification by label words, and the last word of a passage."""
    model.require_language_model("be prompted")
    asked = questions.read(options.wanted, options)
    pool = (
        questions.read(dataclasses.replace(options.wanted, files=options.shots_from), options, asked.labels)
        if options.shots_from
        else asked
    )
    each, form = asked.each[: options.limit], model.subject.form
    solved = [(q.prompt, q.prompt + q.choices[q.answer] + q.after) for q in pool.each]
    prompts = [
        shots + q.prompt for shots, q in zip(draw_shots([q.prompt for q in each], solved, options), each, strict=True)
    ]
    window = options.window_for(model.arch.context)
    built = [
        [cases(form, prompt, choice, window, q.after, q.gap) for choice in q.choices]
        for prompt, q in zip(prompts, each, strict=True)
    ]
    _report_cuts(sum(any(cut for _, cut in own) for own in built), len(each), window)
    log_p, likeliest = model.judge.totals([found for own in built for found, _ in own])

    if options.task == "last-word":
        rows = [
            {"input": prompt, "expected": q.choices[0], "log_probability": value, "correct": right}
            for prompt, q, value, right in zip(prompts, each, log_p.tolist(), likeliest.tolist(), strict=True)
        ]
        return scores.Scores(
            np.stack([likeliest, -log_p], 1),
            lambda stats: {
                "accuracy": stats[:, 0].mean(),
                "perplexity": np.exp(stats[:, 1].mean()),
                "loss": stats[:, 1].mean(),
            },
            rows,
        )
    split = np.split(log_p, np.cumsum([len(q.choices) for q in each])[:-1])
    names = [asked.labels or range(len(q.choices)) for q in each]
    rows = [
        {
            "input": prompt,
            "choices": q.choices,
            "expected": name[q.answer],
            "label": name[int(own.argmax())],
            "log_probabilities": own.tolist(),
        }
        for prompt, q, own, name in zip(prompts, each, split, names, strict=True)
    ]
    if asked.labels:
        return scores.classification(rows, [q.answer for q in each], log_softmax(np.array(split), 1))
    right = [
        (own.argmax() == q.answer, np.argmax(own / [max(1, len(c.removeprefix(" "))) for c in q.choices]) == q.answer)
        for q, own in zip(each, split, strict=True)
    ]
    accuracy, normalised = np.array(right).T
    return scores.means(rows, accuracy=accuracy, accuracy_norm=normalised)


def draw_shots(own: Sequence[Hashable], pool: Sequence[tuple[Hashable, str]], options: Options) -> Iterator[str]:
    """For each example, solved ones to put before it. None has the example's own text, wherever it came from."""
    for index, text in enumerate(own):
        order = np.argsort(mix(options.seed, index, np.arange(len(pool)))) if options.shots else ()
        others = (pool[number][1] for number in order if pool[number][0] != text)
        shots = [shot for _, shot in zip(range(options.shots), others, strict=False)]
        require(len(shots) == options.shots, f"--shots {options.shots}: there are only {len(shots)} other examples")
        yield "".join(shot + BETWEEN_SHOTS for shot in shots)


def cases(
    form: TaskSpec, prompt: str, choice: str, window: int, after: str = "", gap: bool = False
) -> tuple[list[Case], bool]:
    """What scores a choice after a prompt, and whether the start of the prompt had to go."""
    special, prefix, suffix = form.tokenizer.special, form.framing.prefix, form.framing.suffix
    choice, prompt = prompt[len(prompt.rstrip()) :] + choice, prompt.rstrip()  # A token holds the space before it.
    if len(form.arch.stacks) == 2:
        marks = [special.sentinels[0]] if gap and form.framing.sentinels else [special.mask] * gap
        source, ending, answer = form.encode([prompt, after, choice.lstrip(" ") if not gap else choice])
        ids, room = [*source, *marks, *ending], window - len(prefix + suffix)
        # T5 answers a gap after its sentinel, and BART writes the whole text out again.
        lead = [*prefix, *(marks if form.framing.sentinels else source[-room // 2 :] * gap)]
        case = scoring.continuation([form.framing.decoder_start or 0, *lead, *answer[: room // 2]], 1 + len(lead))
        return [case._replace(rows=([*prefix, *ids[-room:], *suffix], *case.rows))], len(ids) > room

    if form.arch.encoder_layers and not gap and choice[-1:].isalnum():
        after = "."  # Or an encoder would expect punctuation where the choice stands.
    before, through, whole = form.encode([prompt, prompt + choice, prompt + choice + after])
    first = len(os.path.commonprefix([before, through]))  # noqa: RUF071
    require(first < len(through), f"the choice {choice!r} has no tokens")
    room = window - len(prefix + suffix) + bool(form.arch.decoder_layers)
    lost = max(0, len(whole) - room)
    require(lost < max(1, first), f"the choice {choice[:30]!r} does not fit the model's context of {window} tokens")
    if form.arch.decoder_layers:
        lead = list(prefix) or [special.start] * (first == 0)
        return [scoring.continuation(lead + whole[lost:], len(lead) + first - lost)], lost > 0
    places = range(len(prefix) + first - lost, len(prefix) + len(through) - lost)
    return scoring.each_masked([*prefix, *whole[lost:], *suffix], places, special.mask), lost > 0


def _report_cuts(cut: int, total: int, window: int) -> None:
    if cut:
        console.warn(f"cut the start of {cut:,} of {total:,} prompts to fit {window} tokens")


def write_after_shots(
    subject: EvaluatedModel, task: Text2Text, examples: Sequence[Example], options: Options
) -> scores.Scores:
    form, each = subject.form, examples[: options.limit]
    pool = task.read(dataclasses.replace(options.wanted, files=options.shots_from)) if options.shots_from else examples
    template = task.template_for(form)
    solved = [
        (e.texts, templates.fill(template, e.texts) + " " * (not template[-1].isspace()) + e.label[0]) for e in pool
    ]
    shots = draw_shots([example.texts for example in each], solved, options)
    texts = [before + templates.fill(template, e.texts) for before, e in zip(shots, each, strict=True)]
    prompts, cut = fitted(subject, texts)
    _report_cuts(cut, len(each), form.window)
    return overlap_scores(each, [{"text": text} for text in write(subject, prompts)])


def fitted(subject: EvaluatedModel, texts: Sequence[str]) -> tuple[list[list[int]], int]:
    """Framed prompts that leave room to write, and how many lost their start for it."""
    form, encoded = subject.form, subject.form.encode(texts)
    room = form.room() - (0 if form.arch.encoder_layers else min(subject.generation.max_new_tokens, form.room() // 2))
    return [form.row(0, ids[-room:]).ids for ids in encoded], sum(len(ids) > room for ids in encoded)


def minimal_pairs(model: Model, options: Options) -> scores.Scores:
    """A pair is right if its first sentence is strictly the likelier."""
    found = options.wanted.open(also=[name for pair in _PAIRS for name in pair])
    usual = (list(map(str, names)) for pair in _PAIRS if all(names := [found.named(name) for name in pair]))
    good, bad = (not options.text and next(usual, None)) or found.texts(but=(), counts=(2,))
    rows = list(found.rows({"good": [good], "bad": [bad]}))[: options.limit]
    texts = [columns.as_text(cell, where).strip() for where, cells in rows for cell in cells]
    log_p = np.array([result["log_probability"] for result in model.score(texts)]).reshape(-1, 2)
    shown = [
        {"good": a, "bad": b, "log_probabilities": pair}
        for a, b, pair in zip(texts[::2], texts[1::2], log_p.tolist(), strict=True)
    ]
    return scores.means(shown, accuracy=log_p[:, 0] > log_p[:, 1])
