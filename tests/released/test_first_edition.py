"""Two runs of the first release on files that it misread, with the losses that it gave when they were resumed.

`pairs.csv` has the label -1, and `nsp` has documents that it left out.
"""

import pytest
from helpers import released, results


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(released(tmp_path, "format-1", "format-1-misread"))


@pytest.mark.parametrize(
    "run, losses, fault",
    [
        ("pairs", [1.52442, 1.30481, 1.30391], "such as -1 or NA"),
        ("nsp", [5.72652, 5.83246, 5.60303], "left short documents out"),
    ],
)
def test_they_resume_on_their_own_batches_with_a_warning(cli, run, losses, fault):
    said = cli("train", f"--config={run}", "--config.steps=4", f"--workdir={run}").err
    assert fault in said
    cli("train", f"--config={run}", "--config.steps=5", f"--workdir={run}")
    assert [line["train/loss"] for line in results(run)[2:]] == pytest.approx(losses, abs=1e-4)


def test_a_new_run_of_the_same_config_reads_the_file_rightly(cli):
    said = cli("train", "--config=pairs", "--workdir=again").err
    assert "Labels: '0', '1', '2'." in said and "dropped 3 of 12 rows" in said and "began with" not in said
