from typing import Literal

import pytest

from bertgpt import UserError
from bertgpt.utils import schema


@pytest.mark.parametrize(
    "hint, given, expected",
    [
        (int | float, "0.5", 0.5),
        (int | float, "2", 2),
        (int | float, "2.0", 2.0),
        (float | int, 2, 2),
        (None | int, "2e3", 2000),
        (int | None, "none", None),
        (str | int, "3", 3),
        (str | int, "auto", "auto"),
        (float | tuple[float, ...], "1,2", (1.0, 2.0)),
        (tuple[int, float], "1,0.5", (1, 0.5)),
        (Literal[1, 2], "2", 2),
    ],
)
def test_a_value_takes_the_type_that_suits_it(hint, given, expected):
    assert repr(schema.convert("key", given, hint)) == repr(expected)


@pytest.mark.parametrize(
    "hint, given", [(int | float, None), (int | float, "x"), (tuple[int, int], "1"), (Literal[1], 3)]
)
def test_a_value_that_suits_no_type_is_refused(hint, given):
    with pytest.raises(UserError, match="key must"):
        schema.convert("key", given, hint)
