"""CSV and TSV files, as spreadsheets save them, give the rows of a clean file or an error that names the cause."""

import csv
import io
import random
import re
import zipfile

import pytest

from statemachine import Invalid, TooLarge
from statemachine.client.jobspec import csv_table
from statemachine.client.jobspec.columns import Mentions

CLEAN = "learning_rate,seed,note\n1e-3,007,first run\n0.5,2,naïve\n"
ROWS = [("1e-3", "007", "first run"), ("0.5", "2", "naïve")]
FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "a byte-order mark": CLEAN.encode("utf-8-sig"),
    "Unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line break": CLEAN.rstrip(),
    "everything quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "a space after each comma": CLEAN.replace(",", ", "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "spaces and letter case in the header": CLEAN.replace("learning_rate,seed,note", " Learning  Rate ,SEED,Note "),
    "a line break in the header": CLEAN.replace("learning_rate", '"Learning\nrate"'),
    "a title": "Sweep\n" + CLEAN,
    "a padded title": "The March sweep,,\n,,\n" + CLEAN,
    "a quoted title": '"Sweep, March",,\n' + CLEAN,
    "a title with a comma above semicolons": "Sweep, March\n" + CLEAN.replace(",", ";"),
    "several lines of title": "The March sweep\nExported on Monday\n\n" + CLEAN.replace(",", "\t"),
    "a comment": "# rate, seed and note\n" + CLEAN,
    "a Markdown fence": f"```csv\n{CLEAN}```\n",
    "a sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "a sep line with another separator": "\ufeffsep=|\r\n" + CLEAN.replace(",", "|"),
    "trailing empty columns": CLEAN.replace("\n", ",,\n"),
    "a leading empty column": re.sub(r"(?m)^(?=.)", ",", CLEAN),
    "pandas' row numbers": ",learning_rate,seed,note\n0,1e-3,007,first run\n1,0.5,2,naïve\n",
}


def read(content, *command, on_suspect="refuse"):
    file = io.BytesIO(content if isinstance(content, bytes) else content.encode())
    file.name = "runs.csv"
    return csv_table.read(file, Mentions(command), on_suspect)


@pytest.mark.parametrize("command", ["train", "{seed}", "$RAFTCTL_PARAM_LEARNING_RATE"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_file_gives_the_rows_of_a_clean_one(form, command):
    assert read(FORMS[form], command) == (["learning_rate", "seed", "note"], ROWS)


@pytest.mark.parametrize(
    ("content", "command", "rows"),
    [
        ("lr;wd\n0,5;0,1\n1,25;2\n", "", [("0,5", "0,1"), ("1,25", "2")]),
        ("lr\twd\n0,5\t0,1\n", "", [("0,5", "0,1")]),
        ('lr,wd\n"0,5","a;b"\n', "", [("0,5", "a;b")]),
        ('a,b\r\n"one\r\n\r\ntwo","say ""hi"""\r\n', "{a}", [("one\n\ntwo", 'say "hi"')]),
        ("a,b\n x ,\n,y\n", "{a}", [(" x ", ""), ("", "y")]),
        ("size, mm;seed\n1,5;2\n", "{seed}", [("1,5", "2")]),
        ("file\na.txt\n\nb c.txt\n", "", [("a.txt",), ("b c.txt",)]),
        ("lr\n0,5\n0,25\n", "{lr}", [("0,5",), ("0,25",)]),
        ("name\nSmith, J; Doe, J\n", "{name}", [("Smith, J; Doe, J",)]),
        ('name\n"Smith, J"\n', "{name}", [("Smith, J",)]),
        ("My files\n\nfile\na\nb\n", "{file}", [("a",), ("b",)]),
        ("Exported,Monday\n\nname,mode\nann,fast\n", "{name}", [("ann", "fast")]),
        ("site,2023\nnorth,1\n", "{site}", [("north", "1")]),
        ("name,size\nann,\nbob,3\n", "", [("ann", ""), ("bob", "3")]),
        ("name,size\nann,1\nbob,n/a\neve,3\n", "", [("ann", "1"), ("bob", "n/a"), ("eve", "3")]),
        ("lr,seed\n", "{lr}", []),
    ],
)
def test_values_stay_as_typed(content, command, rows):
    assert read(content, command).rows == rows


@pytest.mark.parametrize(
    ("content", "command", "line", "words"),
    [
        ("lr,seed,LR \n1,2,3\n", "", 1, "two columns are called 'lr'"),
        ("Title\n\nlearning rate,learning_rate\n1,2\n", "", 3, "two columns"),
        ("c++,c#\n1,2\n", "", 1, "RAFTCTL_PARAM_C"),
        ("lr,seed\n1,2\n\n3\n", "", 4, "1 value, and the header has 2"),
        ('lr,seed\n"a\nb",2\n0,5,3\n', "{lr}", 4, "3 values, and the header has 2"),
        ("lr,seed\n" + "1,2\n" * 100 + "1;2\n", "", 102, "1 value"),
        ("lr,note\n1,\n0,5,\n", "", 3, "3 values"),
        ("lr,,seed\n1,x,2\n", "", 2, "column 2, which has no name"),
        ('lr,seed\n1,2\n"3,4\n5,6\n', "", 3, "quotes"),
        ("lr,seed\n1,2\nlr,seed\n3,4\n", "", 3, "repeats the header"),
        ("0.1,1\n0.2,2\n", "{lr}", 1, "does not look like a header"),
        ("0,1\n0,2\n", "{0}", 1, "does not look like a header"),
        ("a.txt\nb.txt\n", "{file}", 1, "does not look like a header"),
        ("paris\nrome\noslo\n", "", 1, "header or a row of values"),
        ("ann,fast\nbob,slow\n", "{name}", 1, "header or a row of values"),
        ("ann,fast\nbob,3\neve,slow\nida,idle\n", "", 1, "header or a row of values"),
        ("ann,fast\nbob,fast\n", "", 1, "does not look like a header"),
        pytest.param("a," * 50_000 + "\n" + "b," * 50_000, "", 1, "the limit is 256", id="wide"),
        ("lr,seed\n", "", 1, "only this row"),
        ("\n \n", "", 1, "empty"),
        ("a,b;c\n1,2;3\n", "", 1, "commas or by semicolons"),
        ("lr\n0,5\n0,25\n", "", 1, "title"),
        ("Full name\nSmith,John\nDoe,Jane\n", "", 1, "title"),
        ("My files\n\nfile\na\nb\n", "", 1, "title"),
        ("Sweep\nlr\n0.1\n0.2\n", "", 1, "title"),
        ("Sweep,March 2024\nlr,seed\n0.1,1\n", "", 1, "title"),
        ("metric,k\nloss,3\nacc,4\n", "{loss}", 1, "title"),
        ("name\nJos\xe9\n".encode("cp1252"), "", 2, "UTF-8"),
    ],
)
def test_a_faulty_or_ambiguous_file_is_refused_with_its_line_and_the_cause(content, command, line, words):
    with pytest.raises(Invalid, match=f"^runs.csv, line {line}: .*{re.escape(words)}"):
        read(content, command)


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ("a\nx.txt\nTotal\n", [3]),
        ("a\n1\n2\n\nTOTAL: 3\n", [5]),
        ("a\nx\ny\n(2 rows)\n", [4]),
        ("a,b\nx,1\ny,2\nGrand Total,99\n", [4]),
        ("a;b\nx;1.000,5\ny;2\nSumme;1.002,5\n", [4]),
        ("a,b\nx,1\ny,2\nSum,3\nAverage,1.5\n", [4, 5]),
        ("a,b\nx,$1\ny,$2\n,$3\n", [4]),
        ("a,b\nTotal,3\nx,1\ny,2\n", [2]),
        ("a,b,c\nx,1,kg\ny,2,kg\nTotal,3,kg\n", [4]),
        ("a,b\nn,1\nn,2\nn Total,3\ns,4\ns,5\ns Total,9\nGrand Total,12\n", [4, 7, 8]),
        ("a,b,c\nx,1,2\ny,3,4\nmean,2,\nmean,,3\n", [4, 5]),
        ("a,b\nmean,1\nmean,2\ncls,3\nTotal,6\n", [5]),
        ("a,b\nmean,1\nmax,2\nmean,3\nmax,4\nTotal,\n", [6]),
        ("a,b\nmean,0\nmean,1\nmean,2\nsum,3\n", [5]),
        ("a,b\ncls,1\ncls,2\nmean,3\nmean,4\nSum,10\n", [6]),
        ("a,b\ncls,1\nmean,2\ncls,3\nmean,4\nSum,10\n", [6]),
        ("a,b\ncls,1\nmean,2\ncls,3\nmean,4\n,10\n", [6]),
        ("a,b\nx,5\nDaily total,5\ny,1\nz,2\nDaily total,3\n", [3, 6]),
        ("a,b\nmean,1\nmean,2\nSubtotal,3\ncls,3\ncls,4\nSubtotal,7\n", [4, 7]),
        ("a,b\ncls,1\nmean,2\nA total,3\ncls,3\nmean,4\nB total,7\n", [4, 7]),
        ("a,b\nShell,10\nTotal,20\nBP,30\nTotal,60\n", [5]),
        ("a,b\nmean,1\ncls,2\nlast,3\nTotal,6\nmean,2\ncls,3\nlast,4\nTotal,9\n", [5, 9]),
        ("a,b\nx,5\ny,0\nSum,5\n", [4]),
        ("a,b\nx,5\ny,0\nz,0\n,5\n", [5]),
        ("a,b\nkg,m/s²\n1,2\n", [2]),
        ("a\n(furlongs)\n1\n2\n", [2]),
        ("a,b\n,widgets\nx,1\ny,2\n", [2]),
        ("a,b\n,-\nx,1\n", [2]),
        ("a\n----\nx\n", [2]),
        ("a,b\nstring,float\nx,1\ny,2\n", [2]),
        ("a,b\n-,[1/s]\nx,1\ny,2\nTotal,\n", [2, 5]),
    ],
)
def test_a_row_of_units_or_totals_is_refused_until_the_user_says_what_it_is(content, lines):
    with pytest.raises(Invalid, match=f"(?s)^runs.csv, line {lines[0]}: .*--suspect-rows skip"):
        read(content, "{a}")

    clean = "".join(line for number, line in enumerate(content.splitlines(True), 1) if number not in lines)
    assert read(content, "{a}", on_suspect="skip") == read(clean, "{a}")
    assert len(read(content, "{a}", on_suspect="run").rows) == len(read(clean, "{a}").rows) + len(lines)


@pytest.mark.parametrize(
    "content",
    [
        "a\nmin\nmax\ntotal\n",
        "a,b\nmin,1\nmax,2\nsum,3\n",
        "a,b\ncls,1\nlast,1\nmean,1\n",
        "a,b\ncls,1\nlast,3\nmax,2\n",
        "a,b\ncls,1\nlast,2\nmax,3\n",
        "a\nShell\nTotal\nBP\n",
        "a,b,c\nShell,oil,5\nBP,oil,7\nTotal,oil,4\n",
        "a,b\nAlien,1979\nHeat,1995\nTotal Recall,1990\n",
        "a\nx.csv\ntotal.csv\n",
        "a,b\nNone,auto\n3,0.1\n5,0.2\n",
        "a,b,c\nbase,full,cosine\nx,32,0.1\ny,64,0.2\n",
        "a,b\nx,\ny,1\nz,2\n",
        "a,b\n10k,1M\n100,200\n",
        "a,b\ns,1\nm,2\nl,3\n",
        "a,b\nx,1\ny,2\n,4\n",
        "a\nTotal\n",
        "a,b,c\nmean,1,baseline\nmean,2,\nmax,1,\nmax,2,\n",
        "a,b\nBP,5\nEni,7\nTotal Energies,4\nBP,1\nEni,2\nTotal Energies,3\nBP,6\nEni,9\n",
        "a,b\ncls,1\ncls,2\ncls,3\nmean,1\nmean,2\nmean,3\n",
        "a,b\nnone,1\nnone,2\nnone,3\nsum,3\nsum,6\n",
        "a,b\nnone,0\nsum,0\nnone,1\nsum,1\n",
        "a,b\nnone,1\nsum,1\nnone,2\nsum,2\nnone,3\nsum,6\n",
        "a,b\nmin,1\nmin,2\nmax,1\nmax,2\ntotal,1\ntotal,2\n",
        "a,b\nmin,1\nmax,1\ntotal,1\nmin,2\nmax,2\ntotal,2\n",
    ],
)
def test_a_row_that_only_resembles_units_or_totals_is_a_slot(content):
    assert len(read(content, "{a}").rows) == content.count("\n") - 1


def test_a_workbook_is_refused_with_advice():
    with zipfile.ZipFile(workbook := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")

    with pytest.raises(Invalid, match="Save the sheet as CSV"):
        read(workbook.getvalue())


def test_too_many_rows_are_refused(monkeypatch):
    monkeypatch.setattr(csv_table, "MAX_SLOTS", 2)

    assert len(read("n\n1\n2\n").rows) == 2
    with pytest.raises(TooLarge, match=r"runs\.csv"):
        read("n\n1\n2\n3\n")


def test_whatever_a_spreadsheet_writes_is_read_back_or_refused():
    pieces = ["a", "b c", "0,5", "007", ";", ",", "\t", '"', "\n", " ", "é", "{x}", "x.txt", ""]
    refused = 0
    for seed in range(600):
        chance = random.Random(seed)
        names = ["lr", "seed", "note"][: chance.randint(1, 3)]
        rows = [tuple("".join(chance.choices(pieces, k=2)) for _ in names) for _ in range(chance.randint(1, 4))]
        rows = [row for row in rows if "".join(row).strip()] or [("1",) * len(names)]
        title = [["The March sweep", *[""] * (len(names) - 1)], []][: chance.randint(0, 2)]
        quoting = csv.QUOTE_ALL if len(names) == 1 else chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(text := io.StringIO(), delimiter=chance.choice(",;\t"), quoting=quoting).writerows(
            [*title, names, *rows]
        )
        command = chance.choice(["{lr}", "train"])
        try:
            assert read(text.getvalue(), command) == (names, rows), seed
        except Invalid:
            refused += command == "{lr}"

    assert refused < 30


def test_no_text_makes_the_reader_crash():
    pieces = [*',,;\t\n\n\r""  ', "a", "b", "1", "sep=", "# ", "\ufeff", "é", "\u0301", "\x85", "x.y", "\0"]
    for seed in range(2000):
        chance = random.Random(seed)
        try:
            table = read("".join(chance.choices(pieces, k=chance.randint(0, 16))), chance.choice(["{a}", ""]))
        except Invalid as error:
            assert str(error).startswith("runs.csv, line "), seed
        else:
            assert table.names and all(len(row) == len(table.names) for row in table.rows), seed
