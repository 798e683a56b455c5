import json
import os
import pickle
import random
import tracemalloc
import zipfile

import pytest
import torch

import qwidget
from qwidget import QwidgetError
from qwidget.storage.saved import archive


@pytest.fixture(scope="module")
def analysis(analyze_small):
    analysis = analyze_small(backend="pytorch", observer="percentile")
    analysis.set_dtype("conv", "qint16")
    analysis.sensitivity(variants="clip")
    return analysis


@pytest.fixture
def path(analysis, tmp_path):
    analysis.save(tmp_path / "a.qwidget")
    return tmp_path / "a.qwidget"


def rewrite(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old:
        document, arrays = json.loads(old.read("analysis.json")), old.read("arrays.bin")
    change(document)
    with zipfile.ZipFile(path, "w", compression) as new:
        new.writestr("analysis.json", json.dumps(document))
        new.writestr("arrays.bin", arrays)


def test_it_is_plain_json_and_numbers_without_paths_or_line_numbers(path):
    with zipfile.ZipFile(path) as file:
        assert file.namelist() == ["analysis.json", "arrays.bin"]
        text = file.read("analysis.json").decode()
    assert json.loads(text, parse_constant=pytest.fail)["version"] == 3
    assert "|" not in text  # a tape's keys have it
    assert ".py" not in text


def test_foreign_files_are_refused_and_nothing_in_them_runs(analysis, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "pickle").write_bytes(pickle.dumps(Marker()))
    torch.save(Marker(), tmp_path / "checkpoint")
    (tmp_path / "empty").touch()
    analysis.recipe.save(tmp_path / "recipe")
    for name in ("pickle", "checkpoint", "empty", "recipe"):
        with pytest.raises(QwidgetError, match=f"{name} is not a saved qwidget analysis"):
            qwidget.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()
    for absent in (tmp_path / "absent", tmp_path):
        with pytest.raises(QwidgetError, match="Could not read"):
            qwidget.load(absent)


def test_a_cut_or_corrupted_file_is_refused_or_unharmed(analysis, path):
    whole, draw = path.read_bytes(), random.Random(0)
    for length in (10, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(QwidgetError, match="damaged or cut short"):
            qwidget.load(path)
    for position in [*range(50), *range(len(whole) - 140, len(whole)), *draw.sample(range(len(whole)), 60)]:
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1 << draw.randrange(8)]) + whole[position + 1 :])
        try:
            opened = qwidget.load(path)
        except QwidgetError:
            continue
        assert opened.error().equals(analysis.error())  # the bit was in a date, say


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: d.update(version=4, ops="new"), "version 4, newer.*Upgrade"),
        (lambda d: d.update(format="other"), "not a saved"),
        (lambda d: d.pop("sites"), "damaged.*sites"),
        (lambda d: d["ops"].pop(1), "damaged"),
        (lambda d: d["outputs"].pop(), "damaged"),
        (lambda d: d["sites"][0].update(shape="wide"), "damaged.*shape"),
        (lambda d: d["sites"][0].update(dtype="int3"), "damaged.*int3"),
        (lambda d: d["sites"][0].pop("statistics"), "damaged"),
        (lambda d: d["history"].update(position=9), "damaged"),
        (lambda d: d["history"]["edits"][0].update(op="gone"), "damaged.*gone"),
        (lambda d: d["subject"]["answers"].update(shape=[10**12]), "damaged"),
        (lambda d: d["subject"]["answers"].update(shape=[2]), "damaged"),
        (lambda d: d["subject"]["answers"].update(dtype="object"), "damaged"),
        (lambda d: d["results"]["measured"].extend(d["results"]["measured"] * 9), "damaged.*overlap"),
    ],
)
def test_a_document_that_does_not_add_up_is_refused(path, change, words):
    rewrite(path, change)
    with pytest.raises(QwidgetError, match=words):
        qwidget.load(path)


def test_a_field_from_a_later_release_is_skipped(analysis, path):
    rewrite(path, lambda document: document["sites"][0].update(colour="red"))
    assert qwidget.load(path).summary() == analysis.summary()


def test_a_huge_file_is_refused_before_it_is_read(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr("analysis.json", b" " * (65 << 20))
    tracemalloc.start()
    with pytest.raises(QwidgetError, match="over the limit of 64 MiB"):
        qwidget.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20
    os.truncate(path, 1 << 36)
    with pytest.raises(QwidgetError, match="over the limit of 1088 MiB"):
        qwidget.load(path)
    path.unlink()


def test_only_compression_whose_size_can_be_bounded_is_read(path):
    rewrite(path, len, zipfile.ZIP_BZIP2)
    with pytest.raises(QwidgetError, match="packed in a way"):
        qwidget.load(path)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_whole(analysis, path, monkeypatch, failure):
    before, writestr = path.read_bytes(), zipfile.ZipFile.writestr

    def fail(*arguments, **options):
        writestr(*arguments, **options)
        raise failure

    monkeypatch.setattr(zipfile.ZipFile, "writestr", fail)
    with pytest.raises((QwidgetError, KeyboardInterrupt)):
        analysis.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_what_could_not_be_opened_is_not_written(analysis, tmp_path, monkeypatch):
    monkeypatch.setitem(archive.LIMITS, "arrays.bin", 100)
    with pytest.raises(QwidgetError, match="too large to save"):
        analysis.save(tmp_path / "a")
    assert not list(tmp_path.iterdir())
