import io
import os

import pytest

import qwidget
from qwidget import QwidgetError, Recipe


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_a_pipe_or_a_device_is_written_to_and_never_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        Recipe("pytorch").save(pipe)
        assert Recipe.from_json(reader.read()) == Recipe("pytorch")
    assert pipe.is_fifo()


def test_a_link_keeps_pointing_at_the_file(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    Recipe("pytorch").save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert Recipe.load(tmp_path / "file") == Recipe("pytorch")


@pytest.mark.parametrize(("end", "words"), [("", "is a folder"), ("/new/", "is a folder"), ("/new/a", "not exist")])
def test_a_folder_is_not_taken_for_a_file(tmp_path, end, words):
    with pytest.raises(QwidgetError, match=words):
        Recipe().save(f"{tmp_path}{end}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("call", [Recipe().save, Recipe.load, qwidget.load])
def test_an_open_file_is_refused(call):
    with pytest.raises(QwidgetError, match="name of the file"):
        call(io.BytesIO())


def test_a_read_only_file_is_kept(tmp_path):
    (path := tmp_path / "recipe.json").write_text("mine")
    (tmp_path / "link").symlink_to(path)
    path.chmod(0o444)
    for target in (path, tmp_path / "link"):
        with pytest.raises(QwidgetError, match="read-only"):
            Recipe().save(target)
    assert path.read_text() == "mine"
