"""What people are told of classes, found groups and prediction columns."""

import html
import re
from dataclasses import replace
from datetime import date

import numpy as np
import pytest
import torch
from torch.nn.functional import one_hot

from lightning_clip.finding.found import Found, with_found
from lightning_clip.metrics.evaluate import evaluate
from lightning_clip.report import gallery, results
from lightning_clip.report.gallery import Examples
from lightning_clip.report.page import render

LOOKS = ("on a sofa", "in a garden")


@pytest.fixture(autouse=True)
def no_deadline(monkeypatch):
    monkeypatch.setattr(gallery, "SECONDS", np.inf)


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<style.*?</style>|<.*?>", "", page, flags=re.S)).split())


def cards(page):
    return [text_of(card) for card in re.findall(r"<article.*?</article>", page, re.DOTALL)]


def found_in(run, split=(0, 1), looks=LOOKS):
    """The true groups of the classes in `split`, as if a search had found them."""
    test, classes = run.data.table[40:], run.data.task.classes
    pairs = [(label, end) for label in split for end in (0, 1)]
    members = [(test["label"] == label) & (test["attribute"] == end) for label, end in pairs]
    index = np.full(len(test), -1)
    for group, rows in enumerate(members):
        index[rows] = group
    return Found(
        names=[f"{classes[label]}/{looks[end]}" for label, end in pairs],
        index=index,
        labels=[label for label, _ in pairs],
        examples=[test.index[rows][:8].tolist() for rows in members],
        looks=[(looks[end], looks[1 - end]) for _, end in pairs],
        found_on="the train images",
    )


def hidden(run):
    """Without its attribute."""
    data, task = run.data, run.data.task.replace(attributes=[])
    prompts = type(data.prompts)(task, lambda texts: torch.eye(len(texts), 16))
    table, counts = data.table.assign(attribute=-1), data.train_counts.sum(1, keepdims=True)
    return replace(run, data=replace(data, table=table, prompts=prompts, train_counts=counts))


def measured(run, found):
    return with_found(evaluate(run), run, found)


def with_column(run, name="resnet"):
    """A column that answers as zero_shot does, which becomes perfect."""
    labels = run.data.column("label", run.rows)
    column = one_hot(run.scores["zero_shot"].argmax(1)).float()
    return replace(run, scores=run.scores | {"zero_shot": one_hot(labels).float(), name: column})


@pytest.mark.parametrize("searched", [False, True])
def test_a_worst_class_is_never_called_a_group_nor_a_fix(make_run, printed, searched):
    words = {"prompt_sets": {"bare": ["{class}"]}, "subclasses": {"cat": ["lynx", "tabby"]}}
    whole = make_run(task=words)
    run, found = hidden(whole), found_in(whole, split=()) if searched else None
    metrics = measured(run, found)
    assert metrics["methods"]["fixer"]["versus"]["zero_shot"]["worst_group_interval"][0] > 0
    page, terminal = render(run, metrics, True, found), " ".join(printed(run, metrics).split())
    tables = results._tables(metrics)
    headings = " ".join([*tables["methods"], *tables["groups"]]).replace("_", " ")
    for text in (text_of(page), terminal, headings):
        assert "worst class" in text.lower()
        assert not re.search("worst group|of groups|fixes it", text, re.IGNORECASE)
    assert not re.search(r"\battribute\b", text_of(page) + terminal)  # fixer was given none
    assert "This run cannot tell" in cards(page)[1]
    assert ["found no group" in text for text in (text_of(page), terminal)] == [searched] * 2


def test_found_groups_lead_where_no_others_are_known(make_run, printed):
    run, found = hidden(make_run()), found_in(make_run())
    metrics = measured(run, found)
    page, terminal = render(run, metrics, True, found), printed(run, metrics)
    members = found.index == 1
    right = {name: (answers[members] == 0).mean() for name, answers in run.predictions().items()}
    where, fix, _ = cards(page)
    assert f"cat: in a garden found {100 * right['zero_shot']:.1f}%" in where
    assert "fixer does" in fix
    assert "The worst found group of zero_shot is 'cat/in a garden'." in terminal

    section = re.search(r'<section id="found".*?</section>', page, re.DOTALL)[0]
    first = section.split('class="group"')[1]
    assert f"in a garden compared with on a sofa found {members.sum()} images" in text_of(first)
    assert f"zero_shot {100 * right['zero_shot']:.1f} ▼ (" in text_of(first)
    assert f"fixer {100 * right['fixer']:.1f} (" in text_of(first)
    assert f"!{100 * right['zero_shot']:.1f} (" in terminal
    assert re.findall(r'alt="secret-(\d+)', first) == list(map(str, found.examples[1][:5]))
    for text in (text_of(section), " ".join(terminal.split())):
        assert "chosen on the train images" in text
        assert "no fact about a person" in text

    strip = Examples(run, metrics, found).mistakes()[0]
    assert (strip.title, strip.out_of) == ("cat/in a garden", members.sum())
    assert all(members[example.row - 40] and example.answer == "dog" for example in strip.examples)


def test_a_class_that_was_not_split_is_no_found_group(make_run, printed):
    whole = make_run()
    run, found = hidden(whole), found_in(whole, split=[1])
    run.scores["fixer"][found.index == 1] += torch.tensor([1.5, 0])  # its lowest is found
    metrics = measured(run, found)
    assert metrics["methods"]["fixer"]["worst_found_group_name"] == "dog/in a garden"
    where, fix, _ = cards(render(run, metrics, True, found))
    assert "That is its worst class" in where
    assert "This run cannot tell" in fix
    assert "The worst class of zero_shot is 'cat'." in printed(run, metrics)


def test_known_groups_lead_where_both_kinds_show(make_run, printed):
    run = make_run()
    metrics = measured(run, found := found_in(run))
    page, terminal = render(run, metrics, True, found), printed(run, metrics)
    assert "cat/outdoors" in cards(page)[0]
    assert "found" not in cards(page)[0] + cards(page)[1]
    assert page.index("Accuracy by class and attribute") < page.index("Groups that the run found")
    assert terminal.index("outdoors") < terminal.index("found groups")
    accuracy = (run.predictions()["zero_shot"][found.index == 1] == 0).mean()
    also = f"Among found groups: zero_shot falls to {100 * accuracy:.1f}% on 'cat/in a garden'."
    assert also in terminal
    assert also in text_of(page.split("Methods, by what")[0])


def test_a_method_that_leaves_a_group_far_behind_fixes_it_in_part(make_run, printed):
    run = make_run()
    run.scores["fixer"][found_in(run).index == 1] -= torch.tensor([2.2, 0])
    assert "fixer fixes it in part" in printed(run)
    assert "fixer, in part" in cards(render(run, evaluate(run), False))[1]


def test_a_method_that_only_guesses_fixes_it_in_part(make_run, printed):
    run = make_run()
    groups, labels = found_in(run).index, run.data.column("label", run.rows)
    for name, right in (("zero_shot", groups != 1), ("fixer", np.zeros(len(groups), bool))):
        run.scores[name] = torch.eye(2)[labels.where(torch.tensor(right), 1 - labels)]
    for group in range(4):  # half of each, so that none is left behind
        rows = np.flatnonzero(groups == group)[1::2]
        run.scores["fixer"][rows] = torch.eye(2)[labels[rows]]
    assert "fixer fixes it in part" in printed(run)


def test_a_method_that_does_harm_is_said_to(make_run, printed):
    run = make_run()
    run.scores["fixer"][found_in(run).index == 2] = torch.tensor([1.0, 0])
    _, fix, steps = cards(render(run, evaluate(run), False))
    assert "No, it gets worse 0.0%" in fix
    assert "images like 'dog/indoors'" in steps
    assert "classifiers/" not in steps
    assert "fixer makes it worse" in " ".join(printed(run).split())


def test_a_class_that_fails_throughout_is_not_blamed_on_a_look(make_run, printed):
    run, found = hidden(make_run()), found_in(make_run())
    run.scores["zero_shot"][:] = torch.tensor([0, 1.0])
    run.scores["fixer"][found.index == 1] -= torch.tensor([2.2, 0])
    metrics = measured(run, found)
    assert "fail? cat 0.0%" in cards(render(run, metrics, False))[0]
    assert "The whole class is about as low, at 0.0%." in " ".join(printed(run, metrics).split())


def test_the_names_of_found_groups_stay_text(make_run):
    looks = ('"><marquee>{{7*7}}', "plain")
    run, found = hidden(make_run()), found_in(make_run(), looks=looks)
    page = render(run, measured(run, found), True, found)
    assert "<marquee" not in page
    assert looks[0] in html.unescape(page)


def test_wandb_gets_the_figures_of_found_groups_and_not_their_members(make_run, tmp_path):
    run, found = hidden(make_run()), found_in(make_run())
    metrics = measured(run, found)
    results.write_results(run, metrics, tmp_path, anonymous=True, found=found)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "in a garden" in page
    assert not re.search("secret-|<img", page)
    assert b"garden" not in (tmp_path / "predictions.parquet").read_bytes()
    summary, table = results._summary(metrics), results._tables(metrics)["found_groups"]
    accuracy = (run.predictions()["zero_shot"][found.index == 1] == 0).mean()
    assert summary["zero_shot/worst_found_group"] == pytest.approx(accuracy)
    assert summary["zero_shot/found_groups/cat/in a garden"] == pytest.approx(accuracy)
    assert table.query("clearly_worse")[["method", "looks"]].to_numpy().tolist() == [
        ["zero_shot", "in a garden"]
    ]


def test_the_answers_are_about_the_users_own_model(make_run, printed):
    run = with_column(make_run())
    metrics = evaluate(run)
    page, terminal = render(run, metrics, True), printed(run)
    where, fix, steps = cards(page)
    assert "Where does resnet fail? cat/outdoors" in where
    assert "zero_shot does 100.0%" in fix
    assert "--diagnose.method resnet" in steps
    assert "Typical mistakes of resnet" in text_of(page)
    assert re.search(r"\nunknown.*\n  resnet ", terminal)

    wrong = run.data.table[40:].query("label == 0 and attribute == 1").index.to_numpy()
    wrong = wrong[run.predictions()["resnet"][wrong - 40] == 1]
    points = run.data.embeddings[wrong]
    nearest = torch.cdist(points, points.mean(0, keepdim=True))[:, 0].argsort()[:6]
    assert [e.row for e in Examples(run, metrics).mistakes()[0].examples] == list(wrong[nearest])


def test_a_second_column_needs_unknown_labels_and_has_no_classifier(make_run):
    run = with_column(make_run())
    run.scores["vit"] = run.scores.pop("zero_shot")
    _, fix, steps = cards(render(run, evaluate(run), True))
    assert "vit does" in fix
    assert "no labels" not in fix.lower()
    assert "classifiers/" not in steps


def test_a_clear_gap_is_among_the_first_answers(make_run, printed):
    run = make_run(data={"attribute_column": "place"})
    page = render(run, evaluate(run), False)
    first = re.search(r'<section class="answers".*?</section>', page, re.DOTALL)[0]
    for text in (text_of(first), " ".join(printed(run).split())):
        assert re.search("Largest gap: zero_shot .* where place is", text)
    assert 'id="gaps"' in page
    run.scores["zero_shot"] = run.scores["fixer"]
    assert "Largest gap:" not in render(run, evaluate(run), False)


def test_the_steps_point_to_the_tables_for_labelling(make_run, printed, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run = make_run()
    tables = {
        "suggested": {"file": "a/to label.csv", "page": "a/to label.html", "count": 40},
        "suspect": {"file": "a/to_check.csv", "count": 7},
    }
    metrics = evaluate(run) | {"labelling": tables}
    terminal, page = printed(run, metrics), render(run, metrics, True)
    assert "in a/to label.csv, and add --data.more_labels out/a" in terminal
    assert "7 doubtful labels in a/to_check.csv" in terminal
    assert 'href="a/to%20label.html"' in page
    assert str(tmp_path) not in page


def test_many_small_classes_are_compared_by_the_mean_alone(make_run, printed):
    run = make_run([f"kind {number}" for number in range(100)], (), 1000)
    where, fix, steps = cards(render(run, evaluate(run), False))
    assert "others may be as low" in where
    assert "fixer raises the mean" in fix
    assert "Label more test images" in steps
    assert "fixes" not in printed(run)


def test_groups_on_which_nothing_is_worse_are_no_evidence_of_a_fix(make_run, printed):
    whole = make_run()
    unrelated = whole.data.table.assign(attribute=np.arange(640) % 2)
    run, found = hidden(whole), found_in(replace(whole, data=replace(whole.data, table=unrelated)))
    metrics = measured(run, found)
    assert "This run cannot tell" in cards(render(run, metrics, False))[1]
    assert "No found group is clearly worse" in printed(run, metrics)


def test_headings_use_the_columns_own_names(make_run, printed):
    run = make_run(
        task={"attribute_prompts": ["{attribute}"]},
        data={"label_column": "animal", "attribute_column": "place"},
        report={"audit": ["site"]},
    )
    page, terminal = text_of(render(run, evaluate(run), True)), printed(run)
    assert "Accuracy by animal and place" in page
    for text in (page, terminal):
        assert "place x site" in text
        assert "attribute" not in text.lower()


@pytest.mark.parametrize(
    ("words", "is_guessed"),
    [
        ({}, False),
        ({"phrases": {"site_1": "site 1", "site_2": "site 2"}}, False),  # as a run spells them
        ({"phrases": {"site_1": "in a hall", "site_2": "in a park"}}, True),
        ({"attribute_prompts": ["a scan from {attribute}"]}, True),
    ],
)
def test_the_attribute_is_guessed_only_where_the_config_words_it(make_run, words, is_guessed):
    run = make_run(attributes=["site_1", "site_2"], size=40, task=words)
    assert ("attribute" in evaluate(run)["fine_grained"]) == is_guessed


def test_the_page_names_its_data_prompts_and_date_and_no_secret(make_run):
    data = {
        "root": "https://me:hunter2@host/ana/pets/{0..3}.tar?key=hunter2",
        "metadata": "/ana/x.csv",
    }
    model = {"name": "local-dir:/ana/clip"}
    run = make_run(size=40, data=data, model=model, task={"class_prompts": ["my own {class}"]})
    before, text = date.today(), text_of(render(run, evaluate(run), True))
    assert "pets, with the labels in x.csv" in text
    assert "cat: my own cat" in text
    assert str(before) in text or str(date.today()) in text
    assert not re.search("hunter2|/ana", text)
