"""Matching predicted classes to a data set's. Named results are matched as a model's classes are."""

import json

from autoassign_jax.evaluation.classes import labels_by_name
from tests.evaluation.cases import results_of, run_eval, truth_of, write_truth
from tests.inference.finder import rectangles

BOX = (8, 8, 24, 24)


def run(model, data, *flags, status=0):
    """Both sides map ids to names. Each class of the data set has a box, away from any result."""
    objects = [((50, 50, 60, 60), label) for label in range(len(data))]
    write_truth(truth_of(objects, classes=list(data.values()), ids=list(data)))
    # Each class is detected once more than the one before, so that the counts tell them apart.
    (row,) = results_of([(BOX, 0, 0.9)])
    results = []
    for times, (key, name) in enumerate(model.items(), 1):
        results += [row | {"category_id": key, "category_name": name}] * times
    return run_eval(results, "--json", "--errors", *flags, status=status)


def matched(done, classes):
    """The data set's name for each of so many predicted classes."""
    cells = json.loads(done.stdout)["errors"]["confusion"]
    by_count = {cell["count"]: cell["predicted"] for cell in cells if cell["true"] is None}
    return [by_count.get(times) for times in range(1, classes + 1)]


def test_names_win_over_order_and_ids():
    done = run({1: "cat", 2: "dog"}, {1: "dog", 2: "cat"})
    assert matched(done, 2) == ["cat", "dog"] and "Warning" not in done.stderr


def test_classes_of_one_side_only_are_named():
    done = run({1: "cat", 2: "dog"}, {1: "bird", 2: "cat"})
    assert matched(done, 2) == ["cat", None]
    assert "ignored: 'dog'" in done.stderr and "AP is 0: 'bird'" in done.stderr


def test_a_repeated_name_goes_by_its_id_and_then_by_its_boxes():
    names, ids = ("cat", "dog", "cat", "dog"), (1, 2, 3, 4)
    dataset = rectangles([(48, 64)] * 3, names, ids)  # COCO's reader would merge them
    assert labels_by_name(names, ids, dataset).tolist() == [0, 1, 2, 3]
    assert labels_by_name(["dog"], [9], dataset).tolist() == [1]


def test_ids_decide_where_names_are_numbers_or_on_request():
    assert matched(run({1: "0", 2: "1"}, {2: "dog", 1: "cat"}), 2) == ["cat", "dog"]
    done = run({1: "chat", 2: "chien", 3: "loup"}, {2: "dog", 1: "cat"}, "--match-ids")
    assert matched(done, 3) == ["cat", "dog", None]


def test_unrelated_classes_are_refused_although_they_share_ids():
    message = run({1: "cat", 2: "dog"}, {1: "car", 2: "bus"}, status=2).stderr
    assert "('cat', 'dog') share no name with the data set's ('car', 'bus')" in message
    assert "--match-ids" in message


def test_shifted_ids_are_refused():
    message = run({0: "0", 1: "1", 2: "2"}, {1: "a", 2: "b", 3: "c"}, status=2).stderr
    assert "ids 0, 1, 2, and the data set has 1, 2, 3" in message
