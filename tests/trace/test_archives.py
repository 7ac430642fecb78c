"""Traces as people send them: compressed, in archives and folders, and through pipes."""

import bz2
import gzip
import io
import json
import lzma
import os
import shutil
import subprocess
import tarfile
import zipfile

import msgspec
import pytest
from helpers import DATA, PROFSUITE
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite import TraceError, inspect_trace
from profiler_suite.trace import archives, source

BASE = json.loads((DATA / "damaged/base.json").read_text())


def rank(number, world=2):
    return json.dumps(BASE | {"distributedInfo": {"rank": number, "world_size": world}}).encode()


def tar(files, form=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", format=form) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return packed.getvalue()


COMPRESSIONS = {
    "gz": lambda content: gzip.compress(content, mtime=0),
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": source.zstd.compress,
}
ARCHIVES = {
    "tar": tar,
    "gnu.tar": lambda files: tar(files, tarfile.GNU_FORMAT),
    "zip": zipped,
    "zip.gz": lambda files: gzip.compress(zipped(files), mtime=0),
    "artifact.zip": lambda files: zipped({"ranks.tar.gz": gzip.compress(tar(files), mtime=0)}),
} | {f"tar.{name}": lambda files, pack=pack: pack(tar(files)) for name, pack in COMPRESSIONS.items()}
RANKS = {"./job/rank0.json": rank(0), "job/rank1.json.gz": gzip.compress(rank(1), mtime=0)}


def figures(inspection):
    return [msgspec.structs.replace(trace, path="") for trace in inspection.traces]


def saved(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return inspect_trace(saved(tmp_path_factory.mktemp("plain"), RANKS))


@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_a_compressed_trace_reads_alike_in_a_folder_under_any_name_and_in_pieces(suffix, tmp_path, plain):
    pack = COMPRESSIONS[suffix]
    saved(tmp_path, {f"a.JSON.{suffix.upper()}": pack(rank(0)), "b.json": pack(rank(1)[:99]) + pack(rank(1)[99:])})
    assert figures(inspection := inspect_trace(tmp_path)) == figures(plain)
    assert inspection.warnings == []


@pytest.mark.parametrize("suffix", ARCHIVES)
def test_an_archive_is_read_like_a_folder(suffix, tmp_path, plain):
    others = {"notes.txt": b"hi", "config.json": b'{"lr": 1}', "__MACOSX/job/._rank0.json": b"\0"}
    inspection = inspect_trace(
        saved(tmp_path, {f"ranks.{suffix}": ARCHIVES[suffix](others | RANKS)}) / f"ranks.{suffix}"
    )
    assert (figures(inspection), len(inspection.ranks)) == (figures(plain), 2)
    assert inspection.traces[0].path.endswith("/job/rank0.json")
    assert [("config.json" in line, "notes.txt" in line) for line in inspection.warnings] == [
        (True, False),
        (False, True),
    ]


@pytest.mark.parametrize("pack", [tar, zipped])
def test_nothing_is_written_where_an_archive_says(pack, cli, tmp_path):
    files = {"../../up.json": rank(0), str(tmp_path / "absolute.json"): rank(1)}
    archive = saved(tmp_path, {"deep/er/ranks": pack(files)}) / "deep/er/ranks"
    assert cli("inspect", archive, "--out", "deep/er/out").code == 0
    assert [path for path in tmp_path.rglob("*") if path.is_file() and "out" not in path.parts] == [archive]
    copies = sorted(tmp_path.glob("deep/er/out/tensorboard/ranks/*.gz"))
    assert sorted(trace.rank for trace in inspect_trace(copies).traces) == [0, 1]


def test_a_link_in_an_archive_is_named_and_not_followed(tmp_path):
    saved(
        tmp_path, {"secret.json": rank(1), "ranks": tar({"0.json": rank(0), "1.json": str(tmp_path / "secret.json")})}
    )
    left_out, missing = inspect_trace(tmp_path / "ranks").warnings
    assert ("ranks/1.json" in left_out, "only 1 of 2 ranks" in missing) == (True, True)


def test_an_archived_run_gives_each_trace_once(five, tmp_path):
    inspection = inspect_trace(shutil.make_archive(tmp_path / "run", "tar", five[1]))
    assert (len(inspection.traces), inspection.warnings) == (5, [])


def is_refused_or_flagged_or_whole(packed, path, plain):
    path.write_bytes(packed)
    try:
        inspection = inspect_trace(path)
    except TraceError as error:
        return "; " in str(error)
    return (
        inspection.warnings
        or any(trace.partial for trace in inspection.traces)
        or figures(inspection) == figures(plain)
    )


# Neither a tar nor zstd, by default, has a checksum over the data, so no reader could notice a flipped bit there.
@pytest.mark.parametrize("suffix", ["zip", "tar.gz", "tar.bz2", "tar.xz"])
@given(place=st.floats(0, 1, exclude_max=True))
def test_an_archive_with_a_flipped_bit_never_passes_for_other_figures(suffix, plain, tmp_path_factory, place):
    packed = bytearray(ARCHIVES[suffix](RANKS))
    packed[int(place * len(packed))] ^= 4
    assert is_refused_or_flagged_or_whole(packed, tmp_path_factory.getbasetemp() / "damaged", plain)


@pytest.mark.parametrize("suffix", ["zip", "tar", "tar.gz", "tar.bz2", "tar.xz", "tar.zst"])
@given(place=st.floats(0, 1, exclude_max=True))
def test_a_cut_off_archive_never_passes_for_other_figures(suffix, plain, tmp_path_factory, place):
    packed = ARCHIVES[suffix](RANKS)
    path = tmp_path_factory.getbasetemp() / "cut"
    assert is_refused_or_flagged_or_whole(packed[: int(place * len(packed))], path, plain)


@pytest.mark.parametrize("damage", ["cut before it", "cut inside it", "a flipped bit"])
def test_a_tar_with_a_damaged_header_is_called_damaged(damage, tmp_path):
    """The lost rank brings a warning of its own, so only this one shows that the damage was noticed."""
    packed = bytearray(tar(RANKS))
    header = packed.index(b"job/rank1.json.gz")
    if damage == "a flipped bit":
        packed[header] ^= 4
    else:
        del packed[header if damage == "cut before it" else header + 100 :]
    inspection = inspect_trace(saved(tmp_path, {"ranks.tar": packed}) / "ranks.tar")
    assert [trace.rank for trace in inspection.traces] == [0]
    assert "the archive is damaged" in inspection.warnings[0]


ENDLESS = b"[" + b'{"ph": "M"},' * 500_000


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        *((lambda pack=pack: pack(ENDLESS), "unpacks past") for pack in COMPRESSIONS.values()),
        (lambda: zipped({"a.json": ENDLESS}, zipfile.ZIP_BZIP2), "unpacks past"),
        (lambda: zipped({"good.json": rank(0)} | {f"{n}.json": ENDLESS[:600_000] for n in range(9)}), "unpacks past"),
        (lambda: lzma.compress(tar({"good.json": rank(0), "skipped.bin": ENDLESS})), "unpacks past"),
        (lambda: tar({f"{n}.txt": b"" for n in range(99)}), "limit of 50 files"),
        (
            lambda: bz2.compress(bz2.compress(ARCHIVES["artifact.zip"]({"a.gz": gzip.compress(gzip.compress(b"[]"))}))),
            "6 times",
        ),
        (lambda: b"7z\xbc\xaf\x27\x1c", "packed with 7z"),
        (lambda: zipped(RANKS)[:-30], "cut off or damaged"),
        (lambda: zipped({"weights.pkl": b"x"}), "holds no trace.*weights.pkl"),
    ],
)
def test_an_archive_that_cannot_be_read_is_refused_for_its_real_cause(content, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "RATIO_EXEMPT_BYTES", 1 << 20)
    monkeypatch.setattr(archives, "MAX_MEMBERS", 50)
    with pytest.raises(TraceError, match=expected):
        inspect_trace(saved(tmp_path, {"file": content()}) / "file")


@pytest.mark.parametrize("suffix", ["zip", "tar.zst"])
def test_standard_input_takes_an_archive(suffix, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(ARCHIVES[suffix](RANKS))))
    assert len(json.loads(cli("inspect", "-", "--json", "--out", "out").out)["ranks"]) == 2
    assert len(list(tmp_path.glob("out/tensorboard/ranks/*.gz"))) == 2


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("command", "key", "expected"),
    [
        ("inspect <(cat 0.json) - <1.json.xz", "slowest_rank", 0),
        ("compare <(cat 1.json.xz) 0.zip", "ops", []),
        ("compare <(cat sorted.json) - <sorted.json", "verdict", "unchanged"),
    ],
)
def test_pipes_stand_for_files(command, key, expected, tmp_path):
    results = json.dumps(json.loads((DATA / "run-v1/results.json").read_text()), sort_keys=True).encode()
    files = {"0.json": rank(0), "0.zip": zipped({"0.json": rank(0)}), "1.json.xz": lzma.compress(rank(1))}
    saved(tmp_path, files | {"sorted.json": results})
    done = subprocess.run(
        ["bash", "-c", f'"$@" {command} --json', "-", *PROFSUITE], cwd=tmp_path, capture_output=True, check=True
    )
    assert json.loads(done.stdout)[key] == expected


def test_compare_takes_an_archive_as_ranks(cli, tmp_path):
    saved(tmp_path, {"ranks.zip": zipped(RANKS)})
    assert "mean over" in cli("compare", "ranks.zip", "ranks.zip").out


@pytest.mark.skipif(os.name == "nt", reason="needs links and named pipes")
def test_a_folders_links_are_followed_and_all_that_is_left_out_is_named(tmp_path, monkeypatch):
    ranks, locked = tmp_path / "ranks", tmp_path / "ranks/locked"
    saved(tmp_path, {"ranks/0.json": rank(0, 8), "elsewhere/1.json": rank(1, 8), "node/2.json": rank(2, 8)})
    saved(ranks, {"locked/3.json": rank(3, 8), "4.json.lz": rank(4, 8), ".5.json": rank(5, 8)})
    links = {"1.json": "../elsewhere/1.json", "node": "../node", "twice.json": "0.json", "up": ".."}
    for name, target in (links | {"loop.json": "loop.json", "gone.json": "nothing"}).items():
        (ranks / name).symlink_to(target)
    os.mkfifo(ranks / "pipe.json")

    def scandir(path, real=os.scandir):  # root may read anything
        if path == locked:
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    inspection = inspect_trace(ranks)
    assert [trace.rank for trace in inspection.traces] == [0, 1, 2]
    for name in ("locked", "4.json.lz", ".5.json", "twice.json", "up", "loop.json", "gone.json", "pipe.json"):
        assert str(ranks / name) in " ".join(inspection.warnings)
    assert "only 3 of 8 ranks" in inspection.warnings[-1]
    assert "missing: 3 to 7" in inspection.warnings[-1]
    assert inspect_trace(ranks / "0.json").warnings == []
