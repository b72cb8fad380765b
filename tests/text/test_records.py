import gzip
import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet
import pytest

from jaxdraft.errors import BadSample, UserError
from jaxdraft.text.files import MAX_RECORD, read_records

RECORDS = [
    {"prompt": "Hello, you", "response": 'A "café".\nYes; really.'},
    {"prompt": "Name a bird.", "response": "A heron."},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TABLE = 'prompt{0}response\n"Hello, you"{0}"A ""café"".\nYes; really."\nName a bird.{0}A heron.\n'
TEXTS = {
    "lines.jsonl": LINES,
    "fenced.jsonl": f"```json\n// exported\n{LINES}```\n",
    "spaced.jsonl": "\n" + LINES.replace("}\n", "}\n \n"),
    "lines.json": LINES,
    "lines.txt": LINES,
    "array.json": json.dumps(RECORDS, indent=1),
    "fenced.json": f"```json\n{json.dumps(RECORDS, indent=1)}\n```",
    "array.jsonl": json.dumps(RECORDS),
    "item-a-line.json": "[" + ",\n".join(map(json.dumps, RECORDS)) + "]",
    "pretty.jsonl": "".join(json.dumps(record, indent=1) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "comma.csv": TABLE.format(","),
    "semicolon.csv": "sep=;\nMy export\n\n" + TABLE.format(";") + ";\n",
    "tab.txt": TABLE.format("\t").replace("prompt", "PROMPT"),
}
SAVED = {
    "plain": str.encode,
    "mark and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return dict(read_records(tmp_path / name, name))

    return write_and_read


@pytest.mark.parametrize("name", TEXTS)
def test_files_as_people_save_them(read, name):
    for how, save in SAVED.items():
        assert list(read(name, save(TEXTS[name])).values()) == RECORDS, how


def test_plain_text_is_a_prompt_a_line(read):
    prompts = ["[INST] Hi", "chat", "# One, question, or two?", "{x} is a set", "Café"]
    for save in (*SAVED.values(), lambda text: text.encode("cp1252")):
        assert list(read("prompts.txt", save("\n\n".join(prompts))).values()) == prompts


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize(
    "line", ["Translate these words: cat, question, answer", "Define input, output, state"]
)
def test_a_prompt_that_lists_the_names_of_fields_is_no_header(read, line, place):
    prompts = ["Name a bird", "Why is the sea salt?", "Count to three, slowly"]
    prompts.insert(place, line)
    assert list(read("prompts.txt", "\n".join(prompts)).values()) == prompts


@pytest.mark.parametrize(
    ("encoding", "prompt", "response"),
    [
        ("cp1251", "Когда будет прилив?", "Сегодня в полдень."),
        ("cp1252", "Où est la marée?", "Très près du café."),
        ("cp1250", "Kdy přijde příliv?", "Příliv přijde večer."),
        ("cp932", "満潮はいつですか。", "今日の正午です。"),
        ("gbk", "什么时候涨潮？", "今天中午涨潮。"),  # noqa: RUF001
    ],
)
def test_a_table_in_a_code_page_is_read_with_a_warning(read, capsys, encoding, prompt, response):
    found = read("a.csv", f"prompt;response\r\n{prompt};{response}\r\n".encode(encoding))
    assert list(found.values()) == [{"prompt": prompt, "response": response}]
    warning = capsys.readouterr().err
    assert "a.csv is not UTF-8" in warning and f"which gives '{prompt}" in warning


@pytest.mark.parametrize("prompt", ["Is it naïve?", "Is it Ça?", "Say tête", "¡Hola!", "It\u2019s 5 €", "µg"])
def test_a_short_western_table(read, prompt):
    found = read("a.csv", f"prompt,response\r\n{prompt},Yes.\r\n".encode("cp1252"))
    assert list(found.values()) == [{"prompt": prompt, "response": "Yes."}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("prompt", ["Où est le café?", "Когда будет прилив?", "什么时候涨潮"])
def test_a_stray_byte_or_an_ascii_start_leaves_a_file_in_utf8(read, encoding, prompt):
    assert read("a.csv", f"prompt\n{prompt}\n".encode(encoding) + b"a\xe9 b")["line 2"] == {"prompt": prompt}
    assert read("a.txt", ("Hello\n" * 20_000 + prompt).encode(encoding))["line 20001"] == prompt


def test_parquet_and_arrow_under_any_name(tmp_path):
    table = pa.Table.from_pylist(RECORDS)
    pa.parquet.write_table(table, tmp_path / "a.json", row_group_size=1)
    for name, start in (("b", pa.ipc.new_stream), ("c", pa.ipc.new_file)):
        with start(tmp_path / name, table.schema) as writer:
            writer.write(table)
    for path in tmp_path.iterdir():
        assert dict(read_records(path, "")) == {"row 1": RECORDS[0], "row 2": RECORDS[1]}
    (tmp_path / "cut").write_bytes((tmp_path / "a.json").read_bytes()[:-9])
    with pytest.raises(UserError, match="cut short"):
        list(read_records(tmp_path / "cut", "cut"))


def test_a_bad_line_has_its_place_and_spoils_no_other(read):
    found = read("a.jsonl", "oops\n\n" + LINES + "[" * 100_000 + '\n{"prompt": "cut')
    assert [place for place, value in found.items() if isinstance(value, BadSample)] == [
        "line 1",
        "line 5",
        "line 6",
    ]
    assert [found["line 3"], found["line 4"]] == RECORDS
    found = read("a.csv", TABLE.format(",") + "one,two,three\n")
    assert list(found) == ["line 2", "line 4", "line 5"] and "3 cells" in str(found["line 5"])


def test_an_array_is_the_same_wherever_the_reads_end(read):
    many = [{"prompt": 'é"\n' * (n % 977), "flags": [True, None, -1.5e-3] * (n % 5)} for n in range(600)]
    found = read("a.json", json.dumps(many, indent=0))
    assert list(found.values()) == many
    lines = json.dumps(many[:-1], indent=0).count("\n")
    assert list(found)[-1] == f"line {lines + 1}, item 600"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", json.dumps(RECORDS)[:-1], "cut short"),
        ("a.json", '[\n{"prompt": "Q"},\n{"prompt" "Q"}]', "line 3 is not valid JSON"),
        ("a.json", "[" * 200_000, "nested more than 64"),
        ("a.jsonl", "What is a heron?\n", "ending .txt"),
        ("a.csv", "title,body\nQ,A\n", "a column such as prompt"),
        ("a.csv", "response,category\nHi,chat\n", "a column such as prompt"),
        ("a.csv", "prompt,Prompt\nQ,A\n", "two columns"),
        ("a.csv", 'prompt,response\n"Q,A\nQ,A\n', "line 2: the quotes do not match"),
        ("a.gz", gzip.compress(LINES.encode(), mtime=0)[:-12], "cut short"),
        ("a.xlsx", b"PK\x03\x04rest", "archive"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("a.txt", "Hello".encode("utf-16")[:-1], "cut short"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_refused(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.txt", ""), ("a.jsonl", '{"prompt": "'), ("a.json", '[{"prompt": "'), ("a.csv", 'prompt\n"')],
)
def test_a_record_past_the_limit_is_refused(read, name, start):
    with pytest.raises(UserError, match="longer than 16,777,216"):
        read(name, start + "x" * (MAX_RECORD + 2**17))


def test_a_file_that_unpacks_too_far_is_refused(read, tmp_path):
    with pytest.raises(UserError, match="more than 500 times"):
        read("a.gz", gzip.compress((b" " * 2**20 + b"\n") * 16))
    pa.parquet.write_table(pa.table({"prompt": ["x" * 2**24]}), tmp_path / "a", compression="zstd")
    with pytest.raises(UserError, match="more than 500 times"):
        list(read_records(tmp_path / "a", "a"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.jsonl.gz", "a.parquet"])
def test_memory_is_flat_at_ten_times_the_input(tmp_path, name):
    def peak(count):
        path, rows = tmp_path / name, [{"prompt": f"{n} is a number. " * 60} for n in range(count)]
        if name == "a.parquet":
            pa.parquet.write_table(
                pa.Table.from_pylist(rows),
                path,
                use_dictionary=False,
                compression="none",
                data_page_size=2**16,
                write_batch_size=16,
            )
        else:
            lines = ["prompt", *(r["prompt"] for r in rows)] if name == "a.csv" else map(json.dumps, rows)
            text = (json.dumps(rows) if name == "a.json" else "\n".join(lines)).encode()
            path.write_bytes(gzip.compress(text, 1) if name.endswith(".gz") else text)
        before = pa.total_allocated_bytes()
        tracemalloc.start()
        try:
            held = max(pa.total_allocated_bytes() - before for _ in read_records(path, name))
            return held + tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3000) < 1.5 * peak(300)
