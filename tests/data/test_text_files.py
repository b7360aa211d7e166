"""Tables of texts: CSV, TSV, JSON and Python's objects, with their columns and pairs."""

import csv
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxq
from onnxq.data.text.files import read_records
from onnxq.data.text.records import TextColumns
from onnxq.graph.load import load
from onnxq.runtime.opening import open_samples
from onnxq.runtime.ort_backends import Runtime
from tests.data.test_text import assert_as_the_library, encoder, feeds, last_token_model, texts
from tests.helpers import cli
from tests.nets import lines, write_tokenizer

QUERIES, PASSAGES = lines(6), lines(6, seed=2)
PAIRS = list(zip(QUERIES, PASSAGES, strict=True))
ROWS = [{"id": f"q{index}", "query": x, "passage": y, "label": index % 2} for index, (x, y) in enumerate(PAIRS)]


@pytest.fixture(autouse=True)
def tokenizer(folder):
    write_tokenizer("tokenizer.json")


def write_csv(path, rows, encoding="utf-8", **dialect):
    with Path(path).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write(path, content):
    Path(path).write_text(content)
    return path


def table(rows):
    return [list(rows[0]), *(row.values() for row in rows)]


def columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


SOURCES = {
    "csv": lambda rows: write_csv("t.csv", table(rows)),
    "a spreadsheet's csv": lambda rows: write_csv("t.CSV", table(rows), "utf-8-sig", delimiter=";"),
    "tsv": lambda rows: write_csv("t.tsv", table(rows), delimiter="\t", quoting=csv.QUOTE_ALL),
    "jsonl": lambda rows: write("t.jsonl", "\n".join(map(json.dumps, rows))),
    "lines in a .json": lambda rows: write("t.json", "\n".join(map(json.dumps, rows))),
    "json": lambda rows: write("t.json", json.dumps(rows, indent=1)),
    "json columns": lambda rows: write("t.json", json.dumps(columns(rows))),
    "rows": iter,
    "columns": columns,
}


def assert_reads(source, wanted, **options):
    assert_as_the_library(feeds(encoder(), texts(source, **options)), [[text] for text in wanted])


@pytest.mark.parametrize("kind", SOURCES)
def test_columns_and_pairs(kind):
    make = SOURCES[kind]
    assert_reads(make(ROWS), PASSAGES, column="passage")
    assert_reads(make(ROWS), [pair[::-1] for pair in PAIRS], column=["passage", "query"])
    assert_reads(make([{key: row[key] for key in ("id", "query", "label")} for row in ROWS]), QUERIES)
    assert_reads(make([{"text": query} for query in QUERIES]), QUERIES)
    with pytest.raises(onnxq.Error, match=r"'query', 'passage', expected it in one.*--column"):
        feeds(encoder(), texts(make(ROWS)))
    with pytest.raises(onnxq.Error, match="got the columns 'id', 'query', 'passage', 'label', expected 'text'"):
        feeds(encoder(), texts(make(ROWS), column="text"))


@pytest.mark.parametrize("name", ["t.txt", "t.tsv"])
@pytest.mark.parametrize("header", [[], [("query", "passage")]])
def test_two_fields_round_a_tab_are_a_pair_for_a_model_with_token_types(name, header):
    write_csv(name, header + PAIRS, delimiter="\t")
    assert_reads(name, PAIRS)
    with pytest.raises(onnxq.Error, match="--column"):
        feeds(last_token_model(), texts(name))


def test_a_table_with_no_header():
    assert_reads(write_csv("t.csv", enumerate(QUERIES)), QUERIES)
    assert_reads(write_csv("t.csv", zip(QUERIES)), QUERIES)
    assert_reads(write_csv("t.csv", [["w1 w2"], ["w3 w4"]]), ["w1 w2", "w3 w4"])
    assert_reads(write_csv("t.csv", [("2024-01-02 10:00", query, "") for query in QUERIES]), QUERIES)
    assert_reads(write_csv("t.txt", enumerate(QUERIES), delimiter="\t"), QUERIES)
    assert_reads(write_csv("t.csv", PAIRS), PAIRS, column=["1", "2"])
    assert_reads(write("t.jsonl", "\n".join(map(json.dumps, PAIRS))), PAIRS)


def read(path, *names):
    return [text for _, text in TextColumns(read_records(Path(path), names), names, False)]


@given(st.lists(st.text("ab é,;\t\"'\r\n\u2028").filter(str.strip), min_size=1), st.sampled_from(",;\t"))
def test_what_csv_writes_is_read_back(cells, delimiter):
    path = "t.tsv" if delimiter == "\t" else "t.csv"
    assert read(write_csv(path, [("id", "text"), *enumerate(cells)], delimiter=delimiter), "text") == cells


def test_a_tsv_that_quotes_nothing_and_a_long_field():
    cells = ['" an open quote', 'a "b" c', "long " * 40_000]
    assert read(write("t.tsv", "text\tlabel\n" + "".join(f"{cell}\t1\n" for cell in cells))) == cells


def test_what_is_chosen_and_skipped_is_noted():
    write("t.csv", "id,text\n1,w1 w2\n2,\n\n3,w3\n")
    samples = open_samples(texts("t.csv"), load(encoder()), Runtime(), False)
    assert samples.notes == ["Texts are from the column(s) 'text' of t.csv", "Skipped 1 row(s) of t.csv with no text"]


def test_the_column_is_about_the_file_that_has_columns():
    onnx.save(encoder(), "m.onnx")
    write_csv("t.csv", table(ROWS))
    write("e.txt", "\n".join(lines(9)))
    command = "quantize m.onnx --data t.csv --column query --eval-data e.txt --tokenizer tokenizer.json --method max"
    assert "9 evaluation samples" in cli(command)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("t.csv", 'id,text\n1,"w1\nw2"\n2,w1, w2\n', "line 4: got 3 field.s., expected 2"),
        ("t.csv", 'id,text\n1,"w1 w2\n2,w1\n', "line 2: got a broken row"),
        ("t.csv", "text,text\nw1 w2,w1 w3\n", "more than one column called 'text'"),
        ("t.csv", "a,b\n1,2.5\n", "got no text in the columns 'a', 'b'"),
        ("t.csv", "id,text\n", "got 0 samples"),
        ("t.tsv", "d1\tw1 w2 w3\nd2\tw3 w4 w5\n", "--column"),
        ("t.jsonl", '{"text": "w1"}\n{"text": \n', "line 2: .* expected one whole JSON value"),
        ("t.jsonl", '{"text": "w1"}\n{"text": ["w1"]}\n', "line 2: got list"),
        ("t.jsonl", '{"text": "w1"}\n{"id": 2}\n', "line 2: got the columns 'id', expected 'text'"),
        ("t.json", '["w1", ', "broken JSON"),
        ("t.json", '{"a": "w1"}', "expected a list for each column"),
        ("t.json", '{"a": ["w1"], "b": []}', "all of one length"),
        ("t.py", "def load_data(): pass", "got a script"),
    ],
)
def test_bad_tables(name, content, words):
    with pytest.raises(onnxq.Error, match=words):
        feeds(encoder(), texts(write(name, content)))


def test_records_may_hold_arrays_beside_their_texts():
    assert_reads([{"text": text, "embedding": np.zeros(3)} for text in QUERIES], QUERIES)
