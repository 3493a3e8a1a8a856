"""Real TFDS datasets, built here without TensorFlow."""

import shutil
import sys

import numpy as np
import pytest
from helpers import flags, stories

from bertgpt import UserError
from bertgpt.data import tfds as reader
from bertgpt.data.sources import Source
from bertgpt.data.tables.columns import Wanted
from bertgpt.tasks import LABELLED
from bertgpt.utils import storage

tfds = pytest.importorskip("tensorflow_datasets")
TEXTS = {"train": [*stories(300), "Café"], "validation": stories(20, seed=1)}


class Web(tfds.core.GeneratorBasedBuilder):
    """Like C4, GLUE and SQuAD at once."""

    VERSION = tfds.core.Version("1.10.0")
    BUILDER_CONFIGS = (tfds.core.BuilderConfig(name="en"), tfds.core.BuilderConfig(name="de"))

    def _info(self):
        answers = tfds.features.Sequence({"text": tfds.features.Text(), "answer_start": np.int32})
        label = tfds.features.ClassLabel(names=["negative", "positive"])
        features = {"text": tfds.features.Text(), "url": tfds.features.Text(), "label": label, "answers": answers}
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, _):
        return {split: self._generate_examples(texts) for split, texts in TEXTS.items()}

    def _generate_examples(self, texts):
        for n, text in enumerate(texts):
            answers = [{"text": "cat", "answer_start": 4}] * (n % 3)
            yield n, {"text": text, "url": f"page/{n}", "label": n % 3 - 1, "answers": answers}


@pytest.fixture(scope="module")
def array_records(tmp_path_factory):
    root = tmp_path_factory.mktemp("tfds")
    options = tfds.download.DownloadConfig(num_shards=3, try_download_gcs=False)
    Web(data_dir=root, file_format="array_record").download_and_prepare(download_config=options)
    (root / "web/en/1.9.0").mkdir()
    return root


@pytest.fixture(scope="module", params=["array_record", "tfrecord"])
def root(request, array_records, tmp_path_factory):
    if request.param == "array_record":
        return array_records
    # TFDS needs TensorFlow to write this format, so the same records go through TensorBoard's writer of it.
    from tensorboardX.record_writer import RecordWriter

    root = shutil.copytree(array_records, tmp_path_factory.mktemp("tfrecord") / "tfds")
    for path in list(root.rglob("*.array_record-*")):
        writer = RecordWriter(str(path.with_name(path.name.replace("array_record", "tfrecord"))))
        for record in reader._array_records(path):
            writer.write(record)
        writer.close()
        path.unlink()
    info = root / "web/en/1.10.0/dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    return root


def documents(name, root, field=None):
    return list(Source(name, field, tfds_dir=str(root)).documents())


def test_names_choose_config_version_split_and_field(root):
    assert documents("tfds:web", root) == documents("tfds:web/en:1.10.0:train", root) == TEXTS["train"]
    assert documents("tfds:web:validation", root) == TEXTS["validation"]
    assert documents("tfds:web/en:train[95:105]", root, "url") == [f"page/{n}" for n in range(95, 105)]
    assert "tensorflow" not in sys.modules


def test_labelled_examples(root):
    first, second, third = list(reader.examples(reader.shards("tfds:web", str(root))[0]))[:3]
    assert [example["label"] for example in (first, second, third)] == [None, "negative", "positive"]
    assert third["answers"] == {"text": [b"cat", b"cat"], "answer_start": [4, 4]} and first["answers"]["text"] == []


def test_a_copy_in_a_bucket(root, bucket):
    for path in filter(lambda path: path.is_file(), root.rglob("*")):
        storage.copy(path, bucket / str(path.relative_to(root)))
    assert documents("tfds:web:validation", bucket) == TEXTS["validation"]


def test_it_is_a_source_for_training(cli, root, tmp_path):
    (tmp_path / "a.txt").write_text("<|endoftext|>".join(TEXTS["train"]))
    assert cli.json("batch", *flags("gpt", "tfds:web/en", data__tfds_dir=root)) == cli.json(
        "batch", *flags("gpt", tmp_path / "a.txt")
    )


@pytest.mark.parametrize(
    "name, message",
    [
        ("tfds:c4", "tfds build c4"),
        ("tfds:web/de", "it has en"),
        ("tfds:web:2.0.0", "it has 1.9.0, 1.10.0"),
        ("tfds:web:test", "it has train, validation"),
        ("tfds:web:1.9.0", "not a whole"),
        ("tfds:a b", "form"),
    ],
)
def test_refusals(array_records, name, message):
    with pytest.raises(UserError, match=message):
        documents(name, array_records)


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:200] + b"x" + data[201:]])
def test_a_damaged_file_is_named(root, tmp_path, damage):
    victim = next(shutil.copytree(root, tmp_path / "tfds").rglob("*train*00001-of*"))
    victim.write_bytes(damage(victim.read_bytes()))
    with pytest.raises(UserError, match=victim.name):
        documents("tfds:web", tmp_path / "tfds")


def test_a_set_is_read_as_labelled_examples(array_records, capsys):
    found = LABELLED["classify"]().read(Wanted(["tfds:web/en:validation"], tfds_dir=str(array_records)))
    labelled = [(text, ("negative", "positive")[n % 3 - 1]) for n, text in enumerate(TEXTS["validation"]) if n % 3]
    assert [(*example.texts, example.label) for example in found] == labelled
    assert "dropped 7 of 20" in capsys.readouterr().err  # Their labels are hidden.
