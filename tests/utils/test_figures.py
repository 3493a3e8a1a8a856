import warnings

from matplotlib.figure import Figure

from bertgpt.utils import figures


def titled(title):
    figure = Figure()
    figure.add_subplot().set_title(title)
    return figure


def test_a_character_that_the_usual_font_lacks_comes_from_another(capsys):
    figure = titled("\u23de")  # Matplotlib brings STIX, which has it.
    figures.render(figure, "png")
    assert len(figure.axes[0].title.get_fontfamily()) == 2 and not capsys.readouterr().err


def test_a_character_that_no_font_has_gets_one_plain_warning(capsys):
    with warnings.catch_warnings(action="error"):
        figures.render(titled("\U0010fffc"), "png")
        assert "\U0010fffc" in figures.render(titled("\U0010fffc"), "svg").decode()
    assert capsys.readouterr().err.count("warning: no font has") == 1
