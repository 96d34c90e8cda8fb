import html
import json
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch

from lightning_clip.embedding.encoded import Captions
from lightning_clip.metrics.evaluate import evaluate
from lightning_clip.report import gallery as thumbnails
from lightning_clip.report.gallery import Examples
from lightning_clip.report.page import render
from lightning_clip.report.results import write_results

BROWSER = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
MARKUP = '"><marquee>{{7*7}}'


@pytest.fixture(autouse=True)
def no_deadline(monkeypatch):
    monkeypatch.setattr(thumbnails, "SECONDS", np.inf)


def page(run):
    return render(run, evaluate(run), images=True)


def answers(run):
    cards = re.findall(r"<article.*?</article>", page(run), re.DOTALL)
    return [" ".join(re.sub(r"<.*?>", "", card).split()) for card in cards]


def captioned(run, text):
    captions = Captions(["a"], [[text]] * len(run.data.table), torch.empty(0))
    return replace(run, data=replace(run.data, captions=captions))


def test_the_first_screen_answers_three_questions(make_run):
    run = make_run()
    methods = evaluate(run)["methods"]
    worst, fix, steps = answers(run)
    assert f"cat/outdoors {100 * methods['zero_shot']['worst_group']:.1f}%" in worst
    assert f"fixer does {100 * methods['fixer']['worst_group']:.1f}%" in fix
    assert "the class and attribute of 40 images" in fix
    assert f"{100 * (methods['fixer']['mean'] - methods['zero_shot']['mean']):+.1f}" in fix
    assert "classifiers/fixer" in steps


def test_noise_is_not_called_a_finding(make_run):
    run = make_run()
    run.scores["zero_shot"] = run.scores["fixer"]
    worst, fix, _ = answers(run)
    assert "No group stands out" in worst
    assert "None clearly does" in fix
    del run.scores["fixer"], run.methods["fixer"]
    assert "Only zero_shot was run" in answers(run)[1]


def test_of_methods_with_equal_worst_groups_the_better_one_is_named(make_run):
    run = make_run(classes=("cat", "dog", "fox"), extra_methods=1)
    run.scores["fixer"], run.scores["other_0"] = run.scores["other_0"], run.scores["fixer"]
    for name in ("fixer", "other_0"):
        run.scores[name][:, 0] = -99  # no cat is ever right
    assert "other_0, the best of the others" in answers(run)[1]


@pytest.mark.parametrize(("name", "tagged"), [("RN50", True), ("hf-hub:lab/MedCLIP", False)])
def test_weights_are_named_only_where_the_tag_chose_them(make_run, name, tagged):
    run = make_run(size=20, model={"name": name})
    assert ("(openai)" in render(run, evaluate(run), images=False)) == tagged


def test_examples_are_the_surest_mistakes_and_the_nearest_references(make_run):
    run = make_run()
    examples, table = Examples(run, evaluate(run)), run.data.table[40:]
    lead = (run.scores["zero_shot"] @ torch.tensor([-1.0, 1.0])).numpy()
    wrong = table.assign(lead=lead).query("label == 0 and attribute == 1 and lead > 0")
    strip = examples.mistakes()[0]
    assert (strip.title, strip.total) == ("cat/outdoors", len(wrong))
    assert [e.row for e in strip.examples] == wrong.nlargest(6, "lead").index.tolist()

    fixed, broke = examples.changes()["fixer"]
    right = {name: s.argmax(1).numpy() == table["label"] for name, s in run.scores.items()}
    assert fixed.total == (right["fixer"] & ~right["zero_shot"]).sum()
    assert all(right["zero_shot"][e.row] and not right["fixer"][e.row] for e in broke.examples)
    for example in fixed.examples:
        distances = (run.data.embeddings[5:40:2] - run.data.embeddings[example.row]).norm(dim=1)
        assert example.references == (5 + 2 * distances.argsort()[:2]).tolist()


def test_users_text_stays_text(make_run):
    run = make_run(
        classes=[f"cat{MARKUP}", "dog"],
        attributes=[f"in{MARKUP}", "out"],
        edit=lambda t: t.assign(key=f"key{MARKUP}", **{MARKUP: f"value{MARKUP}"}),
        task={"prompt_sets": {f"set{MARKUP}": ["{class}"]}},
        report={"audit": [MARKUP]},
    )
    text = page(captioned(run, f"caption{MARKUP}"))
    assert "<marquee" not in text
    for kind in ("cat", "in", "key", "value", "set", "caption"):
        assert kind + MARKUP in html.unescape(text)


@pytest.mark.parametrize("images", [True, False])
def test_a_setting_leaves_out_images_names_and_captions(make_run, tmp_path, images):
    run = captioned(make_run(report={"images": images}), "a private scene")
    write_results(run, evaluate(run), tmp_path)
    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert [part in text for part in ("<img", "secret-", "a private scene")] == [images] * 3


def test_a_large_task_makes_a_page_under_5_mb(make_run):
    classes = [f"{i} {'long ' * 100}" for i in range(200)]
    run = make_run(classes, "vwxyz", 3000, extra_methods=7, report={"audit": ["site", "camera"]})
    text = page(captioned(run, "words " * 1000))
    assert len(text.encode()) < 5_000_000
    assert set(re.findall(r'(?:src|href)="(?!#)(.{5})', text)) == {"data:"}


def test_a_lost_image_costs_only_its_thumbnail(make_run):
    run = make_run()

    def picture(row):
        if row % 2:
            raise FileNotFoundError
        return run.data.picture(row)

    text = page(replace(run, data=replace(run.data, picture=picture)))
    assert {int(row) % 2 for row in re.findall(r"secret-(\d+)", text)} == {0}
    assert "Some images are left out" in text


@pytest.mark.skipif(not BROWSER, reason="needs chromium or google-chrome")
def test_a_browser_lays_it_out_on_a_laptop_and_a_phone(make_run, tmp_path):
    text = html.escape(page(make_run()))
    frames = [(1366, 700), (390, 760)]
    measure = """onload = () => document.body.textContent = JSON.stringify(
        [...document.querySelectorAll("iframe")].map(({contentDocument: page, width, height}) => ({
            fits: page.documentElement.scrollWidth <= width,
            answers: [...page.querySelectorAll("article")].filter(
                card => card.getBoundingClientRect().bottom <= height).length,
            drawn: page.images.length > 0 && [...page.images].every(image => image.naturalWidth),
        })))"""
    body = "".join(f'<iframe width={w} height={h} srcdoc="{text}"></iframe>' for w, h in frames)
    host = tmp_path / "host.html"
    host.write_text(f"<meta charset=utf-8><script>{measure}</script>{body}", encoding="utf-8")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags = ["--headless", "--no-sandbox", f"--user-data-dir={tmp_path / 'profile'}", *offline]
    command = [BROWSER, *flags, "--dump-dom", host.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    found = json.loads(re.search(r"<body>(.*)</body>", dom)[1])
    assert found == [{"fits": True, "answers": 3, "drawn": True}] * 2


def test_a_method_that_failed_is_named(make_run):
    run = make_run()
    text = render(run, evaluate(run) | {"failures": {"my.Own": MARKUP}}, images=False)
    assert "my.Own failed" in text
    assert "<marquee>" not in text
    assert MARKUP in html.unescape(text)
