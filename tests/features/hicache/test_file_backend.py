import errno
import os
import shutil
import stat
from pathlib import Path

import pytest

from headrace.core.page_hashes import PageHashes
from headrace.features.hicache import file_format
from headrace.features.hicache.file_backend import FileBackend
from headrace.features.hicache.host_cache import HostCache

SAMPLE = Path(__file__).parent / "sample"
PAGE = bytes(range(256)) * 12  # its file takes one block
BLOCK = 4096


def key(number):
    return bytes([number]) * 32


def file_of(folder, number):
    return folder / f"{key(number).hex()}.kv"


def stored_keys(folder):
    return sorted(bytes.fromhex(file.stem)[0] for file in folder.glob("?" * 64 + ".kv"))


def test_the_stored_sample_is_found_read_and_written_alike(tmp_path):
    """A change that fails this must raise `file_format.VERSION`, and the manual's table."""
    scope = file_format.scope_of(b"a model", b"an adapter", ("salt", "cl\xe9"))
    name = file_format.key_of(scope, 1, PageHashes([*range(31), 2**62])[1])
    assert FileBackend(shutil.copytree(SAMPLE, tmp_path / "old"), BLOCK).get(name, 64) == PAGE[:64]
    FileBackend(tmp_path / "new", BLOCK).keep(name, PAGE[:64])
    (written,) = (tmp_path / "new").iterdir()
    assert written.read_bytes() == (SAMPLE / written.name).read_bytes()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (written.parent, written)] == [0o700, 0o600]


def test_salts_do_not_run_together():
    salts = [(), ("", ""), ("a", ""), ("", "a"), ("a", "b"), ("ab", ""), ("\ud800", ""), ("?", "")]
    assert len({file_format.scope_of(b"", b"", each) for each in salts}) == len(salts)


def test_any_damage_to_a_file_is_a_miss(tmp_path):
    folder, page = FileBackend(tmp_path, 9 * BLOCK), PAGE[:40]
    folder.keep(key(1), page)
    folder.keep(key(2), page)
    file = file_of(tmp_path, 1)
    good = file.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    for damaged in [*flipped, b"", good[:20], good[:-1], good + b"\0", file_of(tmp_path, 2).read_bytes()]:
        file.write_bytes(damaged)
        assert folder.get(key(1), len(page)) is None
    file.write_bytes(good)
    assert (folder.get(key(1), len(page)), folder.get(key(1), len(page) + 1)) == (page, None)
    file.unlink()
    assert folder.get(key(1), len(page)) is None


def test_the_least_recently_used_goes_first_also_after_a_restart(tmp_path):
    folder = FileBackend(tmp_path, 3 * BLOCK)
    for number in (1, 2, 3, 1, 4):
        folder.keep(key(number), PAGE)
    assert stored_keys(tmp_path) == [1, 3, 4]
    assert key(2) not in folder
    assert FileBackend(tmp_path, 2 * BLOCK).nbytes == 2 * BLOCK
    assert stored_keys(tmp_path) == [1, 4]
    FileBackend(tmp_path, BLOCK).keep(key(5), PAGE * 2)
    assert stored_keys(tmp_path) == [4]


def test_other_files_stay_and_unfinished_ones_age_out(tmp_path):
    others = [tmp_path / name for name in ("notes.txt", "model.kv", key(1).hex())]
    unfinished = tmp_path / f"{key(1).hex()}.kv.0123abcd"
    for file in (*others, unfinished):
        file.write_bytes(PAGE)
    file_of(tmp_path, 9).mkdir()
    folder = FileBackend(tmp_path, BLOCK)
    folder.keep(key(9), PAGE)
    folder.keep(key(2), PAGE)
    assert sorted(tmp_path.iterdir()) == sorted([*others, file_of(tmp_path, 9), file_of(tmp_path, 2)])


def test_servers_that_share_a_folder_share_its_entries_and_its_bound(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.features.hicache.file_backend._REST_PER_SCAN", 0)
    folders = [FileBackend(tmp_path, 3 * BLOCK), FileBackend(tmp_path, 3 * BLOCK)]
    for number in range(8):
        folders[number % 2].keep(key(number), PAGE)
        os.utime(tmp_path, ns=(0, number))  # as if the clock had ticked
    assert stored_keys(tmp_path) == [5, 6, 7]
    assert key(6) in folders[1]


def test_a_folder_that_is_deleted_fills_again(tmp_path):
    folder = FileBackend(tmp_path / "kv", 3 * BLOCK)
    folder.keep(key(1), PAGE)
    shutil.rmtree(tmp_path / "kv")
    folder.keep(key(1), PAGE)
    assert (folder.get(key(1), len(PAGE)), folder.nbytes) == (PAGE, BLOCK)


def test_a_full_disk_warns_once_and_leaves_no_part_of_a_file(tmp_path, monkeypatch, caplog):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = FileBackend(tmp_path, 3 * BLOCK)
    with monkeypatch.context() as patch:
        patch.setattr("headrace.features.hicache.file_backend._stamp", full)
        folder.keep(key(1), PAGE)
        folder.keep(key(2), PAGE)
    assert (list(tmp_path.iterdir()), folder.nbytes, key(1) in folder) == ([], 0, False)
    assert caplog.text.count("No space left") == 1
    folder.keep(key(1), PAGE)
    assert stored_keys(tmp_path) == [1]


@pytest.mark.parametrize(("keeps", "tier"), [(True, "host"), (False, "storage")])
def test_memory_keeps_a_written_page_only_if_it_is_a_tier(tmp_path, keeps, tier):
    host_cache = HostCache(len(PAGE), FileBackend(tmp_path, BLOCK), keeps)
    host_cache.keep(key(1), PAGE)
    host_cache.close()
    assert host_cache.get(key(1), len(PAGE)) == (PAGE, tier)


def test_host_memory_is_bounded():
    host_cache = HostCache(2 * len(PAGE))
    for number, page in ((1, PAGE), (2, PAGE), (1, None), (3, PAGE)):
        host_cache.keep(key(number), page)
    assert [key(number) in host_cache for number in (1, 2, 3)] == [True, False, True]
