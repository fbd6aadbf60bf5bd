"""The prompt reader, the graders and the built-in sets."""

import pytest

from plancha import PlanchaError
from plancha.evals.generated import built_in, word_problems
from plancha.evals.graders import GRADERS
from plancha.evals.prompts import Prompt, digest, read_prompts

CLEAN = [Prompt("Sum 1, 2; é\nnow", "3", grader="number"), Prompt('Say "hi"', "hi", grader="exact")]
SCHEMA = '{"type": "object", "required": ["a"]}'


def read(folder, content, name="prompts.csv", encoding="utf-8"):
    (folder / name).write_bytes(content.encode(encoding))
    return read_prompts(folder / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "content",
    [
        'prompt,answer\n"Sum 1, 2; é\nnow",3\n"Say ""hi""",hi\n',
        'My prompts;\n;\n PROMPT ;Answer\n"Sum 1, 2; é\nnow";3\n;\n\n"Say ""hi""";hi\n;\n',
        'Prompt\n\nanswer\tnotes\tquestion\n3\t\t"Sum 1, 2; é\nnow"\nhi\tx\tSay "hi"',
        '{"Prompt": "Sum 1, 2; é\\nnow", "answer": 3}\n\n'
        '{"prompt": "Say \\"hi\\"", "answer": "hi"}',
    ],
)
def test_files_read_alike_however_they_were_saved(tmp_path, content, newline, encoding):
    assert read(tmp_path, content.replace("\n", newline), encoding=encoding) == CLEAN


@pytest.mark.parametrize(("name", "head"), [("a.TXT", ""), ("a.csv", "prompt\n")])
def test_a_lone_column_keeps_its_commas(tmp_path, name, head):
    assert read(tmp_path, f"{head}a, b\r\n\r\nc\r\n", name) == [Prompt("a, b"), Prompt("c")]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("text,label\na,b\n", "no header with any of these: prompt"),
        ("input,answer\na,b\n", "line 2 has no prompt"),
        ("prompt,answer\n", "no prompts"),
        ("prompt,answer,grader\na,b,number\n", "line 2: the answer 'b' is not a number"),
        ("prompt,answer,grader\na,(,regex\n", "not valid for regex"),
        ("prompt,answer,grader\na,[],json\n", "not valid for json"),
        ("prompt,answer,grader\na,,exact\n", "needs an answer"),
        ("prompt,grader\na,bleu\n", "not 'bleu'"),
        ("prompt,max_tokens\na,0\n", "max_tokens must be"),
        ("prompt,max_tokens\na,64.5\n", "line 2: max_tokens must be a whole number, not '64.5'"),
        ("prompt,max_tokens\na,64.000\n", "line 2: max_tokens '64.000' could be 64 or 64000"),
        ("prompt;answer\na;1,125\n", "line 2: .* could be 1.125 or 1125; write 1.1250 or 1125"),
        ("prompt;answer\na;1.200\n", "line 2: the answer '1.200' could be 1.2 or 1200"),
        ("prompt\tanswer\na\t0,5\nb\t1,125\n", "line 3: the answer '1,125' could be"),
        ("prompt,answer\na,1.23457E+11\n", "line 2: .* rounded by a spreadsheet"),
        ("prompt,answer,\na,0,125\n", "line 2: '0,125' runs into a column with no name"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, complaint):
    with pytest.raises(PlanchaError, match=complaint):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("grader", "answer", "right", "wrong"),
    [
        ("number", "1200", "From 3, it is $1,200.00.", "1200, less 3"),
        ("number", "So\n#### -4", "3-7 = \N{MINUS SIGN}4", "8-4"),
        ("number", "1,5", "1.5", "15"),
        ("exact", "New York", '"new  york".', "York"),
        ("exact", "C++", "c++", "C"),
        ("f1", "the Eiffel Tower", "Eiffel's tower", "a tower in the city of Paris"),
        ("regex", r"^\d+$", "12", "12a"),
        ("json", SCHEMA, 'Here:\n```json\n{"a": 1}\n```', '{"b": 1}'),
        ("json", SCHEMA, '{"a": 1}', '{"a": 1'),
    ],
)
def test_graders_tell_right_from_wrong(grader, answer, right, wrong):
    assert [GRADERS[grader](reply, answer) for reply in (right, wrong, "")] == [True, False, False]


@pytest.mark.parametrize(
    ("content", "right", "wrong"),
    [
        ('prompt,answer\na,"0,125"', ["0.125", "It is 0,125.", ".125"], ["125"]),
        ('prompt,answer\na,"1,200"', ["1200", r"\boxed{1{,}200}", "1.2e3"], ["1.2", "200"]),
        ("prompt;answer\na;1.234,5", ["1234.5", "1,234.50", "1.234,5"], ["1.2345"]),
        ("prompt;answer\na;1,1250", ["1.125", "1,125"], ["1125"]),
        ("prompt;answer\na;3.142\nb;0.5", ["3.142"], ["3142"]),
        ("prompt,answer\na,1 200", ["1200", "So 1 200.", "1\N{THIN SPACE}200"], ["200"]),
        ('prompt,answer\na,"12,34,567"', ["1234567", "1'234'567"], ["567"]),
        ("prompt,answer\na,-$5", ["It is -$5.", "-5"], ["$5"]),
        ("prompt,answer\na,12.5%", ["It is 12.5 %", "12.5", "0.125"], ["0.125%", "125%"]),
        ("prompt,answer\na,3", ["1,2,3", "version 1.2.3", "Done...3"], ["2,3", "3e2"]),
        ("prompt,answer\na,1E-05", ["0.00001", r"1 \times 10^{-5}", "1 · 10⁻⁵"], ["-5", "5"]),
        ('{"prompt": "a", "answer": 0.00001}', ["It is 0.00001", "1e-5"], ["0.0001"]),
        ('{"prompt": "a", "answer": 1e21}', [str(10**21)], ["21"]),
        ('{"prompt": "a", "answer": 9007199254740993.0}', [str(2**53 + 1)], [str(2**53)]),
        (f"prompt,answer\na,{3**300}", [str(3**300)], [str(3**300 + 1), str(3**300)[-45:]]),
    ],
)
def test_a_number_is_graded_by_its_value(tmp_path, content, right, wrong):
    prompt = read(tmp_path, content)[0]
    assert prompt.grader == "number"
    assert [reply for reply in right + wrong if GRADERS["number"](reply, prompt.answer)] == right


@pytest.mark.parametrize("length", ["1200.0", "1200,00", "1.2E+03", "1.200", "1,200", " 1 200"])
def test_a_whole_number_of_tokens_may_be_written_in_any_way(tmp_path, length):
    assert read(tmp_path, f"prompt;max_tokens\na;{length}")[0].max_tokens == 1200


def test_what_pandas_writes_for_a_column_with_gaps_is_read(tmp_path):
    content = (
        '{"prompt": "a", "max_tokens": 64.0, "answer": NaN}\n{"prompt": "b", "max_tokens": NaN}'
    )
    assert read(tmp_path, content) == [Prompt("a", max_tokens=64), Prompt("b")]


def test_leading_zeros_and_a_row_of_totals_are_remarked_on(tmp_path, caplog):
    content = "prompt,answer,grader\na,007,\nprompt,answer,grader\nb,007,exact\nTotal,14,\n"
    assert [(each.answer, each.grader) for each in read(tmp_path, content)] == [
        ("007", "number"),
        ("007", "exact"),
    ]
    assert "line 2: the answer '007' is graded as a number" in caplog.text
    assert "line 5 is a row of totals" in caplog.text and "more like it" not in caplog.text


def test_a_schema_fetches_nothing():
    with pytest.raises(PlanchaError, match="refers outside"):
        GRADERS["json"]("1", '{"$ref": "http://127.0.0.1:9/schema"}')


def test_the_built_in_sets_never_change():
    sets = built_in("quick"), built_in("full")
    assert [len(set(each)) for each in sets] == [400, 1600]
    assert [digest(each)[:12] for each in sets] == ["bd8aa7a7808e", "6e62696f592e"]
    assert not {*word_problems(300, held_out=True)} & {*word_problems(900, held_out=False)}
