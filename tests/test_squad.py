"""Files as people really save them, and the download."""

import csv
import gzip
import hashlib
import json
import os
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pyarrow.parquet
import pytest
from conftest import INPUTS, write_lines

import data
import evaluate
from plumbing import downloads
from plumbing.notes import NOTES
from plumbing.questions import nearest, read_predictions, read_questions
from plumbing.reading import read_values

CLEAN = read_questions(INPUTS / "clean.json")[0]
ROW = {"id": "q7", "context": "ab cd", "question": "?"}
ROW["answers"] = [{"text": "cd", "answer_start": 3}]


def sentences(questions):
    return data.buckets(questions, [q.spans[0][0] for q in questions])


def test_clean():
    assert [q.answers for q in CLEAN] == [["1721"], ["Ilse Brandt"], ["at dawn"]]
    assert sentences(CLEAN) == ["1", "2", "3"]


SHAPES = """clean.json utf8-bom-crlf.json flat.jsonl flat-under-data.json list-of-paragraphs.json
offset-as-string.json one-paragraph-as-object.json mrqa.jsonl""".split()


def as_powershell_writes(raw):
    return raw.decode("utf-8-sig").encode("utf-16")


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("pack", [bytes, gzip.compress, as_powershell_writes])
@pytest.mark.parametrize("saved_as", ["x.json", "x.jsonl.gz"])
def test_forms_are_told_apart_by_content(name, pack, saved_as, tmp_path):
    (tmp_path / saved_as).write_bytes(pack((INPUTS / name).read_bytes()))
    assert read_questions(tmp_path / saved_as) == (CLEAN, {})


def test_json_lines_from_windows(tmp_path):
    raw = (INPUTS / "flat.jsonl").read_bytes().replace(b"\n", b"\r\n\r\n")
    (tmp_path / "x").write_bytes(b"\xef\xbb\xbf" + raw)
    assert read_questions(tmp_path / "x")[0] == CLEAN


def test_flat_records_in_an_array(tmp_path):
    rows = read_values(INPUTS / "flat.jsonl", "")
    assert read_questions(write_lines(tmp_path / "x", [rows]))[0] == CLEAN


def test_one_lost_answer_among_several_is_counted(tmp_path):
    row = ROW | {"answers": {"text": ["zz", "cd"], "answer_start": [0, 3]}}
    (question,), notes = read_questions(write_lines(tmp_path / "x", [row]))
    assert (question.answers, question.spans) == (["zz", "cd"], [(3, 5)])
    assert notes == {"partly_in_context": 1}


def test_parquet(tmp_path, monkeypatch):
    rows = pyarrow.Table.from_pylist(read_values(INPUTS / "flat.jsonl", ""))
    pyarrow.parquet.write_table(rows, tmp_path / "x")
    assert read_questions(tmp_path / "x") == (CLEAN, {})
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ValueError, match=r"pip install .*\[parquet\]"):
        read_questions(tmp_path / "x")


def test_parquet_is_limited_by_what_it_expands_to(tmp_path, monkeypatch):
    monkeypatch.setattr("plumbing.reading.MAX_BYTES", 10**6)
    rows = pyarrow.Table.from_pylist([ROW | {"context": "cd " * 1000}] * 1000)
    pyarrow.parquet.write_table(rows, tmp_path / "x")
    assert (tmp_path / "x").stat().st_size < 10**5
    with pytest.raises(ValueError, match="limit of 1,000,000 bytes"):
        read_questions(tmp_path / "x")


def test_parquet_columns_that_are_never_used_are_never_read(tmp_path):
    paragraphs = read_values(INPUTS / "list-of-paragraphs.json", "")
    far_future = pyarrow.array([2**62] * len(paragraphs), pyarrow.timestamp("us"))
    rows = pyarrow.Table.from_pylist(paragraphs).append_column("made", far_future)
    pyarrow.parquet.write_table(rows, tmp_path / "x")
    assert read_questions(tmp_path / "x") == (CLEAN, {})


def test_a_huge_offset_is_moved():
    (question,), notes = read_questions(INPUTS / "huge-offset.jsonl")
    assert question.spans == [(0, 3)] and notes == {"moved": 1}


def test_a_repeated_record_is_read_once():
    assert read_questions(INPUTS / "record-repeated.json") == (CLEAN, {"repeated": 1})


def test_mrqa_spans_may_differ_from_their_text_in_case(tmp_path):
    found = [{"text": "cd", "char_spans": [[3, 4]]}]
    qa = {"qid": "a", "question": "?", "answers": ["cd", "the cd"], "detected_answers": found}
    (q,), notes = read_questions(write_lines(tmp_path / "x", [{"context": "ab CD", "qas": [qa]}]))
    assert (q.answers, q.spans, notes) == (["cd", "the cd"], [(3, 5)], {})
    (q,), notes = read_questions(write_lines(tmp_path / "x", [{"context": "cd xy", "qas": [qa]}]))
    assert (q.spans, notes) == ([(0, 2)], {"moved": 1})  # but not in their letters


def test_offsets_in_bytes():
    questions, notes = read_questions(INPUTS / "byte-offsets.jsonl")
    assert [q.spans for q in questions] == [[(14, 17)], [(9, 10)]] and notes == {"utf-8": 2}


def test_offsets_in_utf_16_units(tmp_path):
    row = ROW | {"context": "🙂🙂🙂🙂 cd cd", "answers": [{"text": "cd", "answer_start": 9}]}
    (q,), notes = read_questions(write_lines(tmp_path / "x", [row]))
    assert q.spans == [(5, 7)] and notes == {"utf-16": 1}


@pytest.mark.skipif(os.name == "nt", reason="needs /dev/fd")
def test_a_pipe_has_the_identity_of_what_came_through_it(run):
    raw, (out, into) = (INPUTS / "clean.json").read_bytes(), os.pipe()
    os.write(into, raw)
    os.close(into)
    assert run(train=f"/dev/fd/{out}")["sha256"]["train"] == hashlib.sha256(raw).hexdigest()
    os.close(out)


@pytest.mark.parametrize("name", ["integer-ids", "no-ids"])
def test_ids_are_strings_and_else_places(name):
    found = read_questions(INPUTS / f"{name}.json")[0]
    assert found == [q._replace(id=str(i)) for i, q in enumerate(CLEAN, 1)]


def test_shifted_offsets_move_to_the_nearest_occurrence(capsys):
    questions, notes = read_questions(INPUTS / "shifted-offsets.json")
    assert sentences(questions) == ["2", "3"] and notes == {"moved": 2}
    assert [q.context[slice(*q.spans[0])] for q in questions] == ["1850", "Mara Quill"]
    (line,) = capsys.readouterr().err.splitlines()
    assert "2 answers" in line


def test_a_no_break_space_is_a_space():
    assert nearest("by Ilse\xa0Brandt", "Ilse Brandt", 0) == (3, 14)


def test_spaces_around_an_answer_are_not_part_of_it(tmp_path):
    row = ROW | {"answers": [{"text": " cd", "answer_start": 2}]}
    (question,), notes = read_questions(write_lines(tmp_path / "x", [row]))
    assert question.spans == [(3, 5)] and not notes


@pytest.mark.parametrize(
    "name, kind, id, trained, scored",
    [
        ("answer-not-in-context", "not_in_context", "c", 2, 3),
        ("unanswerable", "unanswerable", "d", 4, 4),
        ("blank-context", "not_in_context", "d", 3, 4),
    ],
)
def test_what_is_left_out_is_counted(run, tmp_path, capsys, name, kind, id, trained, scored):
    path = str(INPUTS / f"{name}.json")
    run(train=path, dev=path, split="full")
    metrics = json.loads((tmp_path / "run/metrics.json").read_bytes())
    assert (metrics["train_questions"], metrics["count"]) == (trained, scored)
    assert metrics["notes"] == {"train": {kind: 1}, "dev": {kind: 1}}
    assert f"1 {NOTES[kind]} ('{id}')" in capsys.readouterr().err
    if name == "blank-context":
        assert json.loads((tmp_path / "run/predictions.json").read_bytes())["d"] == ""


@pytest.mark.parametrize(
    "raw, message",
    [
        ((INPUTS / "duplicate-id.json").read_bytes(), "id 'a' is used twice"),
        ((INPUTS / "truncated.json").read_bytes(), "line 12, column 20"),
        (b"PAR1\x15\x04\x15\xe0\xff", "damaged Parquet"),
        ('{"a": "é"}'.encode("cp1252"), "not UTF-8"),
        (b"My questions\nid,context,question\n1,a,b\n", "begins with its header"),
        (b"context,question\nAda, who left,Who?\n", "row 2 has more cells"),
        (b"PK\x03\x04\xff", "xlsx.*save it as"),
        ((INPUTS / "pandas.json").read_bytes(), "pandas.*orient="),
        (b'{"header": {"dataset": "SQuAD"}}\n{"context": "a", "qas": []}', "no question"),
        (b'{"a": "1721", "b": "Ilse"}', "expected SQuAD JSON"),
        (b"", "no question"),
        (b"[" * 200_000, "nested too deeply"),
        (gzip.compress(b"{}" * 999)[:-12], "damaged gzip"),
        (b'{"data": [{"title": "t"}]}', "data 1 is not a question"),
    ],
    ids=range(14),
)
def test_other_files_are_refused_with_the_reason(tmp_path, raw, message):
    (tmp_path / "theirs").write_bytes(raw)
    with pytest.raises(ValueError, match=f"theirs.*{message}"):
        read_questions(tmp_path / "theirs")


@pytest.mark.parametrize(
    "change, key",
    [
        ({"question": None}, "question"),
        ({"context": 5}, "context"),
        ({"context": "ab cd \ud83d"}, "context"),
        ({"answers": "cd"}, "answers"),
        ({"answers": [{"text": "cd"}]}, "answer_start"),
        ({"answers": [{"text": "cd", "answer_start": "3.5"}]}, "answer_start"),
        ({"answers": {"text": ["cd"], "answer_start": []}}, "answer_start"),
    ],
)
def test_a_bad_field_names_the_file_and_the_question(tmp_path, change, key):
    with pytest.raises(ValueError, match=f"theirs: question 'q7'.*'{key}'"):
        read_questions(write_lines(tmp_path / "theirs", [ROW | change]))


def test_the_size_limit_applies_after_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr("plumbing.reading.MAX_BYTES", 10_000)
    (tmp_path / "x").write_bytes(gzip.compress(b" " * 1_000_000))
    with pytest.raises(ValueError, match="limit of 10,000 bytes"):
        read_questions(tmp_path / "x")


@pytest.fixture
def server(tmp_path, monkeypatch):
    raw = (INPUTS / "clean.json").read_bytes()
    (tmp_path / "dev-v1.1.json").write_bytes(raw)
    (tmp_path / "train-v1.1.json").write_bytes(b"<html>Please sign in</html>")
    httpd = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setattr(downloads, "URL", f"http://127.0.0.1:{httpd.server_port}/")
    monkeypatch.setitem(downloads.SHA256, "dev", hashlib.sha256(raw).hexdigest())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield httpd
    httpd.shutdown()
    httpd.server_close()


def test_download_is_checked_and_happens_once(server, tmp_path, run):
    with pytest.raises(OSError, match="checksum"):
        downloads.squad("train")
    assert not list(tmp_path.glob("cache/pghc/*"))
    downloads.squad("dev").write_bytes(b"damaged in the cache")
    assert run(dev=str(downloads.squad("dev")))["count"] == 3
    server.shutdown()
    server.server_close()
    assert read_questions(downloads.squad("dev"))[0] == CLEAN
    with pytest.raises(OSError, match="fetch http.*train-v1.1.json and pass it with --train"):
        downloads.squad("train")


def test_a_cut_download_is_not_called_a_wrong_checksum(server, monkeypatch):
    monkeypatch.setattr(SimpleHTTPRequestHandler, "copyfile", lambda _, a, b: b.write(a.read(9)))
    with pytest.raises(OSError, match="could not download") as caught:
        downloads.squad("dev")
    assert "checksum" not in str(caught.value)


BASE = read_questions(INPUTS / "base.jsonl")[0]


@pytest.mark.parametrize("name", ["answer-columns.jsonl", "sheet.csv", "mrqa-hub.jsonl"])
def test_flat_columns_a_spreadsheet_and_the_hubs_mrqa(name):
    questions, notes = read_questions(INPUTS / name)
    assert [q[1:] for q in questions] == [q[1:] for q in BASE] and not notes


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_sheet_as_people_save_it(tmp_path, delimiter):
    context = 'Ada; "the elder",\nbuilt it.' + " It is old." * 20_000
    rows = [["ID", "Context", "Question ", "Answer Text", "Answer Start", "Is Impossible"]]
    rows += [
        ["a", context, "Who?", "Ada", "0.0", "FALSE"],
        [""] * 6,
        ["b", context, "Why?", "", ""],
    ]
    rows.append(["Total", "", "", "", "0"])
    with open(tmp_path / "x", "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    expected = [("a", "Who?", context, ["Ada"], [(0, 3)]), ("b", "Why?", context, [], [])]
    assert read_questions(tmp_path / "x") == (expected, {"unanswerable": 1})


def test_the_hubs_mrqa_as_parquet(tmp_path):
    rows = pyarrow.Table.from_pylist(read_values(INPUTS / "mrqa-hub.jsonl", ""))
    pyarrow.parquet.write_table(rows, tmp_path / "x")
    assert read_questions(tmp_path / "x") == read_questions(INPUTS / "mrqa-hub.jsonl")


def test_rows_of_one_question_are_its_several_answers():
    questions, notes = read_questions(INPUTS / "row-per-annotator.jsonl")
    assert len(questions) == 4 and not notes
    assert questions[1][3:] == (["Gull Point", "to Gull Point"], [(45, 55), (42, 55)])


def test_a_marker_word_is_no_answer_and_no_part_of_the_context(tmp_path):
    questions, notes = read_questions(INPUTS / "no-answer-marker.json")
    assert (len(questions), notes) == (16, {"unanswerable": 12})
    assert {q.context for q in questions} == {BASE[0].context}
    (tmp_path / "p").write_text('{"a": "ANSWERNOTFOUND", "b": "NASA"}')
    assert read_predictions(tmp_path / "p") == {"a": "", "b": "NASA"}


@pytest.mark.parametrize(
    "predictions, dev",
    [
        *[(name, name) for name in ("question-id", "mrqa-id-and-qid", "spaced-answers")],
        *[(name, "base") for name in ("lower-case", "nbest", "metric-list")],
    ],
)
def test_perfect_predictions_score_100_and_are_placed(predictions, dev):
    questions = read_questions(INPUTS / f"{dev}.jsonl")[0]
    m, notes = evaluate.score_file(INPUTS / f"{predictions}-predictions.json", questions)
    assert m["exact_match"] == 100 and not notes and all(q.spans for q in questions)
    for row in m["by_sentence"].values():
        assert row["predicted_share"] == 100 * row["count"] / len(questions)


def test_made_up_ids_are_counted():
    assert read_questions(INPUTS / "no-ids.json")[1] == {"no_id": 3}


@pytest.mark.parametrize(
    "context, text, start, found",
    [
        ("often ten", "ten", 2, 2),  # it is where it was said to be
        ("often ten", "ten", 1, 6),
        ("often", "ten", 0, 2),
        ("The mill, the mill", "the mill", 1, 0),  # lower-cased text says nothing of case
        ("us and US", "US", 1, 7),
        ("北京和上海。上海", "上海", 2, 3),  # these have no spaces to tell words by
    ],
)
def test_where_an_answer_is_found(context, text, start, found):
    assert nearest(context, text, start) == (found, found + len(text))


def test_a_questions_other_columns_are_no_levels_of_the_file(tmp_path):
    row = ROW | {"data": "2020", "paragraphs": 3}
    assert read_questions(write_lines(tmp_path / "x", [row]))[0][0].spans == [(3, 5)]
