import json

import pytest

from capc.errors import InputError
from capc.hot_pate.texts import read_texts

TEXTS = ['Say "hi", José', "007", "a; b, c"]
QUOTED = '"Say ""hi"", José"\n007\n"a; b, c"\n'
FILES = [
    ("a.jsonl", "".join(json.dumps({"id": 1, "text": each}) + "\n" for each in TEXTS), "text"),
    ("a.jsonl", "".join(json.dumps({"text": each}) + "\n" for each in TEXTS), None),
    ("a.csv", "text,id\n" + QUOTED.replace("\n", ",1\n"), "Text"),
    ("a.csv", "text\n" + QUOTED, "text"),
    ("a.csv", "sep=,\nAn export\n\ntext\n" + QUOTED, "text"),
    ("a.csv", "text\n" + "\n".join(TEXTS), "text"),
    ("a.txt", "\n\n".join(TEXTS), None),
]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
@pytest.mark.parametrize(("name", "content", "column"), FILES)
def test_each_format_gives_the_same_texts(name, content, column, encoding, newline, tmp_path):
    (tmp_path / name).write_text(content, encoding, newline=newline)
    assert read_texts(tmp_path / name, column).texts == TEXTS


def test_a_persons_texts_share_a_shard_whatever_the_order(tmp_path):
    rows, dealt = [f"p{n % 5},p{n % 5} wrote {n}" for n in range(40)], []
    for order in (rows, rows[::-1]):
        (tmp_path / "a.csv").write_text("\n".join(["who,text", *order]))
        dealt.append(read_texts(tmp_path / "a.csv", "text", "who").shards(16))
    assert dealt[0] == dealt[1] and sum(map(len, dealt[0])) == 40
    assert sum(len({text[:2] for text in shard}) for shard in dealt[0]) == 5


@pytest.mark.parametrize("first", ["[URGENT] my card", "{name} wrote", "[1] a note"])
def test_plain_text_may_begin_with_a_bracket(first, tmp_path):
    (tmp_path / "a.txt").write_text(f"{first}\nb")
    assert read_texts(tmp_path / "a.txt").texts == [first, "b"]


def test_copies_of_a_text_share_a_shard():
    assert max(map(len, read_texts(["My pin", "my  PIN ", "My pin"]).shards(1000))) == 3


def test_a_text_stays_one_line_of_valid_characters(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a\\nb"}\n{"text": "cut \\ud83d"}\n{"text": null}')
    first, second = read_texts(tmp_path / "a.jsonl").texts
    assert first == "a b" and second.encode().startswith(b"cut")


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("a.txt", "\n", {}, "no text"),
        ("a.txt", "a\nb\n", {"person": "id"}, "needs a table"),
        ("a.csv", "id,text\n1,a\n", {}, "give `column`"),
        ("a.jsonl", '// notes\n{"text": "a"}', {}, "does not begin with JSON"),
        ("a.csv", "id,text\n1,a\n", {"column": "note"}, "`column` must name one.*'id', 'text'"),
        ("a.csv", "id,text\n1,a\n", {"column": "text", "person": "who"}, "`person`"),
        ("a.csv", 'text\n"a\nb\n', {"column": "text"}, "quoted cell"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', {}, "line 2"),
    ],
)
def test_bad_files(name, content, options, cause, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        read_texts(tmp_path / name, **options)


@pytest.mark.parametrize("hostile", [b'0,"see\nNote\nbelow"\n', b"0,caf\xe9\n"])
def test_one_record_changes_how_no_other_is_read(hostile, tmp_path):
    rows = "".join(f"{i},it’s number {i}\n" for i in range(1, 40)).encode()
    (tmp_path / "a.csv").write_bytes(b"id,note\n" + rows)
    (tmp_path / "b.csv").write_bytes(b"id,note\n" + hostile + rows)
    before, after = (read_texts(tmp_path / name, "note").shards(8) for name in ("a.csv", "b.csv"))
    assert sum(a != b for a, b in zip(before, after, strict=True)) == 1
