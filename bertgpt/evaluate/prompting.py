"""Zero-shot and few-shot prompting: a pretrained model picks the choice it finds likeliest, or writes an answer."""

import dataclasses
import itertools
import math
import os
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from scipy.special import log_softmax

from bertgpt.data.keyed import mix
from bertgpt.data.tables import templates
from bertgpt.data.tokenizers import chat, marked
from bertgpt.evaluate import questions
from bertgpt.evaluate.options import Options
from bertgpt.evaluate.questions import Question
from bertgpt.inference import scoring
from bertgpt.inference.scoring import Case
from bertgpt.pretrained import Model
from bertgpt.tasks.finetuning.labelled import EvaluatedModel
from bertgpt.tasks.finetuning.spec import Example, TaskSpec
from bertgpt.tasks.finetuning.text2text import Text2Text, overlap_scores, write
from bertgpt.utils import console, scores
from bertgpt.utils.errors import require

BETWEEN_SHOTS = "\n\n"


def choose(model: Model, options: Options) -> scores.Scores:
    """Scores multiple choice, classification by label words, or the last word of a passage."""
    model.require_language_model("be prompted")
    subject = _for_prompts(model.subject, options)
    spec = subject.form
    test_set = questions.read(options.wanted, options, spec.tokenizer)
    shot_set = test_set
    if options.shots_from:
        shots_wanted = dataclasses.replace(options.wanted, files=options.shots_from, classes=test_set.labels)
        shot_set = questions.read(shots_wanted, options, spec.tokenizer, test_set.labels)
    asked = test_set.each[: options.limit]

    prompts = _few_shot_prompts(asked, shot_set.each, options)
    if options.chat:
        require(
            not any(question.gap for question in asked), "--chat cannot fill a gap: the answer is a turn of its own"
        )
        prompts = _in_chat(prompts, spec, options)
        asked = [question._replace(choices=[choice.lstrip(" ") for choice in question.choices]) for question in asked]
    first = asked[0]
    gap = f"{marked.GAP}{first.after}" if first.gap else ""
    show_example(prompts[0] + gap, first.choices[first.answer], first.choices)

    window = options.window_for(model.arch.context)
    log_p, is_greedy, is_truncated = _score_choices(model, spec, asked, prompts, window)
    prompts = [marked.unmarked(prompt) for prompt in prompts]
    question_stops = np.cumsum([len(question.choices) for question in asked])
    log_p_by_question = np.split(log_p, question_stops[:-1])
    if options.task == "last-word":
        found = _last_word_scores(asked, prompts, log_p, is_greedy)
    else:
        found = _choice_scores(asked, prompts, log_p_by_question, test_set.labels)
    if options.task == "classify":
        return _with_truncation(found, is_truncated, window)

    if test_set.labels:  # Classification metrics have no chance in them.
        found = scores.joined(found, scores.centred(_chance(asked), centred=_is_likeliest(asked, log_p_by_question)))
    if spec.arch.stacks == ("decoder",):  # The other families score other text, or have no true likelihood.
        found = scores.joined(found, _bits_per_byte(asked, prompts, log_p_by_question))
    return _with_truncation(found, is_truncated, window)


def show_example(given: str | Sequence[str], expected: object, choices: Sequence[str] = ()) -> None:
    """Prints the first example, so that a file that was misread shows at once."""
    texts = marked.unmarked(given) if isinstance(given, str) else given[0] if len(given) == 1 else list(given)
    line = f"The first example: {console.excerpt(texts)}"
    if expected is not None:
        line += f" -> {console.excerpt(expected)}"
    if len(choices) > 1:
        line += f", among {console.excerpt(list(choices))}"
    console.say(line)


def _for_prompts(subject: EvaluatedModel, options: Options) -> EvaluatedModel:
    """A chat template writes any BOS itself."""
    if not options.chat:
        return subject
    require(subject.form.arch.stacks == ("decoder",), "--chat is for decoders")
    framing = dataclasses.replace(subject.form.framing, prefix=(), suffix=())
    return subject._replace(form=dataclasses.replace(subject.form, framing=framing))


def _in_chat(prompts: Sequence[str], spec: TaskSpec, options: Options) -> list[str]:
    return [chat.prompt(spec.framing.chat, spec.tokenizer, prompt, options.system) for prompt in prompts]


def _few_shot_prompts(asked: Sequence[Question], shots_from: Sequence[Question], options: Options) -> list[str]:
    """Each question's prompt, after its heading and its solved examples."""
    solved = [(shot.input, shot.prompt + shot.choices[shot.answer] + shot.after) for shot in shots_from]
    all_shots = _draw_shots([question.input for question in asked], solved, options)
    return [question.heading + shots + question.prompt for shots, question in zip(all_shots, asked, strict=True)]


def _draw_shots(inputs: Sequence[Hashable], solved: Sequence[tuple[Hashable, str]], options: Options) -> Iterator[str]:
    """For each input, the text of the solved examples to put before it. `solved` has each one's input and full text.

    No shot has the same input as the example that it precedes, wherever it came from.
    """
    for index, asked_input in enumerate(inputs):
        order = np.argsort(mix(options.seed, index, np.arange(len(solved)))) if options.shots else ()
        shuffled = (solved[number] for number in order)
        candidates = (text for shot_input, text in shuffled if shot_input != asked_input)
        shots = list(itertools.islice(candidates, options.shots))
        require(len(shots) == options.shots, f"--shots {options.shots}: there are only {len(shots)} other examples")
        yield "".join(shot + BETWEEN_SHOTS for shot in shots)


def _score_choices(
    model: Model, spec: TaskSpec, asked: Sequence[Question], prompts: Sequence[str], window: int
) -> tuple[np.ndarray, np.ndarray, list[bool]]:
    """For every choice of every question in turn: its log-probability, and whether greedy decoding would give it.

    The third result says of each question whether its prompt lost its start.
    """
    cases_by_choice = []
    is_truncated = [False] * len(asked)
    for index, (question, prompt) in enumerate(zip(asked, prompts, strict=True)):
        for choice in question.choices:
            if question.scores_rest and spec.arch.stacks == ("decoder",):
                choice_cases, was_truncated = cases(spec, prompt + choice, question.rest, window)
            else:
                choice_cases, was_truncated = cases(spec, prompt, choice, window, question.after, question.gap)
            cases_by_choice.append(choice_cases)
            is_truncated[index] |= was_truncated
    log_p, is_greedy = model.judge.totals(cases_by_choice)
    return log_p, is_greedy, is_truncated


def _last_word_scores(
    asked: Sequence[Question], prompts: Sequence[str], log_p: np.ndarray, is_greedy: np.ndarray
) -> scores.Scores:
    """LAMBADA's metrics. A word is correct only if every one of its tokens is the likeliest."""
    records = []
    for question, prompt, word_log_p, correct in zip(asked, prompts, log_p.tolist(), is_greedy.tolist(), strict=True):
        (word,) = question.choices
        records.append({"input": prompt, "expected": word, "log_probability": word_log_p, "correct": correct})

    def summarise(stats: np.ndarray) -> dict[str, float]:
        correct, losses = stats.T
        return {"accuracy": correct.mean(), "perplexity": np.exp(losses.mean()), "loss": losses.mean()}

    found = scores.Scores(np.stack([is_greedy, -log_p], axis=1), summarise, records)
    no_chance = [0.0] * len(asked)  # There are no choices to guess among.
    return scores.joined(found, scores.centred(no_chance, centred=is_greedy.tolist()))


def _choice_scores(
    asked: Sequence[Question], prompts: Sequence[str], log_p_by_question: Sequence[np.ndarray], labels: Sequence[str]
) -> scores.Scores:
    """Classification metrics if the choices stand for `labels`, and otherwise multiple-choice accuracy."""
    records = []
    for question, prompt, choice_log_p in zip(asked, prompts, log_p_by_question, strict=True):
        names = labels or range(len(question.choices))
        records.append(
            {
                "input": prompt,
                "choices": question.choices,
                "expected": names[question.answer],
                "label": names[int(choice_log_p.argmax())],
                "log_probabilities": choice_log_p.tolist(),
            }
        )
    if labels:
        true_classes = [question.answer for question in asked]
        return scores.classification(records, true_classes, log_softmax(np.array(log_p_by_question), axis=1))

    correct = _is_likeliest(asked, log_p_by_question)
    correct_per_character = []  # lm-evaluation-harness's acc_norm.
    for question, choice_log_p in zip(asked, log_p_by_question, strict=True):
        characters = [max(1, len(choice.removeprefix(" "))) for choice in question.choices]
        if question.scores_rest:  # The same words are scored after each choice.
            characters = [1] * len(characters)
        correct_per_character.append(np.argmax(choice_log_p / characters) == question.answer)
    accuracies = scores.means(records, accuracy=correct, accuracy_norm=correct_per_character)
    centred = scores.centred(_chance(asked), centred=correct, centred_norm=correct_per_character)
    return scores.joined(accuracies, centred)


def _is_likeliest(asked: Sequence[Question], log_p_by_question: Sequence[np.ndarray]) -> list[bool]:
    """Whether each question's right answer has the highest log-probability of its choices."""
    return [log_p.argmax() == question.answer for question, log_p in zip(asked, log_p_by_question, strict=True)]


def _chance(asked: Sequence[Question]) -> list[float]:
    return [1 / len(question.choices) for question in asked]


def _bits_per_byte(
    asked: Sequence[Question], prompts: Sequence[str], log_p_by_question: Sequence[np.ndarray]
) -> scores.Scores:
    """Of the text that a decoder is scored on for each right answer, with the white space before it."""
    answer_log_p = []
    texts = []
    for question, prompt, log_p in zip(asked, prompts, log_p_by_question, strict=True):
        answer_log_p.append(log_p[question.answer])
        if question.scores_rest:
            text = question.rest
        else:
            white_space = prompt.removeprefix(prompt.rstrip())
            text = white_space + question.choices[question.answer] + question.after
        texts.append(marked.unmarked(text))
    return scores.bits_per_byte(answer_log_p, texts)


def cases(
    spec: TaskSpec, prompt: str, choice: str, window: int, after: str = "", gap: bool = False
) -> tuple[list[Case], bool]:
    """The model inputs that score a choice after a prompt, and whether the start of the prompt was cut to fit.

    A choice that is longer than the window is scored whole, with a sliding window.
    With `gap`, the choice stands at a template's `[MASK]`, and the text `after` follows it.
    """
    # A token holds the space before it, so the prompt's trailing white space moves to the choice.
    stripped_prompt = prompt.rstrip()
    choice = prompt[len(stripped_prompt) :] + choice
    if len(spec.arch.stacks) == 2:
        return _encoder_decoder_cases(spec, stripped_prompt, choice, window, after, gap)
    if spec.arch.encoder_layers and not gap and choice[-1:].isalnum():
        after = "."  # Or an encoder would expect punctuation where the choice stands.
    return _one_stack_cases(spec, stripped_prompt, choice, window, after)


def _encoder_decoder_cases(
    spec: TaskSpec, prompt: str, choice: str, window: int, after: str, gap: bool
) -> tuple[list[Case], bool]:
    """The encoder reads the prompt, and the decoder is scored on the choice."""
    special = spec.tokenizer.special
    framing = spec.framing
    room = window - len(framing.prefix) - len(framing.suffix)
    prompt_ids, after_ids, choice_ids = spec.encode([prompt, after, choice if gap else choice.lstrip(" ")])

    gap_marker = []
    before_choice = []  # In the decoder.
    if gap and framing.sentinels:  # T5 answers a gap after its sentinel.
        gap_marker = [special.sentinels[0]]
        before_choice = gap_marker
    elif gap:  # BART writes the whole text out again.
        gap_marker = [special.mask]
        before_choice = prompt_ids[-math.ceil(room / 2) :]

    text_ids = [*prompt_ids, *gap_marker, *after_ids]
    encoder_ids = [*framing.prefix, *text_ids[-room:], *framing.suffix]
    decoder_prefix = [framing.decoder_start or 0, *framing.prefix]
    written_ids = [*before_choice, *choice_ids]
    all_cases = []
    for piece in _pieces(len(before_choice), len(written_ids), room):
        dropped = max(0, piece.stop - room)
        row = [*decoder_prefix, *written_ids[dropped : piece.stop]]
        case = scoring.continuation(row, len(decoder_prefix) + piece.start - dropped)
        all_cases.append(case._replace(rows=(encoder_ids, *case.rows)))
    return all_cases, max(len(text_ids), len(written_ids)) > room


def _one_stack_cases(spec: TaskSpec, prompt: str, choice: str, window: int, after: str) -> tuple[list[Case], bool]:
    """A decoder is scored on the choice and all that follows it. An encoder has each of its tokens masked in turn."""
    special = spec.tokenizer.special
    framing = spec.framing
    prompt_ids, through_choice_ids, all_ids = spec.encode([prompt, prompt + choice, prompt + choice + after])
    # The choice starts where the two tokenizations differ, since a token may span the join.
    choice_start = len(os.path.commonprefix([prompt_ids, through_choice_ids]))  # noqa: RUF071
    choice_stop = len(through_choice_ids)
    require(choice_start < choice_stop, f"the choice {choice!r} has no tokens")

    prefix = list(framing.prefix)
    is_decoder = bool(spec.arch.decoder_layers)
    if is_decoder and not prefix and choice_start == 0:
        prefix = [special.start]  # The first token needs something to be predicted from.
    room = window - len(prefix) - len(framing.suffix)
    if is_decoder:
        room += 1  # The last token is predicted, but never read.

    all_cases = []
    for piece in _pieces(choice_start, len(all_ids), room):
        dropped = max(0, piece.stop - room)
        row = [*prefix, *all_ids[dropped : piece.stop]]
        text_to_row = len(prefix) - dropped
        if is_decoder:
            all_cases.append(scoring.continuation(row, piece.start + text_to_row))
        else:
            masked = [position + text_to_row for position in piece if position < choice_stop]
            all_cases += scoring.each_masked([*row, *framing.suffix], masked, special.mask)
    return all_cases, len(all_ids) > room


def _pieces(start: int, stop: int, room: int) -> list[range]:
    """The tokens to score, in one piece if they fit. Otherwise each piece leaves half the room for what precedes it."""
    least_context = min(start, 1)
    size = stop - start if stop - start + least_context <= room else max(1, room // 2)
    return [range(first, min(first + size, stop)) for first in range(start, stop, max(1, size))]


def _with_truncation(found: scores.Scores, is_truncated: Sequence[bool], window: int) -> scores.Scores:
    """Adds the share of the prompts that lost their start, as a metric that outlives the warning."""
    if any(is_truncated):
        console.warn(f"cut the start of {sum(is_truncated):,} of {len(is_truncated):,} prompts to fit {window} tokens")
    return scores.joined(found, scores.means((), truncated_prompts=is_truncated))


def write_after_shots(
    subject: EvaluatedModel, task: Text2Text, examples: Sequence[Example], options: Options
) -> scores.Scores:
    """text2text by prompting: generates each answer after some solved examples or in a chat, and scores it."""
    asked = examples[: options.limit]
    shots_from = examples
    if options.shots_from:
        shots_from = task.read(dataclasses.replace(options.wanted, files=options.shots_from))

    subject = _for_prompts(subject, options)
    template = task.marked_template(subject.form)
    if options.chat and not (task.template or subject.form.framing.template):
        template = "{text}\n" if options.shots else "{text}"
    space = "" if template[-1].isspace() else " "
    solved = [(shot.texts, templates.fill(template, shot.texts) + space + shot.label[0]) for shot in shots_from]
    all_shots = _draw_shots([example.texts for example in asked], solved, options)
    texts = [shots + templates.fill(template, example.texts) for shots, example in zip(all_shots, asked, strict=True)]

    if options.chat:
        texts = _in_chat(texts, subject.form, options)
    show_example(texts[0], asked[0].label)
    prompts, is_truncated = fit_prompts(subject, texts)
    found = overlap_scores(asked, [{"text": text} for text in write(subject, prompts, options.chat)])
    return _with_truncation(found, is_truncated, subject.form.window)


def fit_prompts(subject: EvaluatedModel, texts: Sequence[str]) -> tuple[list[list[int]], list[bool]]:
    """Tokenized prompts that leave room to generate, and whether each lost its start for it."""
    spec = subject.form
    encoded = spec.encode(texts)
    room = spec.room()
    if not spec.arch.encoder_layers:  # The answer shares the prompt's row.
        room -= min(subject.generation.max_new_tokens, room // 2)
    prompts = [spec.row(0, ids[-room:]).ids for ids in encoded]
    return prompts, [len(ids) > room for ids in encoded]
