import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ragcache_ingest import FolderSync, watch
from tests.ingest.files import pdf, write
from tests.knowledge.support import article, embed, files_with, found, held, paragraph, spans


def sync(rag, *paths, dry_run=False, **options):
    return FolderSync(rag, paths, **options).run(dry_run=dry_run)


def counts(report):
    return {name: count for name, count in vars(report.documents).items() if count}


def ids(rag):
    return [document.document_id for document in rag.documents()]


def test_a_second_run_or_a_new_timestamp_computes_nothing(open_rag, docs, monkeypatch):
    with open_rag() as rag:
        assert counts(sync(rag, docs)) == {"added": 2}
        assert (ids(rag), held(rag)) == (["docs/a.md", "docs/sub/b.txt"], spans(1, 2, 3))
    os.utime(docs / "a.md", (1, 1))
    monkeypatch.setattr("ragcache_ingest.sync.read_file", lambda *_: pytest.fail("parsed"))
    monkeypatch.setattr("ragcache.checkpoint.Checkpoint", lambda *_: pytest.fail("loaded a model"))
    report = sync(open_rag(embedder=lambda _: pytest.fail("embedded")), docs)
    assert (counts(report), report.computed_tokens) == ({"unchanged": 2}, 0)


def test_an_edit_is_seen_though_size_and_timestamp_stay(rag, docs, monkeypatch):
    monkeypatch.setattr("ragcache_ingest.fingerprints._SETTLED_NS", 10**7)
    syncing, file = FolderSync(rag, [docs]), docs / "sub/b.txt"
    syncing.run()
    syncing.run()
    before = file.stat()
    file.write_text(paragraph(3).replace("3", "4"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    report = syncing.run()
    assert (counts(report), report.computed_chunks) == ({"updated": 1, "unchanged": 1}, 1)


def test_a_deleted_file_leaves_with_its_text_and_kv(rag, docs):
    sync(rag, docs)
    shutil.rmtree(docs / "sub")
    assert counts(sync(rag, docs)) == {"unchanged": 1, "removed": 1}
    assert held(rag) == spans(1, 2)
    assert files_with(rag.folder, paragraph(3)) == []


def test_a_rename_reuses_all_kv_and_vectors(open_rag, docs):
    embedded = []
    rag = open_rag(embedder=lambda texts: embedded.extend(texts) or embed(texts))
    sync(rag, docs)
    rag.search("x")
    embedded.clear()
    (docs / "a.md").rename(docs / "sub/z.md")
    report = sync(rag, docs)
    assert (report.computed_tokens, embedded, ids(rag)) == (0, [], ["docs/sub/b.txt", "docs/sub/z.md"])
    assert held(rag) == spans(1, 2, 3)


def test_a_moved_root_keeps_its_ids_and_kv(rag, docs, tmp_path):
    sync(rag, docs)
    moved = shutil.move(docs, tmp_path / "elsewhere" / "docs")
    report = sync(rag, moved)
    assert (counts(report), report.computed_tokens) == ({"unchanged": 2}, 0)
    assert list(rag.origins()) == [str(moved)]


def test_another_folder_of_the_same_name_replaces_nothing_until_told(rag, docs, tmp_path):
    sync(rag, docs)
    before, other = found(rag), write(tmp_path / "other" / "docs", {"a.md": article(4)})
    assert "--name" in sync(rag, other).errors[0].reason
    shutil.rmtree(docs)
    assert "--moved" in sync(rag, other).errors[0].reason
    assert found(rag) == before
    assert counts(sync(rag, other, moved=True)) == {"updated": 1, "removed": 1}
    assert found(rag) == [("docs/a.md", paragraph(4))]


def test_a_sync_touches_only_what_came_from_its_own_root(rag, docs, tmp_path):
    namesake = write(tmp_path / "other" / "docs", {"a.md": article(4)})
    rag.upsert("docs/typed.md", article(5))
    sync(rag, docs, write(tmp_path / "docs2", {"a.md": article(6)}))
    sync(rag, namesake, name="more")
    assert counts(sync(rag, namesake)) == {"unchanged": 1}
    (docs / "a.md").unlink()
    assert counts(sync(rag, docs / "sub")) == {"unchanged": 1}
    sync(rag, docs)
    assert ids(rag) == ["docs/sub/b.txt", "docs/typed.md", "docs2/a.md", "more/a.md"]


@pytest.mark.parametrize("place", ["", "sub"])
def test_a_folder_that_cannot_be_listed_deletes_nothing(rag, docs, monkeypatch, place):
    sync(rag, docs)
    scandir = os.scandir

    def refusing(path):
        if path == str(docs / place):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    (error,) = sync(rag, docs).errors
    assert (error.path, len(ids(rag))) == (str(docs / place), 2)
    assert "Permission denied" in error.reason


def test_a_link_that_cannot_be_followed_keeps_its_document(rag, docs):
    sync(rag, docs)
    (docs / "a.md").unlink()
    (docs / "a.md").symlink_to("x" * 300)  # an error other than absence, which even root gets
    (error,) = sync(rag, docs).errors
    assert (error.path, len(ids(rag))) == (str(docs / "a.md"), 2)


def test_a_missing_root_deletes_nothing_and_the_others_go_on(rag, docs, tmp_path):
    sync(rag, docs)
    shutil.rmtree(docs)
    assert counts(sync(rag, docs, write(tmp_path / "more", {"c.md": article(4)}))) == {"added": 1, "failed": 1}
    assert held(rag) == spans(1, 2, 3, 4)


def test_a_file_that_fails_is_named_and_keeps_its_earlier_version(rag, docs):
    sync(rag, write(docs, {"c.pdf": pdf("The first version."), "d.txt": "The first version."}))
    write(docs, {"c.pdf": pdf(None), "e.pdf": pdf("Half scanned.", None), "photo.png": b""})
    os.truncate(docs / "d.txt", 2**30)
    report = sync(rag, docs)
    assert (counts(report), report.unsupported) == ({"added": 1, "unchanged": 2, "failed": 2}, 1)
    assert [problem.path for problem in (*report.errors, *report.warnings)] == [
        str(docs / name) for name in ("c.pdf", "d.txt", "e.pdf")
    ]
    assert "too large" in report.errors[1].reason
    assert found(rag, format="pdf", page=1) == [("docs/c.pdf", "The first version."), ("docs/e.pdf", "Half scanned.")]


def test_private_files_and_links_that_leave_are_skipped(open_rag, docs, tmp_path):
    outside = write(tmp_path / "outside", {"secret.md": "x"})
    write(docs, dict.fromkeys([".env.txt", ".git/a.md", "CVS/a.md", "sub/~$draft.txt"], "x"))
    links = {"out.md": outside / "secret.md", "out": outside, "env.txt": ".env.txt", "loop": ".", "dead.md": "none"}
    for name, target in (links | {"kb.json": "kb/ragcache.json", "same.md": "a.md"}).items():
        (docs / name).symlink_to(target)
    os.mkfifo(docs / "pipe.txt")
    rag = open_rag("docs/kb")
    sync(rag, docs)
    assert not sync(rag, docs).errors
    assert ids(rag) == ["docs/a.md", "docs/same.md", "docs/sub/b.txt"]
    assert "knowledge base" in sync(rag, rag.folder).errors[0].reason


def test_include_narrows_a_run_and_exclude_removes(rag, docs):
    assert counts(sync(rag, docs, include=["*.MD"])) == {"added": 1}
    assert counts(sync(rag, docs, include=["sub/**"])) == {"added": 1}
    assert counts(sync(rag, docs, exclude=["sub/"])) == {"unchanged": 1, "removed": 1}
    assert ids(rag) == ["docs/a.md"]


def test_names_have_one_spelling(rag, tmp_path):
    docs = write(tmp_path / "docs", {"cafe\u0301.TXT": article(1), "bad\udce9.txt": article(2)})
    sync(rag, docs)
    assert ids(rag) == ["docs/bad\\udce9.txt", "docs/caf\u00e9.TXT"]
    (docs / "cafe\u0301.TXT").rename(docs / "caf\u00e9.TXT")
    assert counts(sync(rag, docs)) == {"unchanged": 2}


def test_new_metadata_or_chunk_size_reaches_unchanged_files(open_rag, docs):
    with open_rag() as rag:
        sync(rag, docs)
        assert sync(rag, docs, metadata={"team": "hr"}).computed_tokens == 0
        assert len(found(rag, team="hr")) == 3
    rag = open_rag(chunk_size=1000)
    sync(rag, docs, metadata={"team": "hr"})
    assert len(found(rag, team="hr")) == 2


def test_a_dry_run_foretells_the_run_and_changes_nothing(rag, docs):
    sync(rag, docs)
    before = found(rag), held(rag)
    write(docs, {"a.md": article(1, 4), "c.md": article(3, 5)})
    (docs / "sub/b.txt").unlink()
    planned = sync(rag, docs, dry_run=True)
    assert planned.planned == {"docs/a.md": "update", "docs/c.md": "add", "docs/sub/b.txt": "remove"}
    assert (found(rag), held(rag)) == before
    assert planned.computed_chunks == 2
    assert vars(planned) | {"planned": {}} == vars(sync(rag, docs))


def test_watch_follows_each_change_and_outlives_its_root(open_rag, docs, tmp_path, monkeypatch):
    monkeypatch.setitem(watch.__globals__, "RESCAN_SECONDS", 3600)
    rag, stop = open_rag(), threading.Event()
    reports = watch([docs], FolderSync(rag, [docs]).run, stop)
    with ThreadPoolExecutor(1) as pool:

        def after(change):
            change()
            return counts(pool.submit(next, reports).result(60))

        try:
            assert after(lambda: None) == {"added": 2}
            assert after(lambda: write(docs, {"new/c.md": article(4)})) == {"added": 1, "unchanged": 2}
            assert after((docs / "a.md").unlink) == {"removed": 1, "unchanged": 2}
            assert after(lambda: docs.rename(tmp_path / "away")) == {"failed": 1}
            assert after(lambda: (tmp_path / "away").rename(docs)) == {"unchanged": 2}
            assert after(lambda: write(docs, {"new/c.md": article(5)})) == {"updated": 1, "unchanged": 1}
        finally:
            stop.set()
    assert list(reports) == []
    assert held(rag) == spans(3, 5)


@pytest.mark.parametrize("share", ["", "sub"])
def test_a_bare_mount_point_deletes_nothing_and_an_emptied_folder_does(rag, docs, tmp_path, monkeypatch, share):
    """The files are read a minute after the folder last changes, as they are if it lay under a mount meanwhile."""
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: int((time.time() + 60) * 1e9))
        sync(rag, docs)
    (docs / share).rename(tmp_path / "unmounted")
    (docs / share).mkdir()
    report = sync(rag, docs)
    assert "not mounted" in report.errors[0].reason
    assert ids(rag) == ["docs/a.md", "docs/sub/b.txt"]

    write(docs, {"sub/b.txt": article(4), "a.md": article(5)})
    sync(rag, docs)
    (docs / "sub/b.txt").unlink()
    assert counts(sync(rag, docs)) == {"removed": 1, "unchanged": 1}


def test_a_root_takes_over_the_roots_inside_it(rag, docs):
    sync(rag, docs / "a.md", docs / "sub")
    assert counts(sync(rag, docs, exclude=["sub/"], dry_run=True)) == {"added": 1, "removed": 1}
    report = sync(rag, docs)
    assert (counts(report), report.computed_tokens) == ({"added": 2, "removed": 2}, 0)
    assert counts(sync(rag, docs / "sub")) == {"unchanged": 1}
    assert ids(rag) == ["docs/a.md", "docs/sub/b.txt"]
