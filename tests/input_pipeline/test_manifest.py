import csv
import io
import json

import openpyxl
import pyarrow.parquet
import pytest
from helpers import contents, dataset_of, picture, save
from hypothesis import given, settings
from hypothesis import strategies as st

from rootleaf import UserError
from rootleaf.files import escape_cell, unescape_cell, write_csv

ROWS = [
    ("images/a1.png", "007", "train"),
    ("images/b 1.png", "NA", "train"),
    ("images/é.png", "crème, brûlée", "train"),
    ("images/a2.png", "007", "validation"),
    ("images/b2.png", "NA", "test"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("manifest")
    for i, (path, _, _) in enumerate(ROWS):
        save(root / path, picture(i))
    return root


def load(folder, text, encoding="utf-8", **overrides):
    (folder / "labels.csv").write_bytes(text.encode(encoding))
    return dataset_of(folder / "labels.csv", **overrides)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    header=st.sampled_from(
        [
            ("path", "label", "split"),
            ("File Name", "CLASS", "Set"),
            ("image_id", "Category ", "subset"),
            None,
        ]
    ),
    order=st.permutations(range(3)),
    rows=st.permutations(ROWS),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], [["My photos, May"]], [["Exported", "today"], []]]),
    index=st.booleans(),
    blank=st.booleans(),
    pad=st.sampled_from(["", " ", "\xa0"]),
    spell=st.sampled_from(
        [
            str,
            str.upper,
            lambda path: "./" + path,
            lambda path: path.replace("/", "\\"),
            lambda path: path.removeprefix("images/"),
        ]
    ),
)
def test_ordinary_ways_of_saving_give_the_same_data(
    folder,
    header,
    order,
    rows,
    delimiter,
    encoding,
    newline,
    quoting,
    title,
    index,
    blank,
    pad,
    spell,
):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    writer.writerows(title)
    table = [header] * bool(header) + [(spell(path), *rest) for path, *rest in rows]
    for number, row in enumerate(table):
        lead = ["" if row is header else number] * index
        writer.writerow(lead + [pad + row[i] + pad for i in order] + [""] * blank)
        writer.writerows([["", "", ""]] * blank)
    assert contents(load(folder, text.getvalue(), encoding)) == sorted(ROWS)


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\npath;label\nimages/a1.png;x\nimages/a2.png;y\nTotal: 2",
        "path,label\nimages/a1.png,x\0\nimages/a2.png,y",
        '"file" "species"\n"1" "a1" "x"\n"2" "a2" "y"',
        "id,image,choice\n7,/data/files/?d=images/a1.png,x\n8,/data/files/?d=images/a2.png,y",
        "id,breed\na1,x\na2,y",
        "path,label,label_name\nimages/a1.png,0,x\nimages/a2.png,1,y",
        "path,label,category,notes\nimages/a1.png,x,z,fine\nimages/a2.png,y,z",
        "Bild;Klasse\nimages/a1.png;x\nimages/a2.png;y",
        "path,label\nimages/a1.png,x\npath,label\nimages/a2.png,y\n./images/a2.png,y",
        "name,is_valid,labels\nimages/a1.png,False,x\nimages/a2.png,False,y",
        "id_code,level\na1,x\na2,y",
        "filename, x, y\nimages/a1.png, 1, 0\nimages/a2.png, 0, 1",
        "filename,Scene Category,tags\nimages/a1.png,x,day\nimages/a2.png,y,day",
        "images/a1.png x\nimages/a2.png y",
        "path,label\nC:\\photos\\images\\a1.png,x\n/home/me/images/a2.png,y",
        "id,file,label\na2,a1.png,x\na1,a2.png,y",
        "file,tree,x,y,w,h\nimages/a1.png,x,0,1,9,9\nimages/a2.png,y,1,0,9,9",
        "images/a1.png\tx\t0\t1\t9\t9\nimages/a2.png\ty\t1\t0\t9\t9",
        "# made by hand\nfile,subject\nimages/a1.png,x\nimages/a2.png,y",
        "path,label,dataset\nimages/a1.png,x,flickr\nimages/a2.png,y,own",
    ],
)
def test_other_usual_tables(folder, text, capsys):
    assert contents(load(folder, text)) == [
        ("images/a1.png", "x", "train"),
        ("images/a2.png", "y", "train"),
    ]
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("path,label\n", "a header and nothing else"),
        (
            "path,label\nimages/a1.png,x\nimages/a1.png,y",
            "line 3 labels images/a1.png 'y', but line 2",
        ),
        ("path,label,split\nimages/a1.png,x,trian", "line 2: the split is 'trian'"),
        ("path,label\nimages/a1.png,lime, key", "line 2 has 3 cells"),
        ('path,label\nimages/a1.png,"x\nimages/a2.png,y', "quote left open"),
        ("path,class,species\nimages/a1.png,x,p\nimages/a2.png,x,q", "could be class or species"),
        ("path,label,partition\nimages/a1.png,x,0", "the split is '0'"),
        ("before,after,label\nimages/a1.png,images/a2.png,x", "paths could be before or after"),
        ("file,weather,type\nimages/a1.png,x,p\nimages/a2.png,y,p", "could be weather or type"),
        ("file,cat,dog\nimages/a1.png,1,1", "this has cat and dog"),
        ("path,label,is_test\nimages/a1.png,x,?\nimages/a2.png,y,no", "'\\?' under is_test"),
        ("path,label,type\na1,x,train\na2,y,test\nb2,y,tset", "line 4: the split is 'tset'"),
        ("path,y,source\nimages/a1.png,0,x\nimages/a2.png,1,x", "could be y or source"),
        ('path,label\na1,x\na2,"[""x"", ""y""]"', "line 3: an image has one class"),
        ("path,label\na1,x\na2,y\nb2,x|y", "line 4: an image has one class"),
        ("path,label\na1,-1\na2,0\nb2,1\nb 1,2", "-1 could be a class"),
        ("path\nimages/a1.png\nimages/a2.png", "has no labels"),
        ("path,label\ngone.png,x", "Paths are relative to"),
    ],
)
def test_an_ambiguous_table_gets_a_message(folder, text, message):
    with pytest.raises(UserError, match=message):
        load(folder, text)


@pytest.mark.parametrize(
    ("header", "train", "test"),
    [
        ("label,type", "train", "test"),
        ("animal,category", "Training", "TEST"),
        ("label,is_test", "0", "1"),
        ("label,test", "", "1.0"),
        ("label,is_valid,is_test", "False,False", "False,True"),
        ("label,is_holdout", "F", "T"),
        ("label,is_test", "N", "Y"),
        ("label,is_training_image", "yes", "no"),
    ],
)
def test_splits_under_other_headers_are_kept(folder, header, train, test):
    rows = f"images/a1.png,x,{train}\nimages/a2.png,y,{train}\nimages/b2.png,y,{test}"
    assert contents(load(folder, f"path,{header}\n{rows}"))[2] == ("images/b2.png", "y", "test")


def test_missing_files_and_labels_are_skipped_by_line_and_never_replaced(folder):
    rows = "images/a1.png,x\nimages/a2.png,y\n\nb2.png,y\nimages/b2.png,"
    assert load(folder, f"path,label\n{rows}").skipped == [
        ("b2.png", "line 5: no such file"),
        ("images/b2.png", "line 6: no label"),
    ]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["red apple", "red\xa0apple", "Red  Apple", "lime"], ["lime", "red apple"]),
        (["0.0", "1.0", "1", "#N/A"], ["0", "1"]),
        (["1.1", "1.10", "07", "7"], ["07", "1.1", "1.10", "7"]),
        (["-1", "1", "-1", "1"], ["-1", "1"]),
        (["a", "A", "a", "A"], ["A", "a"]),
    ],
)
def test_spellings_of_one_label_are_one_class(folder, labels, classes):
    rows = "".join(f"{row[0]},{label},train\n" for row, label in zip(ROWS, labels, strict=False))
    dataset = load(folder, f"path,label,split\n{rows}Total,4,")
    assert dataset.classes == classes
    assert len(dataset.skipped) == labels.count("#N/A")


@pytest.mark.parametrize(
    "text",
    [
        '"","file","species"\n"1","a1","x"\n"2","a2","NA"\n"3","b2",NA',
        "path,label\na1,x\na2,NA\nb2,NaN",
        "path,label\na1,0\na2,1\nb2,NA",
        "file,Unlabeled,p,q\na1,0,1,0\na2,0,0,1\nb2,1,0,0",
    ],
)
def test_a_missing_value_is_no_class(folder, text):
    dataset = load(folder, text)
    assert (len(dataset.classes), dataset.skipped) == (2, [("images/b2.png", "line 4: no label")])


@pytest.mark.parametrize("label", ["-1", "", "?", "unknown"])
def test_withheld_test_labels_are_left_out(folder, label):
    dataset = load(folder, f"path,label,split\na1,0,train\na2,1,train\nb2,{label},test")
    assert (dataset.classes, len(dataset.samples), dataset.unlabelled) == (["0", "1"], 2, 1)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("дуб", "cp1251"), ("żółw", "cp1250"), ("狗", "gbk"), ("ねこ", "cp932"), ("thé", "mac-roman")],
)
def test_names_that_windows_1252_would_garble_are_refused(folder, name, encoding):
    with pytest.raises(UserError, match="Save it as UTF-8"):
        load(folder, f"path,label\na1,x\na2,{name}", encoding)
    assert load(folder, f"path,label,note\na1,x,\na2,y,{name}", encoding).classes == ["x", "y"]


@pytest.mark.parametrize("name", ["Größe", "maçã", "pääsky", "Œillet", "créée", "é", "5 €"])
def test_western_names_survive_windows_1252(folder, name):
    assert name in load(folder, f"path,label\na1,x\na2,{name}", "cp1252").classes


def test_the_config_names_columns_by_title_or_number(folder):
    text = "thumb,Bild,class,kind,set\nb2.png,a1.png,z,x,1\nb2.png,a2.png,z,y,2"
    dataset = load(folder, text, columns={"path": "bild", "label": "4", "split": "none"})
    assert [row[:2] for row in contents(dataset)] == [
        ("images/a1.png", "x"),
        ("images/a2.png", "y"),
    ]
    with pytest.raises(UserError, match=r"columns\.label is 'sort', but .* has thumb, Bild"):
        load(folder, text, columns={"label": "sort"})


@pytest.mark.parametrize("suffix", [".xlsx", ".jsonl", ".json", ".parquet"])
def test_other_formats_give_the_same_data(folder, suffix):
    path, header = folder / f"labels{suffix}", ("path", "label", "split")
    records = [dict(zip(header, row, strict=True)) for row in ROWS]
    if suffix == ".xlsx":
        book = openpyxl.Workbook()
        book.active.append(["Read me first"])
        sheet = book.create_sheet()
        for row in header, *ROWS:
            sheet.append(row)
        book.save(path)
    elif suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        lines = map(json.dumps, records if suffix == ".jsonl" else [records])
        path.write_text("\n".join(lines))
    assert contents(dataset_of(path)) == sorted(ROWS)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UserError, match="Cannot read"):
        dataset_of(path)


def test_a_group_column_gives_two_levels(folder):
    text = "path,group,class\nimages/a1.png,g,x\nimages/a2.png,h,x"
    assert load(folder, text, levels=2).classes == ["g/x", "h/x"]


@settings(derandomize=True)
@given(st.text("'=+-@\t\r a1"))
def test_escaping_disarms_formulas_and_can_be_undone(text):
    assert unescape_cell(escape_cell(text)) == text
    assert not escape_cell(text).lstrip(" ").startswith(tuple("=+-@"))


def test_our_own_csv_reads_back(folder):
    write_csv(
        folder / "ours.csv", ["path", "label"], [["images/a1.png", "=1+1"], ["images/a2.png", "-x"]]
    )
    assert "'=1+1" in (folder / "ours.csv").read_text()
    assert dataset_of(folder / "ours.csv").classes == ["-x", "=1+1"]
