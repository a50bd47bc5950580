import codecs
import tracemalloc
from unittest import mock

import pytest
import torch

from gradlight.recipes import text
from gradlight.recipes.corpus import Corpus, builtin_text
from gradlight.recipes.data import TextData
from tests.ranks import on_ranks

CLEAN = "Grüße, 世界 🌍\n\nsecond paragraph\n" * 40


def content(path, **options):
    corpus = Corpus(path, **options)
    return bytes(corpus.windows([0], corpus.size))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_text(tmp_path, monkeypatch, mark, encoding, newline):
    monkeypatch.setattr(text, "PIECE", 7)  # pieces end inside line ends
    (tmp_path / "a.txt").write_bytes(mark + CLEAN.replace("\n", newline).encode(encoding))
    assert content(tmp_path / "a.txt", encoding=None if mark or encoding == "utf-8" else encoding) == CLEAN.encode()


def test_a_folder_is_joined_in_order_without_hidden_or_binary_files(tmp_path, caplog):
    files = {"b/2.txt": "two".encode("utf-16"), "a.md": b"one", "c": b"", "d.png": b"\x89PNG\0\0\1", ".git/x": b"no"}
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    assert content(tmp_path) == b"one\ntwo" and "d.png" in caplog.text
    running = Corpus(tmp_path)
    (tmp_path / "a.md").write_text("ONE")
    assert content(tmp_path) == b"ONE\ntwo" and running.windows([0], 3) == b"one"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (codecs.BOM_UTF8, "is empty"),
        (bytes(range(256)) * 9, "not a text file"),
        (b"fine at first\n" * 1000 + bytes(5000), "not a text file"),
        (b"a stray zero\0is no sign of UTF-16." + b"  " * 40, "not a text file"),
        (CLEAN.encode("utf-16-le"), "no byte-order mark.*data.encoding=utf-16-le"),
        (b"too short", "too short: it has 9 bytes.*needs 258"),
        ("café ".encode("cp1252") * 99, "not utf-8 text.*data.encoding=cp1252"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_corpus_gets_one_line(tmp_path, data, message):
    if data is not None:
        (tmp_path / "corpus").write_bytes(data)
    with pytest.raises((ValueError, FileNotFoundError), match=message) as error:
        TextData(tmp_path / "corpus").setup("fit")
    assert "\n" not in str(error.value) and str(tmp_path) in str(error.value)


def test_a_named_encoding(tmp_path):
    (tmp_path / "a").write_bytes("café\r\n".encode("cp1252"))
    assert content(tmp_path / "a", encoding="cp1252") == "café\n".encode()
    (tmp_path / "b").write_bytes("café".encode())
    assert content(tmp_path / "b", encoding="utf-8") == content(tmp_path / "b", encoding="utf-8-sig") == "café".encode()


@pytest.mark.parametrize("named", ["cp1252", "utf-16-le", "iso2022_jp"])
def test_a_named_encoding_is_only_for_the_files_that_have_no_mark(tmp_path, named):
    word = "très" if named == "cp1252" else "世界"
    texts = [word, "plain\n" * 2000 + word]  # in the second, nothing tells the encoding until the end
    files = [(each, encoding) for each in texts for encoding in ("utf-8-sig", "utf-16", named)]
    for place, (each, encoding) in enumerate([*files, ("only ASCII", named)]):
        (tmp_path / str(place)).write_bytes(each.encode(encoding))
    assert content(tmp_path, encoding=named).decode() == "\n".join([*(each for each, _ in files), "only ASCII"])


@pytest.mark.parametrize(
    ("named", "data"),
    [("cp1252", "très"), ("cp1252", "plain\n" * 300_000 + "très"), ("utf-16-le", "only ASCII")],
    ids=["at once", "in a later piece", "wide"],
)
def test_utf_8_is_never_misread_in_a_named_encoding(tmp_path, named, data):
    (tmp_path / "a").write_bytes(data.encode())
    with pytest.raises(ValueError, match=f"reads as UTF-8 too.*data.encoding={named}"):
        content(tmp_path, encoding=named)


def test_utf_16_with_no_mark_is_left_out_of_a_folder_with_the_remedy(tmp_path, caplog):
    (tmp_path / "a").write_bytes(b"one")
    (tmp_path / "b").write_bytes("two".encode("utf-16-le"))
    assert content(tmp_path) == b"one" and "data.encoding=utf-16-le" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "clean",
    ["hi", "!@#$%^&*()\n" * 9, "\x1b[31mred\x1b[0m\n" * 9, *(" " * shift + "🌍🌍 🌍🌍 " * 900 for shift in range(4))],
    ids=["short", "symbols", "colours", *(f"cut in a character {shift}" for shift in range(4))],
)
def test_short_and_untidy_text_is_text(tmp_path, encoding, clean):
    (tmp_path / "a").write_bytes(clean.encode(encoding))
    assert content(tmp_path / "a", encoding=encoding if encoding.endswith(("le", "be")) else None).decode() == clean


def _size_and_peak(rank, path, encoding):
    tracemalloc.start()
    data = TextData(path, encoding=encoding)
    data.setup("fit")
    next(iter(data.train_dataloader()))
    return data.corpus.size, tracemalloc.get_traced_memory()[1]


@pytest.mark.parametrize("encoding", [None, "cp1252"])
@pytest.mark.exhaustive
def test_memory_does_not_grow_with_the_corpus(tmp_path, encoding):
    (tmp_path / "large").write_bytes(b"a line of text\r\n" * 4_000_000)
    # In a process of its own, as tracemalloc counts all that other tests have left running.
    [(size, peak)] = on_ranks(1, _size_and_peak, tmp_path / "large", encoding, backend=None)
    assert size == 60_000_000 and peak < 12e6


def test_the_built_in_text_has_each_paragraph_once():
    paragraphs = builtin_text().split(b"\n\n")
    assert len(paragraphs) == len(set(paragraphs)) > 1000


def samples(replicas, accumulate, seed=0, step=0):
    """The first three steps' global batches."""
    ranks = []
    for replica in range(replicas):
        data = TextData(batch_size=12 // replicas // accumulate, length=8, seed=seed)
        data.trainer = mock.Mock(accumulate_grad_batches=accumulate, global_step=step, overfit_batches=0)
        data.trainer.strategy.distributed_sampler_kwargs = {"rank": replica, "num_replicas": replicas}
        data.setup("fit")
        batches = iter(data.train_dataloader())
        ranks.append([next(batches) for _ in range(3 * accumulate)])
    return torch.cat([batch for together in zip(*ranks, strict=True) for batch in together]).view(3, 12, 9)


def test_a_steps_samples_depend_only_on_the_seed_and_the_global_batch():
    one = samples(1, 1)
    assert all(torch.equal(samples(*layout), one) for layout in [(2, 1), (3, 2), (1, 4)])
    assert torch.equal(samples(2, 1, step=2)[0], one[2]) and not torch.equal(samples(1, 1, seed=1), one)
