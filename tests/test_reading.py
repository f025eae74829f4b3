import gzip
import json
import unicodedata
from pathlib import Path

import pytest

from mlm_recipe.config.loading import load_recipe
from mlm_recipe.corpus.sources import open_sources
from tests.helpers import SHARED, needs_shared

DOCUMENTS = ["A café opens.\nIt sells tea.", "NA", "Rain falls.\nRoads shine; € signs glow."]
PLAIN = "\n\n".join(DOCUMENTS) + "\n"
RECORDS = "".join(json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(DOCUMENTS))


def read(*paths, **keys):
    return list(open_sources(load_recipe(train_files=list(paths), **keys))[0])


SAME = {
    "clean.txt": PLAIN.encode(),
    "windows.TXT": PLAIN.replace("\n", "\r\n").encode("utf-8-sig") + b"\x1a",
    "old-mac.txt": PLAIN.replace("\n", "\r").encode(),
    "wide.txt": PLAIN.encode("utf-16"),
    "wider.txt": PLAIN.encode("utf-32"),
    "decomposed.txt": unicodedata.normalize("NFD", PLAIN).encode(),
    "loose.txt": ("\n \n" + PLAIN.replace("\n\n", "\n\t\n\n").replace(".\n", ". \xa0\n")).encode(),
    "joined.txt": b"\n\n".join(text.encode("utf-8-sig") for text in DOCUMENTS),
    "packed.txt.gz": gzip.compress(PLAIN.encode()),
    "packed-but-unnamed": gzip.compress(PLAIN.encode()),
    "odd [name].txt": PLAIN.encode(),
    "records.jsonl": RECORDS.encode(),
    "records.jsonl.gz": gzip.compress(RECORDS.encode("utf-8-sig")),
    "renamed.ndjson": RECORDS.replace('"text"', '"Article"').encode(),
    "gaps.jsonl": ('{"text": null}\n\n' + RECORDS.replace("\\n", "\\r\\n") + '{"text": " "}').encode(),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name):
    Path(name).write_bytes(SAME[name])
    assert read(name) == DOCUMENTS


def test_document_separators():
    Path("blocks.txt").write_text("a\nb\n\nc\n")
    Path("lines.txt").write_text("\na\nb\n\n")
    assert read("blocks.txt") == ["a\nb", "c"]
    assert read("lines.txt") == ["a", "b"]
    assert read("blocks.txt", document_separator="line") == ["a", "b", "c"]
    assert read("blocks.txt", document_separator="file") == ["a\nb\n\nc"]
    assert read("lines.txt", document_separator="blank_line") == ["a\nb"]


def test_in_a_folder_of_small_files_each_is_a_document(command):
    Path("texts/.git").mkdir(parents=True)
    for litter in (".git/HEAD", ".DS_Store", "Thumbs.db", "photo.png"):
        Path("texts", litter).write_bytes(b"\0\1")
    for n in range(9):
        Path(f"texts/{n}.txt").write_text(f"Title {n}\n\nBody.")
    assert read("texts") == read("texts/*.txt", "texts/3.txt") == [f"Title {n}\n\nBody." for n in range(9)]
    said = command("prepare", train_files="texts").err
    assert "each file is a document" in said and "photo.png" in said


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", b"fine\n" * 5000 + "café".encode("cp1252"), ["a.txt, line 5001", "--encoding"]),
        ("a.txt", "no mark".encode("utf-16-le"), ["line 1", "--encoding"]),
        ("a.txt.gz", gzip.compress(PLAIN.encode())[:-12], ["a.txt.gz", "incomplete"]),
        ("a.txt", b"\n \n", ["No text was found", "a.txt"]),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b\n', ["a.jsonl, line 2", "--skip_bad_records"]),
        ("a.jsonl", b'{"text": "a"}\n{"text": ["b"]}', ["line 2", "--text_column"]),
        ("a.jsonl", b'{"text": "a"}\n{"other": "b"}', ["line 2", "other"]),
        ("a.jsonl", b"[" * 100_000, ["line 1"]),
        ("a.jsonl", b'{"question": "a", "answer": "b"}', ["question, answer", "--text_column"]),
        ("a.jsonl", b'{"title": "a"}\n{"title": "b", "text": "c"}', ["line 1", "no field 'text'"]),
        ("a.csv", b"id,text\n1,a", ["a.csv", "JSON Lines"]),
    ],
    ids=range(11),
)
def test_a_bad_file_gets_one_message_and_leaves_no_cache(command, name, content, words):
    Path(name).write_bytes(content)
    command("prepare", train_files=name).refuses(*words)
    assert not Path("cache").exists()


def test_missing_text_is_refused(command):
    Path("empty").mkdir()
    command("prepare", train_files="empty").refuses("No text was found", "empty")
    command("prepare", train_files="typo/*.txt").refuses("typo/*.txt")


def test_the_options_that_messages_name_do_settle_things(command):
    Path("a.txt").write_bytes(PLAIN.encode("cp1252"))
    assert read("a.txt", encoding="cp1252") == DOCUMENTS
    Path("a.jsonl").write_text('{"q": "a", "r": "b"}\nbroken\n{"q": "c", "r": "d \\ud83d"}')
    assert read("a.jsonl", text_column="r", skip_bad_records=True) == ["b", "d \ufffd"]
    assert (
        "Bad records skipped: 1"
        in command("prepare", "--skip_bad_records", train_files="a.jsonl", text_column="r").err
    )


def test_a_data_set_gives_the_same_tokens_as_files(command, monkeypatch, tmp_path):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    Path("set").mkdir()
    Path("set/train.jsonl").write_text(RECORDS + '{"id": 9, "text": null}')
    Path("set/validation.jsonl").write_text('{"id": 1, "text": "Tea falls."}')
    from_set = command("prepare", "--json", dataset_name="set").json
    from_files = command(
        "prepare", "--json", train_files="set/train.jsonl", eval_files="set/validation.jsonl"
    ).json
    assert (from_set["documents"], from_set["held_out_documents"]) == (4, 1)
    assert from_set["token_digest"] == from_files["token_digest"]
    command("prepare", dataset_name="set", text_column="id").refuses("'id'", "text")
    command("prepare", dataset_name="nobody/nothing").refuses("nobody/nothing")


@needs_shared
def test_the_shared_text_and_json_lines_files_agree(command):
    files = [path for path in (SHARED / "inputs/same").iterdir() if path.suffix not in (".csv", ".json")]
    digests = {command("prepare", "--json", train_files=path).json["token_digest"] for path in files}
    assert len(files) > 5 and len(digests) == 1
