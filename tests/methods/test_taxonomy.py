import csv

import numpy as np
import pytest
from helpers import cli, dataset_of, write_cifar, write_photos
from hypothesis import given, settings
from hypothesis import strategies as st

from rootleaf import UserError
from rootleaf.input_pipeline.groups import Taxonomy, read_groups
from rootleaf.methods.hierarchy.tree import DEEPEST_LEVEL, Tree, _first_fit

IS_A = "life animal\nlife plant\nanimal cat\nanimal dog\nanimal hen\nplant oak\nplant ash\n"
CLASSES = "cat\ndog\nhen\noak\nash\n"
GROUPS = {"cat": "animal", "dog": "animal", "hen": "animal", "oak": "plant", "ash": "plant"}


@st.composite
def graphs(draw):
    """Acyclic, with several parents, several roots, and classes inside or outside the graph."""
    nodes = st.integers(0, 40)
    pairs = draw(st.lists(st.tuples(nodes, nodes), max_size=80))
    edges = [(f"n{min(pair)}", f"n{max(pair)}") for pair in pairs if pair[0] != pair[1]]
    return edges, [f"n{i}" for i in draw(st.sets(nodes, min_size=1))]


@settings(derandomize=True, deadline=None)
@given(graphs(), st.integers(1, 12), st.booleans(), st.randoms())
def test_groups_partition_the_classes_in_any_order_of_edges(graph, largest, deepest, random):
    edges, classes = graph
    groups = Tree(edges, classes, deepest).groups(largest)
    assert sorted(name for group in groups for name in group) == sorted(classes)
    assert all(1 <= len(group) <= largest for group in groups)
    edges, classes = random.sample(edges, len(edges)), random.sample(classes, len(classes))
    assert Tree(edges, classes, deepest).groups(largest) == groups


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=30))
def test_packing_is_first_fit_decreasing(sizes):
    pieces = [[f"{i:02}.{j}" for j in range(size)] for i, size in enumerate(sizes)]
    bins = []
    for piece in sorted(pieces, key=lambda piece: (-len(piece), piece[0])):
        fitting = [members for members in bins if len(members) + len(piece) <= 9]
        fitting[0].extend(piece) if fitting else bins.append([*piece])
    assert _first_fit(pieces, 9) == bins


def test_the_largest_parent_wins_unless_the_deepest_is_asked_for():
    heifer, cow, young = "n02403740", "n02403454", "n01321854"
    edges = [(young, heifer), (cow, heifer), ("n00015388", young)]
    assert Tree(edges, [heifer]).ancestors(heifer) == [cow]
    assert Tree(edges, [heifer], deepest_parent=True).ancestors(heifer) == ["n00015388", young]
    assert Tree([("9", "1"), ("10", "1")], ["1"]).ancestors("1") == ["10"]


def test_a_tree_past_the_depth_limit_is_refused():
    chain = [(str(i), str(i + 1)) for i in range(5000)]
    assert len(Tree(chain, [str(DEEPEST_LEVEL - 1)]).groups(2)) == 1
    with pytest.raises(UserError, match="5,001 levels deep"):
        Tree(chain, ["5000"])


@pytest.fixture
def taxonomy(tmp_path):
    def run(is_a=IS_A, classes=CLASSES, *flags, encoding="utf-8"):
        (tmp_path / "is_a.txt").write_text(is_a, encoding, newline="")
        (tmp_path / "classes.txt").write_text(classes, encoding, newline="")
        output = tmp_path / "groups.csv"
        files = "--is_a", tmp_path / "is_a.txt", "--classes", tmp_path / "classes.txt"
        if cli("taxonomy", *files, "--max_group=3", "--output", output, *flags):
            return None
        return {entry.names[0]: entry.group for entry in read_groups(output).entries}

    return run


@pytest.mark.parametrize(
    ("is_a", "classes", "encoding"),
    [
        (IS_A, CLASSES, "utf-8"),
        (IS_A.replace("life animal", "Life animal"), "cat, dog, hen, oak, ash", "utf-8"),
        (IS_A, "group,class\n" + "".join(f"{g},{c}\n" for c, g in GROUPS.items()), "utf-8"),
        (IS_A, "".join(f"{g}\t{c}\n" for c, g in GROUPS.items()), "utf-8"),
        (IS_A.replace("\n", "\r\n\r\n"), CLASSES.replace("\n", " \r\n"), "utf-16"),
        ("# made by hand\n" + IS_A.replace(" ", "\t"), "Class\n" + CLASSES + "cat\n", "utf-8-sig"),
        (
            "Parent;Child\n;life\n" + IS_A.replace(" ", " ; "),
            CLASSES.replace("\n", ",9\n"),
            "ascii",
        ),
        (
            "id,parent_id\n"
            + "".join(f"{e.split()[1]},{e.split()[0]}\n" for e in IS_A.splitlines()),
            ",label\n" + "".join(f'{i},"{name}"\n' for i, name in enumerate(CLASSES.split())),
            "utf-8",
        ),
    ],
)
def test_files_as_people_save_them(taxonomy, is_a, classes, encoding):
    assert taxonomy(is_a, classes, encoding=encoding) == GROUPS


@pytest.mark.parametrize(
    ("is_a", "classes", "message"),
    [
        (IS_A + "cat life\n", CLASSES, "cycle: animal > cat > life > animal"),
        (IS_A + "oak oak\n", CLASSES, "cycle: oak > oak"),
        (IS_A + "plant holm oak\n", CLASSES, "line 8 has 3 cells"),
        (IS_A.replace(" ", "\t") + "plant elm\n", CLASSES, "line 8 has 'plant elm' in one cell"),
        (IS_A, "n1\nn2\n", "must use the same IDs"),
        ("cat animal\ndog animal\noak plant\n", CLASSES, "child first"),
        ("", CLASSES, "is empty"),
        (CLASSES, CLASSES, "no two columns"),
    ],
)
def test_mistakes_are_named(taxonomy, capsys, is_a, classes, message):
    assert taxonomy(is_a, classes) is None
    assert message in capsys.readouterr().err


def test_a_class_with_no_edge_gets_a_warning_and_a_group(taxonomy, capsys):
    groups = taxonomy(IS_A, CLASSES + "=sun\n")
    assert groups["=sun"] == groups["oak"] != groups["cat"]
    assert "no pair for =sun" in capsys.readouterr().err


@pytest.mark.parametrize("classes", ["hen\nturkey\nTurkey\nPeru\n", "hen\nturkey\nPeru\n"])
def test_classes_that_differ_only_in_case_stay_apart(taxonomy, classes):
    is_a = "bird hen\nbird turkey\nland Turkey\nland Peru\nall bird\nall land\n"
    groups = taxonomy(is_a, classes, "--max_group=2")
    assert groups.keys() == set(classes.split())
    assert groups["turkey"] == groups["hen"] != groups["Peru"] == groups.get("Turkey", "Peru")


def test_one_letters_group_does_not_serve_its_capital(tmp_path):
    (tmp_path / "g.csv").write_text("class,group\na,small\nb,small\n")
    with pytest.raises(UserError, match="no group for A"):
        read_groups(tmp_path / "g.csv").taxonomy(["A", "a", "b"])


def test_a_class_may_be_called_like_a_header(taxonomy):
    assert taxonomy("part leaf\npart root\n", "leaf\nroot\n").keys() == {"leaf", "root"}


def test_a_category_table_from_pandas(taxonomy):
    table = "name,id,parent_id\nall,1,\na,2,1.0\nb,3,1.0\nc,4,2.0\nd,5,2.0\ne,6,3.0\nf,7,3.0\n"
    assert taxonomy(table, ",id\n0,4\n1,5\n2,6\n3,7\n") == {"4": "2", "5": "2", "6": "3", "7": "3"}


def test_a_class_with_no_edge_keeps_its_column(taxonomy):
    assert taxonomy(IS_A, "class,kind\ncat,animal\nfox,animal\n").keys() == {"cat", "fox"}


def test_the_tree_is_drawn_to_a_depth_with_names(taxonomy, tmp_path, capsys):
    (tmp_path / "names.txt").write_text("animal\tbeast, creature\nplant\tbeast\n")
    groups = taxonomy(IS_A, CLASSES, "--depth=1", "--names", tmp_path / "names.txt")
    drawing = "life (5)\n  beast [animal] (3)\n  beast [plant] (2)\n\n"
    assert capsys.readouterr().out.startswith(drawing)
    assert {groups["cat"], groups["oak"]} == {"beast 1", "beast 2"}


def test_an_edited_table_is_never_written_over(taxonomy, tmp_path, capsys):
    assert taxonomy() == taxonomy() == GROUPS
    path = tmp_path / "groups.csv"
    path.write_text(edited := path.read_text().replace("hen,animal", "hen,bird"))
    assert taxonomy() is None
    assert "your edits" in capsys.readouterr().err
    assert path.read_text() == edited


@pytest.mark.parametrize(
    "text",
    [
        "class,group\n007,a\nBig cat,a\n=1,b\n",
        "007,a\nBig cat,a\n=1,b\nunused,c\n",
        "My groups\n\n;Group;Class;Notes\n0; a ;7;\n1;a;big  CAT;fierce\n;;;\n2;b;'=1;\n",
        "id,name,category\n1,007,a\n2,Big cat,a\n3,=1,b\n",
        "class,family,species\nx,a,007\nx,a,Big cat\nx,b,=1\n",
        "Species\tFamily\n007\ta\nBig cat\ta\n=1\tb\n007\ta\n",
    ],
)
def test_a_groups_file_as_people_edit_it(tmp_path, text):
    (tmp_path / "g.csv").write_text(text)
    taxonomy = read_groups(tmp_path / "g.csv").taxonomy(["007", "=1", "Big cat"])
    assert taxonomy.group_names == ["a", "b", "a"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("class,group\ncat,a\ndog,b\ncat,b\n", "line 4 puts cat in 'b', but line 2"),
        ("class,group\ncat,a\ndog,\n", "no group for dog"),
        ("class,group\ncat,a\ndgo,b\n", "Is it 'dgo'?"),
        ("class,group\ncat,a\ndog,b, c\n", "line 3 has 3 cells"),
        ('class,group\ncat,"a\ndog,b\n', "quote left open"),
        ("class,group\n", "header and nothing else"),
    ],
)
def test_a_bad_groups_file(tmp_path, text, message):
    (tmp_path / "g.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_groups(tmp_path / "g.csv").taxonomy(["cat", "dog"])


def test_groups_come_from_folders_a_manifest_or_a_file(tmp_path):
    colours = dict.fromkeys(("bird/crane", "bird/hen", "tool/crane"), (99, 99, 99))
    root = write_photos(tmp_path / "photos", {"train": 2}, colours)
    with (tmp_path / "list.csv").open("w", newline="") as file:
        rows = [(p.relative_to(tmp_path), *p.parts[-3:-1]) for p in root.rglob("*.png")]
        csv.writer(file).writerows([("path", "group", "label"), *rows])
    for source in root, tmp_path / "list.csv":
        dataset = dataset_of(source, name="hierarchy_tiny")
        assert dataset.classes == [*colours]
        assert dataset.taxonomy.group_names == ["bird", "bird", "tool"]

    (tmp_path / "g.csv").write_text("bird/crane,tall\nbird/hen,short\ntool/crane,tall\n")
    regrouped = dataset_of(root, name="hierarchy_tiny", groups=tmp_path / "g.csv")
    assert regrouped.taxonomy.group_names == ["tall", "short", "tall"]
    (tmp_path / "g.csv").write_text("crane,tall\nhen,short\n")
    with pytest.raises(UserError, match="levels=2"):
        dataset_of(root, name="hierarchy_tiny", groups=tmp_path / "g.csv")


@pytest.mark.parametrize("python", [False, True])
def test_cifar_100_brings_its_groups(tmp_path, python):
    write_cifar(tmp_path / "c", 100, python)
    taxonomy = dataset_of(tmp_path / "c", name="hierarchy_tiny").taxonomy
    assert taxonomy.group_names == [f"group{i // 5:02}" for i in range(100)]


def test_a_hierarchy_needs_groups(photos, tmp_path):
    with pytest.raises(UserError, match="needs groups"):
        dataset_of("sklearn:digits", name="hierarchy_tiny")
    with pytest.raises(UserError, match="GROUP/CLASS"):
        dataset_of(photos, name="hierarchy_tiny")
    (tmp_path / "g.csv").write_text("berry,a\nlime,a\n=1+1,a\n")
    with pytest.raises(UserError, match="two groups"):
        dataset_of(photos, name="hierarchy_tiny", groups=tmp_path / "g.csv")


def test_labels_round_trip_and_distances_count_edges():
    taxonomy = Taxonomy(["b", "a", "b", "a"], ["t > x", "t > y", "t > x > p", ""])
    for label, (group, place) in enumerate(
        zip(taxonomy.group_of, taxonomy.place_in_group, strict=True)
    ):
        assert taxonomy.members[group][place] == label

    def distance(labels, predicted):
        return taxonomy.mistake_distance("pqrs", np.array(labels), np.array(predicted))

    assert [distance([0], [other]) for other in range(4)] == [None, 4, 1, 5]
    assert distance([0, 0, 1], [1, 2, 1]) == 2.5
