import gzip

import pytest
import torch

from profiler_suite import ConfigError
from profiler_suite.config.schema import PYTHON_PROSE
from profiler_suite.worker.workloads import models
from profiler_suite.worker.workloads.models import Corpus

SIZES = {"batch": 64, "context": 7, "vocab": 256}
CPU = torch.device("cpu")
TEXT = "One line, é.\nAnd another.\n" * 40


def corpus_of(path, content, **sizes):
    path.write_bytes(content)
    return Corpus(str(path), SIZES | sizes, CPU)


@pytest.mark.parametrize("piece", [8, 100, 2048])
def test_what_is_held_out_is_never_trained_on(tmp_path, piece):
    pieces = corpus_of(tmp_path / "t", (b"a" * 9 * piece + b"b" * piece) * (3 if piece == 2048 else 1))
    generator = torch.Generator().manual_seed(0)
    assert torch.cat([pieces.batch(generator) for _ in range(200)]).unique().tolist() == [0]
    assert torch.cat(pieces.held_out()).unique().tolist() == [1]


def test_a_byte_order_mark_and_windows_line_ends_change_nothing_and_any_bytes_will_do(tmp_path):
    clean = corpus_of(tmp_path / "a", TEXT.encode())
    saved = corpus_of(tmp_path / "b", TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert clean.facts() == saved.facts()
    assert corpus_of(tmp_path / "c", TEXT.encode("latin-1")).facts().bytes == len(TEXT)


def test_a_file_that_is_not_text_gets_a_note(tmp_path):
    contents = TEXT.encode(), TEXT.encode("latin-1"), TEXT.encode("utf-16"), gzip.compress(str([*range(999)]).encode())
    assert [len(corpus_of(tmp_path / "t", content).notes()) for content in contents] == [0, 0, 1, 1]


def test_only_the_start_of_a_long_text_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "MAX_CHARACTERS", 100)
    facts = corpus_of(tmp_path / "t", b"ab" * 100).facts()
    assert (facts.bytes, facts.is_cut) == (100, True)


def test_pythons_prose_is_long_enough():
    assert Corpus(PYTHON_PROSE, SIZES, CPU).facts().bytes > 100_000


def test_the_vocabulary_grows_to_hold_the_text(tmp_path):
    assert [corpus_of(tmp_path / "t", b"abcde" * 50, vocab=vocab).sizes["vocab"] for vocab in (2, 9)] == [5, 9]


def test_refusals(tmp_path):
    for cause, build in {
        "has 0 bytes, and needs 80": lambda: corpus_of(tmp_path / "t", b""),
        "not a plain file": lambda: Corpus(str(tmp_path), SIZES, CPU),
        "cannot read": lambda: Corpus(str(tmp_path / "none"), SIZES, CPU),
    }.items():
        with pytest.raises(ConfigError, match=cause):
            build()
