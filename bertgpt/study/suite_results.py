"""What `bertgpt benchmark` shows of its sweep: each model's result, and the table of them all."""

from collections.abc import Sequence
from typing import Any

from bertgpt.study.arm import Arm
from bertgpt.study.grids import Grid, Interval
from bertgpt.study.results import Sweep
from bertgpt.study.suites import AVERAGE, BITS_PER_BYTE, SuiteEvaluation, SuiteTask
from bertgpt.study.verdicts import Row

Result = dict[str, Any]
_PROMPTING_METRICS = ("accuracy", "accuracy_norm", "chance", "perplexity", BITS_PER_BYTE, "truncated_prompts")
_TEST_FIELDS = ("verdict", "difference", "difference_interval", "p")


def of_model(sweep: Sweep, arm: Arm, suite: str) -> Result:
    """The fields of `--json`."""
    rows = {row["metric"]: row for row in sweep.comparison.rows if row["variant"] == arm.name}
    average = rows[f"{suite}/{AVERAGE}"]
    tasks: dict[str, Result] = {}
    for step in arm.then:
        if isinstance(step, SuiteTask):
            tasks |= _finetuned(sweep, arm, step, average["tuned"])
        elif isinstance(step, SuiteEvaluation):
            tasks[str(step.name)] = _prompted(sweep, arm, step)
    result = {"model": arm.name, "tasks": tasks, "average": average["mean"], **_tested(average)}
    if bits := rows.get(f"{suite}/{BITS_PER_BYTE}"):
        result[BITS_PER_BYTE] = {"average": bits["mean"], **_tested(bits)}
    return result


def _tested(row: Row) -> Result:
    return {"interval": row["interval"], **{field: row.get(field) for field in _TEST_FIELDS}}


def _finetuned(sweep: Sweep, arm: Arm, step: SuiteTask, tuned: dict[str, Any]) -> dict[str, Result]:
    rate = tuned.get(f"then.{step.name}.optim.lr") or step.config.get("optim.lr")
    tasks = {}
    for name, metric in step.scores.items():
        summary = sweep.summary(arm.name, metric)
        tasks[name] = {"score": summary["mean"], "interval": summary["interval"], "lr": rate and float(rate)}
    return tasks


def _prompted(sweep: Sweep, arm: Arm, step: SuiteEvaluation) -> Result:
    """A metric that the task does not have is None."""
    metric = f"{step.name}/{step.metric}"
    score = sweep.summary(arm.name, metric)
    others = {name: sweep.summary(arm.name, f"{step.name}/{name}") for name in _PROMPTING_METRICS}
    counts = (entry.bootstraps[metric].examples for entry in sweep.finished if entry.variant == arm.name)
    return {
        "score": score["mean"],
        "interval": score["interval"],
        "lr": None,
        "metric": step.metric,
        "examples": next(counts, None),
        **{name: summary["mean"] for name, summary in others.items()},
        "intervals": {name: summary["interval"] for name, summary in others.items()},
    }


def by_model(results: Sequence[Result], notes: Sequence[str]) -> Grid:
    """A row for each model, and a column for each task."""
    rows = []
    for result in results:
        row = {"model": result["model"]}
        for name, task in result["tasks"].items():
            row |= _cells(name, task["score"], task["interval"])
        row |= _cells(AVERAGE, result["average"], result["interval"])
        row["against the first"] = result["verdict"]
        rows.append(row)
    return Grid(rows, notes)


def by_task(results: Sequence[Result], notes: Sequence[str]) -> Grid:
    """A row for each task and model, since a prompted task has several figures. The averages come last."""
    rows = []
    for name in results[0]["tasks"]:
        for result in results:
            task = result["tasks"][name]
            row = {"task": name, "model": result["model"]}
            row |= {column: task[column] for column in ("examples", "accuracy", "accuracy_norm", "chance")}
            row |= _cells("score", task["score"], task["interval"]) | {"verdict": None}
            row |= _cells("bits/byte", task[BITS_PER_BYTE], task["intervals"][BITS_PER_BYTE])
            row |= {"bits/byte verdict": None, "perplexity": task["perplexity"]}
            rows.append(row)
    for result in results:
        row = {"task": AVERAGE, "model": result["model"]}
        row |= _cells("score", result["average"], result["interval"]) | {"verdict": result["verdict"]}
        if bits := result.get(BITS_PER_BYTE):
            row |= _cells("bits/byte", bits["average"], bits["interval"]) | {"bits/byte verdict": bits["verdict"]}
        rows.append(row)
    definition = "A score is (accuracy - chance) / (1 - chance)"
    if per_character := [name for name, task in results[0]["tasks"].items() if task["metric"] == "centred_norm"]:
        definition += f", with accuracy_norm for {', '.join(per_character)}"
    return Grid(rows, [f"{definition}.", *notes])


def _cells(column: str, value: float | None, interval: list[float] | None) -> Result:
    return {column: value, f"{column} 95%": Interval(interval) if interval else None}
