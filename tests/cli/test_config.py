"""`bertgpt config`, and the reference that it generates."""

import dataclasses
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt  # It comes with rich.

from bertgpt import config, parts, tasks
from bertgpt.cli.config import all_keys, as_flag_value, markdown_page
from bertgpt.tasks.pretraining.masked import Masked
from bertgpt.utils import field_docs

PAGE = Path(__file__).parents[2] / "docs/config.md"
EXPERTS = {"model.mlp.name": "experts"}
OWN_TASK = '''
import dataclasses

from bertgpt.tasks.pretraining.causal import Causal


@dataclasses.dataclass(frozen=True)
class Skipping(Causal):
    skip: int = 1  # How many tokens to skip.
    sides: tuple[str, ...] = ("left",)
    """Where to
    skip them."""
    bare: float | None = None
'''


@dataclasses.dataclass(frozen=True)
class Odd(Masked):
    bare: int = 0
    markup: str = "a|b"  # Turns <s> into *x* | `<0> | y`, [a](b), __c__ &amp; ~~d~~ \ and a lone `.


def undescribed():
    return [(key.key, key.task) for key in all_keys(list(tasks.BUILT_IN)) if not key.description]


def test_every_key_has_a_description():
    assert not undescribed(), "give each of these fields a trailing comment, or a docstring on the line under it"


def test_a_key_without_a_description_is_noticed(monkeypatch):
    before = undescribed()
    monkeypatch.setitem(tasks.BUILT_IN, "odd", Odd)
    assert undescribed() == [*before, ("task.bare", "odd")]


@pytest.mark.parametrize("task", tasks.BUILT_IN)
def test_the_reference_has_exactly_the_keys_and_defaults_of_a_config(cli, task):
    listed = {row["key"]: row["default"] for row in cli.json("config")["results"] if row["task"] in (None, task)}
    assert listed | {"task.name": task} == config.default_values({"task.name": task} | EXPERTS)


@pytest.mark.parametrize("task", tasks.BUILT_IN)
def test_a_default_can_be_pasted_into_a_flag(task):
    flags = {key.key: as_flag_value(key.default) for key in all_keys([task])}
    assert config.resolve(flags | {"task.name": task}).flat == config.to_flat(config.defaults(task))


def test_the_page_is_up_to_date(cli):
    generated = cli("config", "--markdown").out
    assert PAGE.read_text(encoding="utf-8") == generated, "run `bertgpt config --markdown > docs/config.md`"


def test_the_page_has_a_row_for_every_key():
    rows = re.findall(r"^\| `([\w.]+)` \|", markdown_page(), re.MULTILINE)
    keys = [key.key for key in all_keys(list(tasks.BUILT_IN)) if key.key != "task.z_loss"]
    assert sorted(rows) == sorted(["task.z_loss", *keys, *parts.own_keys(EXPERTS)])


def test_text_in_the_tables_stays_text(monkeypatch):
    monkeypatch.setitem(tasks.BUILT_IN, "odd", Odd)
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown_page())
    assert re.findall("<td>(.*)</td>", html)[-4:] == [
        "<code>task.markup</code>",
        "str",
        "<code>a|b</code>",
        r"Turns &lt;s&gt; into *x* | <code>&lt;0&gt; | y</code>, [a](b), __c__ &amp;amp; ~~d~~ \ and a lone `.",
    ]


def test_a_prefix_chooses_the_keys(cli):
    assert cli("config", "optim.lr").out.splitlines() == [
        "optim.lr  (float; default 0.001)",
        "    The peak learning rate. With the transfer rules, it is that of the base run.",
        "",
        "A recipe overrides many of these defaults. Add --config CONFIG to see its values.",
    ]
    types = {row["key"]: row["type"] for row in cli.json("config", "model.")["results"]}
    assert all(key.startswith("model.") for key in types)
    assert types["model.norm"] == "layer | rms"
    assert types["model.kv_heads"] == "int | none"
    assert types["model.pooler"] == "tanh | relu | gelu | none"
    assert types["model.windows"] == "list of int"


def test_a_key_that_several_tasks_have_is_listed_for_each(cli):
    defaults = {row["task"]: row["default"] for row in cli.json("config", "task.mask_rate")["results"]}
    assert defaults == {"masked": 0.15, "span": 0.15, "denoise": 0.3, "electra": 0.15, "hybrid": 0.3}
    assert "task.mask_rate  (task denoise; float; default 0.3)" in cli("config", "task.mask_rate").out


def test_a_recipe_shows_its_values_and_its_task(cli):
    rows = cli.json("config", "--config", "modern_bert", "--config.steps=2e3")["results"]
    values = {row["key"]: row["value"] for row in rows}
    assert values["optim.name"] == "muon"
    assert values["steps"] == 2000
    assert {row["task"] for row in rows} == {None, "masked"}
    shown = cli("config", "task.mask_rate", "--config", "modern_bert").out
    assert shown.startswith("task.mask_rate = 0.3  (float; default 0.15)\n")
    assert "overrides" not in shown


def test_a_task_of_the_user_shows_its_keys(cli, tmp_path):
    (tmp_path / "own.py").write_text(OWN_TASK)
    flags = ["--config", "gpt", f"--config.task.name={tmp_path}/own.py:Skipping", "--config.task.skip=3"]
    _name, _z_loss, *rows = cli.json("config", "task.", *flags)["results"]
    assert [(row["key"], row["type"], row["default"], row["value"], row["description"]) for row in rows] == [
        ("task.skip", "int", 1, 3, "How many tokens to skip."),
        ("task.sides", "list of str", ["left"], ["left"], "Where to skip them."),
        ("task.bare", "float | none", None, None, ""),
    ]


def test_a_value_cannot_steer_the_terminal(cli):
    assert r"data.text = \x1b[2J" in cli("config", "data.text", "--config", "gpt", "--config.data.text=\x1b[2J").out


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["optim.lrr"], "no config key starts with 'optim.lrr': the nearest is optim.lr"),
        (["lr", "--json"], "the nearest is optim.lr"),
        (["task.mask_rate", "--config", "gpt"], "no config key starts with 'task.mask_rate'"),
        (["--config.steps=5"], "needs --config"),
        (["--config", "gpt", "--config.steps=0"], "steps must be at least 1"),
        (["optim.", "--markdown"], "--markdown takes no PREFIX"),
    ],
)
def test_bad_input_is_refused(cli, arguments, message):
    assert message in cli.refusal("config", *arguments)


def test_descriptions_are_read_from_comments_and_docstrings():
    @dataclasses.dataclass
    class Base:
        """Not a field's."""

        inherited: int = 0  # From the base.
        redeclared: int = 0  # Still from the base.
        replaced: int = 0  # Old.

    @dataclasses.dataclass
    class Child(Base):
        redeclared: int = 1
        replaced: int = 1  # New.
        # A comment on its own line describes neither neighbour.
        hash_sign: str = "# not a comment"
        directive: int = 0  # type: ignore[assignment]
        both: int = 0  # A remark.
        """The docstring
        wins."""
        wrapped: tuple[int, ...] = (
            1,
            2,
        )  # After the bracket.

    assert field_docs.descriptions(Child) == {
        "inherited": "From the base.",
        "redeclared": "Still from the base.",
        "replaced": "New.",
        "both": "The docstring wins.",
        "wrapped": "After the bracket.",
    }


def test_a_class_without_source_has_no_descriptions():
    assert field_docs.descriptions(dataclasses.make_dataclass("Made", [("size", int, 0)])) == {}
