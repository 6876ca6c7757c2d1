"""Hierarchies against the supplement's tables, and as people write them."""

import json
import math
import re
from itertools import combinations

import pytest

from cleo_seg import cleo, data
from cleo_seg.errors import InputError
from cleo_seg.reading import hierarchy
from cleo_seg.reports import pictures

from conftest import FARM, ROOT

PRINTED = json.loads((ROOT / "tests/published_groups.json").read_text())  # the supplement's Tables 4 to 10


@pytest.mark.parametrize("name", PRINTED)
def test_groups_are_the_supplements(name):
    plan = hierarchy.find(name, None, None)[0]
    titles = plan.titles()
    for group, names in plan.groups().items():
        text = re.sub(r"(?<!dining )\btable\b", "dining table", PRINTED[name][group])
        printed = re.split(r", (?![^(]*\))", text.replace("tv/monitor, plant)", "plant, tv/monitor)"))
        ours = [titles[name] for name in names]
        if name.startswith("mv"):  # there, a remainder with a name of its own goes by that name alone
            ours = [re.sub(r"^(billboard|lane marking - general|traffic light) \((.*)\)$", r"\2", x) for x in ours]
        assert sorted(ours) == sorted(printed)


def test_table_1_follows_from_table_2_by_our_averaging():
    plan, entry = hierarchy.find("cs_ex1", None, None)
    moon = entry["published"]["cs_ex1"]["moon"]
    means = cleo.means(moon["iou"][-1], plan)
    assert means["by_task_paper"] == pytest.approx([39.02, 71.59, 10.43, 0.72, 12.44, 0], abs=0.01)
    assert (means["all_paper"], means["all"]) == pytest.approx((39.31, 41.38), abs=0.01)


def test_splits_of_splits_and_from_background():
    plan = hierarchy.find("voc_ex1", None, None)[0]
    assert (plan.parent_of["farmyard"], plan.parent_of["cow"]) == ("animals", "farmyard")
    assert [plan.channels(task)[plan.scoring_labels(task)[10]] for task in range(3)] == ["animals", "farmyard", "cow"]
    assert plan.owned(2)["farmyard"] == []
    plan = hierarchy.find("voc_15_5", None, None)[0]
    assert plan.parents(1) == [*range(16), *[0] * 5] and plan.scoring_labels(1) == {v: v for v in [*range(21), 255]}
    plan = hierarchy.find("mv_ex2", None, None)[0]
    assert sorted(plan.values) == list(range(124)) and plan.parent_of["garage"] == "background"


def changed(classes=None, tasks=None, **keys):
    return (
        FARM
        | {"classes": FARM["classes"] | (classes or {})}
        | ({"experiments": {"farm": tasks}} if tasks else {})
        | keys
    )


def nested(depth):
    return json.loads("".join(f'{{"n{level}":' for level in range(depth)) + "9" + "}" * depth)


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        (changed(tasks=[["animal"], ["cow"], ["cow"]]), "'cow' is named in task 1 and again in task 2"),
        (changed(tasks=[["cow"], ["animal"]]), "'animal' is named after its descendant 'cow'"),
        (changed(tasks=[["animal"], ["background"]]), "'background' is named in task 0"),
        (changed(tasks=[["animl"]]), "'animl'"),
        (changed(tasks=["animal"]), "list of tasks"),
        (changed(tasks=[["animal"], []]), "list of tasks"),
        (changed(tasks=[["animal", 3]]), "3 is not a class name"),
        (changed({"pet": {"cow": 9}}), "'cow' is taken"),
        (changed({"pet": 1}), "both 'cow' and 'pet'"),
        (changed({"pet": 255}), "both 'pet' and 'the ignore list'"),
        *[(changed({"pet": value}), "'pet' has the value") for value in (-1, 1.5, True, None, "red", 70000, [[9]])],
        (changed(unlabeled=[9]), "did you mean 'unlabelled'"),
        (changed(epochs=3), 'inside "recipe"'),
        (changed(void=[9]), "unknown key 'void'"),
        *[(changed(published=wrong), '"published" must') for wrong in ([1], {"farm": {"moon": {"iou": [1, 2, 3]}}})],
        (changed(nested(40)), "limit of 32"),
        (changed({f"c{i}": 300 + i for i in range(300)}, [[f"c{i}" for i in range(300)]]), "limit of 254"),
        ([], '"classes" and "experiments"'),
        ('{"classes": {"a": 1, "a": 2}}', "'a' is written twice"),
        ('{"classes": {"a": 1,}}', "line 1"),
        pytest.param("[" * 100_000, "limit of 32", id="deep"),
        pytest.param(" " * 2_000_000, "limit of 1,048,576 bytes", id="large"),
    ],
)
def test_broken_hierarchies_are_refused_by_name(tmp_path, entry, named):
    (path := tmp_path / "tree.json").write_text(entry if isinstance(entry, str) else json.dumps(entry))
    with pytest.raises(InputError) as error:
        hierarchy.find("farm", path, None)
    assert named in str(error.value) and "tree.json" in str(error.value)


def test_an_experiments_name_cannot_leave_the_output_folder():
    with pytest.raises(InputError, match="becomes a folder"):
        hierarchy.parse("../x", FARM | {"experiments": {"../x": [["animal"]]}})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_equals_a_clean_one(tmp_path, encoding):
    text = json.dumps(FARM | {"note": "ours"}, indent="\t").replace("\n", "\r\n")
    text = (
        text.replace('"cow": 1', '"cow ": "1"').replace('"car": 3', '"car": [3.0]').replace("background", "Background")
    )
    (tmp_path / "hierarchy.json").write_bytes(text.encode(encoding))
    assert hierarchy.find("farm", None, tmp_path)[0] == hierarchy.parse("farm", FARM)


def test_a_recipe_takes_numbers_in_quotes_and_refuses_unknown_keys():
    assert hierarchy.recipe_from({"epochs": "3", "crop": 64.0, "lr": ["1e-2", 1]}) == data.Recipe(
        epochs=3, crop=64, lr=(0.01, 1)
    )
    for wrong in ({"epoch": 3}, {"epochs": 2.5}, {"epochs": True}, {"lr": 0.1}, {"score": "all"}):
        with pytest.raises(InputError, match=next(iter(wrong))):
            hierarchy.recipe_from(wrong)


def test_a_grown_tree_keeps_what_it_leaves_out():
    old = hierarchy.parse("farm", changed({"boat": 9}, [["animal", "vehicle", "boat"]]))
    classes = {"animal": [], "vehicle": {"bus": 1}, "boat": {"ferry": 2}}
    tasks = [["boat", "vehicle", "animal"], ["bus", "ferry"]]
    plan = hierarchy.continued(hierarchy.parse("x", {"classes": classes, "experiments": {"x": tasks}}), old)
    assert plan.channels(1) == ["background", "animal", "vehicle", "boat", "bus", "ferry"]
    assert (plan.owned(1)["vehicle"], plan.owned(1)["boat"]) == (["car", "bicycle"], ["boat (other)"])


def test_colours_are_distinct_and_stay_as_classes_are_added():
    plan = hierarchy.find("mv_ex2", None, None)[0]
    colours = pictures.palette(plan)
    assert len(set(map(bytes, colours[:124]))) == 124
    early = pictures.palette(data.Plan("early", plan.tasks[:3], plan.paths))
    assert (early[:71] == colours[:71]).all()


def test_siblings_differ_clearly_in_colour():
    plan = hierarchy.find("voc_ex2", None, None)[0]
    roots = [plan.class_of(name, 0) for name in plan.channels(plan.last)]
    for (root, colour), (other_root, other) in combinations(zip(roots, pictures.palette(plan), strict=False), 2):
        assert root != other_root or math.dist(colour.tolist(), other.tolist()) > 80


@pytest.mark.parametrize("name", ["खेत", "ฟาร์มไก่", "Größe 2"])
def test_experiment_names_in_any_script(name):
    assert hierarchy.parse(name, FARM | {"experiments": {name: [["animal"]]}}).name == name


@pytest.mark.parametrize("classes", [{"_background_": 0}, {"background": [], "__background__": 0}])
def test_tools_spellings_of_background_are_background(classes):
    entry = {"classes": classes | {"bus": 1}, "experiments": {"x": [[list(classes)[-1]], ["bus"]]}}
    plan = hierarchy.parse("x", entry)
    assert plan.channels(1) == ["background", "bus"] and plan.values == {0: "background", 1: "bus"}


def test_legends_draw_no_boxes():
    def drawn(text):
        return bytes(pictures.font().getmask(pictures.drawable(text)))

    assert len({drawn(text) for text in ("é", "ü", "牛", "羊", "ख")}) == 5


def test_a_background_that_is_not_in_the_tree_has_a_title():
    plan = data.Plan.from_tree("x", {"road": 1, "bird": 2, "kite": 3}, [["road"], ["bird"]])
    assert plan.titles()["background"] == "background (kite)"
