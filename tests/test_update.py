"""`labkit lab --update`."""

import contextlib
import errno
import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest

from labkit import cli, copies, lab

ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "4a774cb0fbd08c344e61ca8b708c101ed2fe29aa"
SECOND_RELEASE = "a85bbf8486331d002657277450976830d4658f91"


def notebook(edition, answer="..."):
    texts = [f"# Edition {edition} × 2", "x = 1\ny = 2", "x + y", "print(x)", f"answer = {answer}"]
    cells = [
        {"cell_type": "code" if i else "markdown", "source": text.splitlines(True), "id": str(i)}
        for i, text in enumerate(texts)
    ]
    return json.dumps({"cells": cells, "metadata": {}}, indent=1, ensure_ascii=False).encode()


def as_run(data):
    """By JupyterLab, which adds an empty cell after the last one."""
    saved = json.loads(data)
    saved["cells"][2]["outputs"] = [{"output_type": "stream", "text": "181 µs on my card"}]
    saved["cells"].append({"cell_type": "code", "source": [], "outputs": []})
    return json.dumps(saved).encode()


def by_colab(data):
    cells = [
        {
            "source": "".join(cell["source"]),
            "metadata": {"id": "Xy"},
            "cell_type": cell["cell_type"],
        }
        for cell in json.loads(data)["cells"]
    ]
    return json.dumps({"metadata": {"accelerator": "GPU"}, "cells": cells}, indent=2).encode()


def on_windows(data):
    return b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n").replace(b"\\n", b"\\r\\n")


class Reader:
    """Has copied edition 1 of a book with the notebook `a`. Later ones have `b` too."""

    def __init__(self, tmp_path, monkeypatch):
        self.folder, self._ours = tmp_path / "my book", tmp_path / "ours"
        self.a, self.beside = self.folder / "a.ipynb", self.folder / "a.new.ipynb"
        self._ours.mkdir()
        monkeypatch.setattr(lab, "notebooks", lambda: sorted(self._ours.iterdir()))
        self.install(1)
        assert cli.main(["lab", str(self.folder), "--copy-only"]) == 0

    def install(self, edition):
        (self._ours / "a.ipynb").write_bytes(notebook(edition))
        if edition > 1:
            (self._ours / "b.ipynb").write_bytes(notebook("b"))

    def update(self, edition):
        self.install(edition)
        return cli.main(["lab", "--update", str(self.folder)])

    def files(self):
        """All but `b`, and the list."""
        return {
            str(path.relative_to(self.folder)): path.read_bytes()
            for path in self.folder.rglob("*")
            if path.is_file() and path.name not in (copies.LIST, "b.ipynb")
        }


@pytest.fixture
def reader(tmp_path, monkeypatch):
    return Reader(tmp_path, monkeypatch)


def test_an_untouched_notebook_is_replaced_and_a_new_chapter_is_added(reader, capsys):
    for edition in (2, 3):
        assert reader.update(edition) == 0
        assert reader.files() == {"a.ipynb": notebook(edition)}
    out = capsys.readouterr().out
    assert out.count(f"replaced  {reader.a}\n") == 2
    assert f"added     {reader.folder}/b.ipynb" in out and f"current   {reader.folder}/b" in out


@pytest.mark.parametrize("saved", [as_run, by_colab, on_windows])
def test_one_that_was_only_run_or_saved_is_replaced_and_put_by(reader, capsys, saved):
    for edition in (1, 2):
        reader.a.write_bytes(saved(notebook(edition)))
        assert reader.update(edition) == 0 and reader.a.read_bytes() == saved(notebook(edition))
        assert reader.update(edition + 1) == 0
    assert reader.files() == {
        "a.ipynb": notebook(3),
        "earlier/a.ipynb": saved(notebook(1)),
        "earlier/a-2.ipynb": saved(notebook(2)),
    }
    assert f"is now {reader.folder}/earlier/a-2.ipynb" in capsys.readouterr().out


@pytest.mark.parametrize(
    "mine",
    [
        notebook(1, answer=42),
        notebook(1).replace(b"markdown", b"raw"),
        notebook(1).replace(b"y = 2", b" y = 2"),
        notebook(1)[:100],
        *(
            b"",
            b"[]",
            b"\xff\xfe\xfd",
            b'{"cells": [{"cell_type": 1, "source": [2]}]}',
            b"[" * 9999,
        ),
    ],
    ids=range(9),
)
def test_a_changed_one_stays_and_ours_goes_beside_it_once(reader, capsys, mine):
    reader.a.write_bytes(mine)
    for edition in (2, 2, 3):
        assert reader.update(edition) == 0
        assert reader.files() == {"a.ipynb": mine, "a.new.ipynb": notebook(edition)}
    assert f"{reader.a} (you have changed it)\nadded     {reader.beside}" in capsys.readouterr().out


def test_work_in_the_copy_beside_is_kept_too(reader):
    mine = {"a.ipynb": notebook(1, 41), "a.new.ipynb": notebook(2, 42)}
    reader.a.write_bytes(mine["a.ipynb"])
    reader.update(2)
    reader.beside.write_bytes(mine["a.new.ipynb"])
    assert reader.update(2) == 0 and reader.files() == mine
    assert reader.update(3) == 0 and reader.files() == mine | {"a.new-2.ipynb": notebook(3)}


def test_nothing_goes_beside_work_on_this_edition_unless_other_work_took_its_name(reader, capsys):
    reader.a.write_bytes(notebook(1, 42))
    assert reader.update(1) == 0 and reader.files() == {"a.ipynb": notebook(1, 42)}
    assert "(with your changes)" in capsys.readouterr().out
    reader.a.write_text('{"cells": [{"cell_type": "code", "source": "from a backup"}]}')
    assert reader.update(1) == 0 and reader.beside.read_bytes() == notebook(1)


def test_without_its_list_a_folder_loses_nothing(reader):
    (reader.folder / copies.LIST).write_bytes(b"\xff torn\nin three words")
    assert reader.update(2) == 0
    assert reader.files() == {"a.ipynb": notebook(1), "a.new.ipynb": notebook(2)}


def test_links_and_folders_under_our_names_stay(reader, tmp_path):
    reader.a.rename(tmp_path / "elsewhere")
    reader.a.symlink_to(tmp_path / "elsewhere")
    reader.beside.mkdir()
    assert reader.update(2) == 0 and reader.a.is_symlink()
    assert reader.files() == {"a.ipynb": notebook(1), "a.new-2.ipynb": notebook(2)}


@pytest.mark.parametrize("mine", [notebook(1), as_run(notebook(1)), notebook(1, 42)], ids=range(3))
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_stopping_at_any_step_loses_nothing_and_the_next_run_finishes(
    tmp_path, monkeypatch, mine, fault
):
    outcomes = []
    for step in itertools.count():
        (tmp_path / str(step)).mkdir()
        reader, calls = Reader(tmp_path / str(step), monkeypatch), itertools.count()
        reader.a.write_bytes(mine)

        def failing(real, calls=calls, step=step):
            def call(*arguments):
                if next(calls) == step:
                    raise fault
                return real(*arguments)

            return call

        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            for name in ("fsync", "rename", "replace"):
                patch.setattr(os, name, failing(getattr(os, name)))
            reader.update(2)
        left = set(reader.files().values())
        assert left <= {mine, notebook(2)} and (mine in left or mine == notebook(1))
        (reader.folder / ".labkit-part").write_text("as a killed run leaves it")
        assert reader.update(2) == reader.update(3) == 0
        outcomes.append(reader.files())
        if next(calls) <= step:
            break
    assert len(outcomes) > 8 and all(outcome == outcomes[-1] for outcome in outcomes)


def test_a_notebook_that_is_saved_meanwhile_stays(reader, monkeypatch, capsys):
    monkeypatch.setattr(os, "fsync", lambda _: reader.a.write_bytes(notebook(1, 42)))
    assert reader.update(2) == 2 and reader.files() == {"a.ipynb": notebook(1, 42)}
    assert f"could not write {reader.a}: it was saved just now" in capsys.readouterr().err


def test_with_no_folder_it_updates_this_one_if_the_book_is_here(reader, monkeypatch, capsys):
    reader.install(2)
    monkeypatch.chdir(reader.folder.parent)
    assert cli.main(["lab", "--update"]) == cli.main(["lab"]) == 2
    assert capsys.readouterr().err.count("name") == 2 and not list(Path().glob("*.ipynb"))
    monkeypatch.chdir(reader.folder)
    assert cli.main(["lab", "--update"]) == 0 and reader.files() == {"a.ipynb": notebook(2)}


@pytest.mark.parametrize("name", ["typo", "typo/deeper", "ours/a.ipynb", "."])
def test_a_folder_with_no_book_in_it_is_left_as_it_is(reader, tmp_path, capsys, name):
    before = set(tmp_path.rglob("*"))
    assert cli.main(["lab", str(tmp_path / name), "--update"]) == 2
    assert "nothing to update" in capsys.readouterr().err and set(tmp_path.rglob("*")) == before


def test_a_book_whose_notebooks_were_all_renamed_gets_fresh_ones(reader):
    reader.a.rename(reader.folder / "mine.ipynb")
    assert reader.update(2) == 0
    assert reader.files() == {"mine.ipynb": notebook(1), "a.ipynb": notebook(2)}


def test_the_digests_are_made_as_those_in_readers_folders_were(reader):
    assert (reader.folder / copies.LIST).read_text().split()[::2] == [
        "1ccafd92caf157e013d26b31e0234571",
        "7c9f73464825763634cf5575d7b59637",
    ]


def test_the_first_release_is_known_with_no_list(tmp_path):
    names = [path.name for path in lab.notebooks()[:6]]
    for name in names:
        command = ["git", "-C", ROOT, "show", f"{FIRST_RELEASE}:notebooks/{name}"]
        if not (released := subprocess.run(command, capture_output=True).stdout):
            pytest.skip("needs the repository's history")
        (tmp_path / name).write_bytes(as_run(released) if name == names[0] else released)
    assert cli.main(["lab", str(tmp_path), "--update"]) == 0
    assert [path.name for path in (tmp_path / copies.EARLIER).iterdir()] == names[:1]
    ours = {path.name: path.read_bytes() for path in lab.notebooks()}
    assert {path.name: path.read_bytes() for path in tmp_path.glob("*.ipynb")} == ours


@pytest.mark.parametrize("listed", [True, False], ids=["copied by labkit", "with no list"])
def test_a_second_edition_folder_gets_the_third_and_loses_nothing(tmp_path, monkeypatch, listed):
    ours = {path.name: path.read_bytes() for path in lab.notebooks()}
    names, folder, then = list(ours)[:7], tmp_path / "book", tmp_path / "second edition"
    then.mkdir()
    for name in names:
        command = ["git", "-C", ROOT, "show", f"{SECOND_RELEASE}:notebooks/{name}"]
        if not (released := subprocess.run(command, capture_output=True).stdout):
            pytest.skip("needs the repository's history")
        (then / name).write_bytes(released)
    with monkeypatch.context() as earlier:
        earlier.setattr(lab, "notebooks", lambda: sorted(then.iterdir()))
        assert cli.main(["lab", str(folder), "--copy-only"]) == 0
    if not listed:
        (folder / copies.LIST).unlink()
    run, edited = names[1], names[4]
    answered = json.loads((then / edited).read_bytes())
    answered["cells"][-1]["source"] = ["my answer"]
    mine = {
        run: as_run((then / run).read_bytes()),
        edited: json.dumps(answered).encode(),
        "labbook.jsonl": (ROOT / "tests/bench/format-1.jsonl").read_bytes(),
    }
    for name, data in mine.items():
        (folder / name).write_bytes(data)

    expected = ours | mine | {run: ours[run], f"{copies.EARLIER}/{run}": mine[run]}
    expected[edited.replace(".ipynb", ".new.ipynb")] = ours[edited]
    for _ in range(2):
        assert cli.main(["lab", str(folder), "--update"]) == 0
        files = [path for path in folder.rglob("*.*") if path.name != copies.LIST]
        assert {str(path.relative_to(folder)): path.read_bytes() for path in files} == expected
