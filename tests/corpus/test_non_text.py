"""What comes with a corpus and is not its text."""

import hashlib
import json
import shlex
import uuid
from pathlib import Path

import pytest

from mlm_recipe import RecipeError
from tests.corpus.test_misreadings import LINES, STORY, read
from tests.helpers import SHARED, needs_shared

DIGEST = hashlib.sha256(b"").hexdigest()
HEADERS = {"warc-record-id": f"<urn:uuid:{uuid.UUID(int=7**40)}>", "warc-type": "conversion", "lang": "eng"}


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, "utf-8")


@pytest.mark.parametrize("pattern", ["en", "en/*"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("en_sha256.txt", f"{DIGEST}  en.txt\n{DIGEST} *en_meta.jsonl\n"),
        ("MD5SUMS", f"MD5 (en.txt) = {DIGEST[:32]}\n"),
        ("checksum.sha256", DIGEST),
        ("en_meta_part_1.jsonl", json.dumps({"headers": HEADERS, "offset": 0}) + "\n"),
        ("metadata.csv", "file,title\nen.txt,The story of the baker and his loaf\n"),
    ],
)
def test_checksums_and_metadata_are_no_documents(pattern, name, text):
    write({"en/en.txt": STORY, f"en/{name}": text})
    assert read(pattern) == [STORY]


def test_text_under_such_a_name_is_read():
    write({"en/a.txt": STORY, "en/hash browns.txt": LINES[0], "en/metadata.csv": f"id,text\n1,{LINES[1]}\n"})
    assert read("en") == [STORY, *LINES[:2]]


def test_no_advice_points_at_an_id():
    with pytest.raises(RecipeError, match="leave it out") as refusal:
        read("a.jsonl", json.dumps({"headers": HEADERS}) + "\n")
    assert "warc-record-id" not in str(refusal.value)


@pytest.mark.parametrize("names", [["a.py"], ["a.py", "lib/b.py", "c.png"], ["log.1", "old/log.2"]])
def test_a_folder_of_mostly_skipped_files_is_refused_with_a_glob_that_reads_them(names):
    write({"my code/README.md": "About it."} | {f"my code/{name}": STORY for name in names})
    with pytest.raises(RecipeError, match="not named like a known format") as refusal:
        read("my code")
    [glob] = shlex.split(str(refusal.value).partition("--train_files ")[2].removesuffix("."))
    assert read(glob) == [STORY] * len([name for name in names if name != "c.png"])


def article(title, body):
    return f'<doc id="1" url="u" title="{title}">\n{title}\n\n{body}\n\n</doc>\n'


def test_wikiextractors_redirects_and_escapes_are_left_out():
    body = '&lt;templatestyles src="a.css" /&gt;\nSalt &amp; ash, 3 &lt; 4 &amp;amp; more at ?a=1&copy=2.'
    plain = "Salt & ash, 3 < 4 & more at ?a=1&copy=2."
    pages = article("Old", "") + article("R&amp;D", body) + article("Moved", "#REDIRECT [[R&amp;D]]")
    assert read("wiki_00", pages) == [f"R&D\n\n{plain}"]
    assert len(read("wiki_00", skip_non_text=False)) == 3
    records = ({"url": "https://a/wiki?curid=1", "title": "T", "text": text} for text in ("", body))
    assert read("wiki_01", "\n".join(map(json.dumps, records))) == [plain]
    assert read("other.jsonl", json.dumps({"title": "T", "text": "Type &amp; for an ampersand."}) + "\n") == [
        "Type &amp; for an ampersand."
    ]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.fa", f">1\n{'N' * 60}\nACGT{'n' * 6}\n{'N' * 4}GGNNCC\n>2\n{'N' * 20}\n", ["ACGT", "GGNNCC"]),
        ("a.faa", f">1\nMKL{'N' * 12}QE{'X' * 12}LLF\n", [f"MKL{'N' * 12}QE", "LLF"]),
        ("a.txt", f"acgt{'n' * 15}ttga\n", ["acgt", "ttga"]),
        ("a.jsonl", json.dumps({"sequence": f"ACGT{'N' * 15}TTGA"}), ["ACGT", "TTGA"]),
        ("a.txt", f"He sang N{'N' * 15}O!\n{'-' * 20}\n", [f"He sang N{'N' * 15}O!", "-" * 20]),
    ],
)
def test_a_sequence_is_cut_at_its_gaps(name, text, expected):
    assert read(name, text) == expected


def test_a_corpus_that_was_prepared_with_its_gaps_is_not_reused(command):
    Path("a.fa").write_text("".join(f">1\n{'ACGT' * n}{'N' * 50}TTGA\n" for n in range(1, 30)))
    flags = {"train_files": "a.fa", "min_token_contexts": 0}
    with_gaps = command("prepare", "--json", **flags, skip_non_text=False).json
    assert command("prepare", "--json", **flags).json["tokens"] == with_gaps["tokens"] - 29 * 50


@pytest.mark.parametrize("is_label_first", [False, True])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_line_that_is_an_array_is_one_record(name, is_label_first):
    texts = [LINES[0], LINES[1], STORY]
    rows = (["spam", text] if is_label_first else [text, "spam"] for text in texts)
    assert read(name, "\n".join(map(json.dumps, rows))) == texts


def test_arrays_with_two_readings_are_asked_about():
    with pytest.raises(RecipeError, match="--text_column"):
        read("a.jsonl", f"{json.dumps(LINES[:2])}\n" * 2)
    with pytest.raises(RecipeError, match="line 2, opens a second array"):
        read("b.jsonl", f"{json.dumps([STORY * 2000, 'spam'])}\n" * 2)
    assert read("c.jsonl", f"{json.dumps([{'text': STORY}])}\n" * 2) == [STORY] * 2


@needs_shared
@pytest.mark.parametrize(("folder", "documents"), [("corpus-sidecars", 120), ("wiki-leftovers", 60)])
def test_the_reported_corpora(folder, documents):
    texts = read(str(SHARED / "inputs/reports" / folder))
    assert len(texts) == documents and not any(mark in "".join(texts) for mark in ("&amp;", "&lt;", ".gz"))
