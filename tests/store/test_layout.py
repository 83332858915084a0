"""One writer at a time, and nothing in the way after a writer is killed."""

from pathlib import Path

import filelock
import pytest

from roboeval import rollout
from roboeval.errors import RunFolderError
from roboeval.store.layout import is_locked, writing, writing_all
from tests.support import (
    SLIDER,
    counter_run,
)


@pytest.fixture
def folder():
    Path("r").mkdir()
    return Path("r")


@pytest.mark.parametrize("left", [[], [".lock"], [".lock", ".run.json.12.partial"]])
def test_a_run_takes_the_folder_of_one_killed_before_its_first_record(folder, left):
    for name in left:
        (folder / name).touch()
    assert counter_run([0], 1, out=folder).success_rate == 1
    assert not list(folder.glob(".*"))


def test_a_folder_with_the_users_own_hidden_file_is_refused(folder):
    (folder / ".notes.1.partial").touch()
    with pytest.raises(RunFolderError, match="isn't empty"):
        counter_run([0], 1, out=folder)


def test_a_folder_whose_run_is_just_beginning_is_refused(folder):
    with writing(folder), pytest.raises(RunFolderError, match="still being written"):
        counter_run([0], 1, out=folder)


def test_a_writer_that_ends_leaves_the_next_ones_lock_alone(folder, monkeypatch):
    successor, release = filelock.FileLock(folder / ".lock", timeout=0), filelock.FileLock.release

    def release_to_successor(lock, *arguments, **keywords):
        monkeypatch.setattr(filelock.FileLock, "release", release)
        release(lock, *arguments, **keywords)
        successor.acquire()

    with writing(folder):
        monkeypatch.setattr(filelock.FileLock, "release", release_to_successor)
    assert is_locked(folder)
    successor.release()


def test_locking_a_deleted_folder_does_not_make_it_again():
    with pytest.raises(RunFolderError, match="is gone"), writing(Path("r")):
        pass
    assert not Path("r").exists()


def test_more_folders_can_be_locked_than_files_may_be_open(request):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits))
    folders = [Path(str(number)) for number in range(300)]
    for each in folders:
        each.mkdir()
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    with writing_all(folders):
        assert all(map(is_locked, folders))
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 256


def test_two_runs_in_one_second_get_two_folders(seeker, monkeypatch):
    monkeypatch.setattr("roboeval.store.layout.run_name", lambda *_: "rollout-same-second")
    first, second = (rollout(seeker, env=SLIDER, episodes=1, no_video=True) for _ in range(2))
    assert (first.path.name, second.path.name) == ("rollout-same-second", "rollout-same-second-2")
