import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import normalize

from lightning_clip.config.load import load_config
from lightning_clip.config.run import Config
from lightning_clip.config.studies import DiagnoseConfig
from lightning_clip.data.predictions import PREDICTED
from lightning_clip.embedding.encoded import Run
from lightning_clip.finding.naming import Namer
from lightning_clip.finding.vocabulary import OWN, Vocabulary, own_words
from lightning_clip.methods.registry import make_method
from lightning_clip.report import canvas
from lightning_clip.studies.diagnose import command
from lightning_clip.studies.diagnose.command import DRAW, diagnose
from lightning_clip.studies.diagnose.fixes import fixes
from lightning_clip.studies.diagnose.mistakes import error_words, rivalry
from lightning_clip.studies.diagnose.subject import Subject
from lightning_clip.studies.diagnose.trial import explained_method
from lightning_clip.utils.errors import UserError

WORDS = ["snow", "grass", "night", "sofa", "blur"]


def run_of(data, name="zero_shot"):
    method = make_method(name, {})
    method.fit(data.prompts, data.pool(method))
    return Run(Config(), data, {name: method}, {name: method.score(data.queries(method, "test"))})


def subject_of(data):
    return Subject(run_of(data), "zero_shot", make_method("dat", {}))


def ranked(data, words, name="zero_shot"):
    return error_words(run_of(data, name), name, words)


@pytest.fixture
def diagnosed(configure, encoding_gives, monkeypatch, capsys, tmp_path):
    """Run the command on embedded data. Gives its folder, its page and what it printed."""
    monkeypatch.setitem(canvas.STYLE, "savefig.dpi", 30)

    def run(data, /, draws=False, **options):
        if not draws:
            (tmp_path / "empty.png").touch()
            monkeypatch.setattr(command, "save_figure", lambda *_: tmp_path / "empty.png")
        encoding_gives(replace(data, picture=lambda row: Image.new("RGB", (8, 8))))
        config = configure(**options)
        command.run(config)
        folder = config.output_dir / "diagnose"
        page = (folder / "diagnose.html").read_text(encoding="utf-8")
        return folder, page, " ".join(capsys.readouterr().out.split())

    return run


def words_of(data, words=WORDS):
    return Vocabulary.of(data, DiagnoseConfig(words=words, word_prompts=["{word}"])).only(OWN)


def findings_of(data):
    return {found.name: found for found in diagnose(subject_of(data), words_of(data))}


def first_words(numbers):
    return {entry["class"]: entry["words"][0]["word"] for entry in numbers["classes"]}


def test_the_planted_cue_comes_first_without_attributes(make_data):
    data = make_data(attributes=())
    found = ranked(data, Vocabulary.of(data, DiagnoseConfig()))
    assert first_words(found.numbers) == {"cat": "on grass", "dog": "on a sofa"}
    assert "errors on dog go with “on a sofa”" in found.sentence


def test_no_word_is_called_clear_when_errors_have_no_cue(make_data):
    unrelated = [f"word {number}" for number in range(200)]
    found = ranked(make_data(), words_of(make_data(), unrelated))
    assert not any(entry["clear"] for entry in found.numbers["classes"])
    assert found.sentence.startswith("No word")


def test_a_cue_shared_by_small_classes_shows_over_all_of_them(make_data):
    data = make_data({"train": 6}, classes=[f"class {n}" for n in range(12)])
    axes = torch.eye(16)
    labels, cue = (data.column(name, data.rows(["train"])) for name in ("label", "attribute"))
    looks_like = (labels + cue) % 12  # on grass, every class passes for the next
    images = axes[4 + looks_like] + (2 * cue[:, None] - 1) * axes[1]
    data = replace(data, embeddings=normalize(images, dim=1))
    words = words_of(data)
    data.prompts.classes = axes[4:]
    numbers = ranked(data, words).numbers
    assert not any(entry["clear"] for entry in numbers["classes"])
    assert numbers["together"]["clear"]
    assert numbers["together"]["words"][0]["word"] == "grass"


def test_words_are_ranked_on_test_only_if_nothing_else_is_labelled(make_data, edited):
    data = make_data()
    is_test, labels = data.table["split"] == "test", data.table["label"]
    found = ranked(data, words_of(data))
    assert found == ranked(edited(data, label=labels ^ is_test.astype(int)), words_of(data))
    alone = ranked(edited(data, label=labels.where(is_test, -1)), words_of(data))
    assert (found.numbers["splits"], alone.numbers["splits"]) == (["train", "val"], ["test"])


def test_findings_describe_the_planted_shortcut(make_data):
    data = make_data()
    found = findings_of(data)
    rows = data.table.query("split == 'test' and label == 1 and attribute == 0").index.tolist()
    right = (data.embeddings[rows] @ data.prompts.classes.T).argmax(1).float().mean()
    subject = subject_of(data)
    assert subject.summary(subject.worst) == {
        "group": "dog/sofa",
        "count": 30,
        "accuracy": pytest.approx(float(right)),
    }
    duel = found["rivalry"].numbers
    assert (duel["own"], duel["rival"]) == ("dog/sofa", "cat/sofa")
    cosines = data.embeddings[rows] @ data.prompts.groups[:, 0].T
    np.testing.assert_allclose(duel["values"]["cosine"]["rival"], cosines[:, 0], atol=1e-6)
    assert duel["own_wins"]["density"] > 0.8
    assert "the attribute stands out" in found["pca"].sentence
    assert "outside the cloud" in found["modality_gap"].sentence
    matrix = found["mahalanobis"].numbers
    own = [matrix["prompts"][index]["name"] for index in matrix["groups"][0]["prompts"]]
    assert own == ["dog", "sofa", "dog/sofa"]
    assert np.shape([group["distances"] for group in matrix["groups"]]) == (4, 8)


def test_with_one_split_no_image_is_scored_against_itself(make_data):
    subject = subject_of(make_data({"test": 20}))
    assert rivalry(subject).numbers["count"] == 10
    assert not torch.isin(subject.held_out(2), torch.cat(subject.pool.members)).any()


def test_groups_come_from_val_when_train_has_no_attributes(make_data, edited):
    data = make_data()
    blank = data.table["attribute"].mask(data.table["split"] == "train", -1)
    assert subject_of(edited(data, attribute=blank)).pool.source == "val"


def test_attributes_that_are_named_but_withheld_leave_the_classes(make_data, edited):
    assert findings_of(edited(make_data(), attribute=-1))["rivalry"].numbers["own"] == "dog"


def test_unlabelled_images_are_one_message(make_data, edited, diagnosed):
    with pytest.raises(UserError, match="needs class labels"):
        diagnosed(edited(make_data(), label=-1))


@pytest.mark.parametrize("content", [None, b"\xff\xfe", b"# only a comment\n"])
def test_a_bad_word_file_is_named(tmp_path, content):
    if content:
        (tmp_path / "mine.txt").write_bytes(content)
    with pytest.raises(UserError, match=r"mine\.txt"):
        own_words(DiagnoseConfig(words_file=tmp_path / "mine.txt"))


def test_the_command_draws_62_classes_and_keeps_names_as_text(make_data, diagnosed):
    hostile = "<script>dog</script> $\\nope{$"
    classes = ["_cat", hostile, *(f"class {n}" for n in range(60))]
    data = make_data({"train": 4, "test": 6}, classes)
    options = {"diagnose": {"words": WORDS}, "task": {"classes": classes}}
    folder, page, _ = diagnosed(data, draws=True, **options)
    assert load_config(folder / "fix.yaml").task.classes == classes
    for name in DRAW:
        assert (folder / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert json.loads((folder / f"{name}.json").read_text())["format_version"] == 1
    assert len(json.loads((folder / "mahalanobis.json").read_text())["numbers"]["groups"]) == 124
    assert page.count('src="data:image/png') == len(DRAW)
    assert page.count('src="data:') == page.count("src=")
    assert "<script" not in page
    assert "&lt;script&gt;dog" in page


def test_too_few_images_leave_out_figures(make_data, diagnosed):
    data = make_data({"test": 1}, attributes=())
    found = findings_of(data)
    undrawn = [finding for finding in found.values() if not finding.numbers]
    assert [finding.name for finding in undrawn] == ["words", "rivalry", "mahalanobis"]
    folder, page, _ = diagnosed(data)
    assert page.count('src="data:image/png') == len(DRAW) - len(undrawn)
    assert not (folder / "fix.yaml").exists()  # with no pool, label_free would be zero_shot
    assert found["rivalry"].sentence.startswith("Not drawn")


def test_half_of_the_evaluated_images_shares_no_unit_with_the_rest(make_data, edited):
    data = make_data({"test": 20})
    data = edited(data, unit=np.random.default_rng(0).integers(30, size=len(data.table)))
    subject = subject_of(data)
    pooled = data.column("unit", torch.cat(subject.pool.members))
    held = torch.cat([subject.held_out(group) for group in range(4)])
    assert len(held)
    assert not torch.isin(data.column("unit", held), pooled).any()


@pytest.mark.parametrize(
    ("options", "explained", "others"),
    [
        ({}, "zero_shot", None),
        ({"methods": ["dat"]}, "dat", None),
        ({"methods": ["dat", "zero_shot"]}, "zero_shot", "dat"),
        ({"data": {"prediction_columns": ["net", "big"]}}, "net", "big"),
        ({"data": {"prediction_columns": ["net"]}, "methods": ["dat"]}, "dat", "net"),
        ({"methods": ["all"], "diagnose": {"method": "jtt"}}, "jtt", None),
    ],
)
def test_no_method_is_passed_over_in_silence(options, explained, others, monkeypatch):
    warnings = []
    monkeypatch.setattr("lightning_clip.utils.console.log.warning", warnings.append)
    assert explained_method(Config(**options)) == explained
    assert [f"For {others!r}," in warning for warning in warnings] == [True] * bool(others)


def test_an_unknown_method_is_refused_with_the_nearest_name():
    config = Config(data={"prediction_columns": ["resnet"]}, diagnose={"method": "resnett"})
    with pytest.raises(UserError, match=r"diagnose\.method: 'resnett'.*'resnet'"):
        explained_method(config)


def test_a_column_is_explained_on_found_groups(make_data, edited, diagnosed):
    """It fails on cats on grass, where zero-shot's worst are dogs on sofas."""
    data = make_data({"train": 60, "test": 100}, noise=0.1)
    table = data.table
    column = table["label"].mask((table["label"] == 0) & (table["attribute"] == 1), 1)
    hidden = make_data({"train": 60, "test": 100}, attributes=(), noise=0.1)
    hidden = edited(hidden, **{PREDICTED + "net": column})
    folder, page, said = diagnosed(hidden, data={"prediction_columns": ["net"]})
    assert "The worst found group of net is 'cat/on grass'. balanced fixes it" in said
    assert said.index("predict --config") < said.index("Words that go with")
    assert page.index('id="found"') < page.index('id="fix"') < page.index('id="pca"')
    duel = json.loads((folder / "rivalry.json").read_text())
    assert duel["title"] == "The worst found group against its rival"
    assert (duel["numbers"]["own"], duel["numbers"]["rival"]) == ("cat/on grass", "dog/on grass")
    assert "errors on cat go with “on grass”" in said
    assert load_config(folder / "fix.yaml").methods == ["balanced"]


def test_a_class_is_never_called_a_group(make_data, diagnosed):
    options = {"report": {"find_groups": False, "images": False}}
    folder, page, said = diagnosed(make_data(attributes=()), **options)
    for text in (page, said, (folder / "rivalry.json").read_text()):
        assert "worst class" in text
        assert not re.findall(r"(?i)(?:worst|own|each) groups?\b", text.split("</style>")[-1])
    assert "image/jpeg" not in page


def test_one_answer_throughout_is_still_explained(make_data, diagnosed):
    data = make_data(attributes=(), noise=0.1)
    data.prompts.classes = data.prompts.classes + torch.eye(16)[2] * torch.tensor([[0], [1.2]])
    _, page, said = diagnosed(data, report={"find_groups": False})
    assert "zero_shot answers “dog” for all of the images" in page
    assert "Those of cat go with “on grass”" in said
    assert "Those of dog go with “on a sofa”" in said


def test_errors_are_ranked_on_images_that_the_method_did_not_learn_from(make_data):
    data = make_data(noise=0.8)
    assert ranked(data, words_of(data), "linear_probe").numbers["splits"] in (["val"], ["test"])


def test_the_cue_is_named_from_train_alone_even_if_no_image_breaks_the_link(make_data, edited):
    known, data = make_data(), make_data(attributes=())
    is_test = known.table["split"] == "test"
    labels = known.table["label"]
    skewed = labels.where(is_test | (labels == known.table["attribute"]), -1)
    # The classes differ in the cue far more than in themselves.
    faint = data.embeddings * (1 - 0.9 * torch.eye(16)[0])
    data = replace(data, embeddings=normalize(faint, dim=1))

    def written(data):
        return {fix.file: fix for fix in fixes(Config(), data, "zero_shot", Namer(data, Config()))}

    found = written(edited(data, label=skewed))
    assert sorted(found["fix-named.yaml"].config.task.attributes) == ["on a sofa", "on grass"]
    assert found["fix.yaml"].config.task.attributes == []
    assert found == written(edited(data, label=skewed.mask(is_test, 1 - labels)))
    assert list(written(data)) == list(written(known)) == ["fix.yaml"]


def test_a_fix_never_fits_on_the_scored_split(make_data, diagnosed):
    folder, _, said = diagnosed(make_data(), data={"evaluate": "val"})
    assert load_config(folder / "fix.yaml").settings == {"balanced": {"pool": ["train"]}}
    assert "balanced " in said


def test_a_word_that_only_goes_along_with_the_errors_is_not_offered(make_data):
    data = make_data(attributes=())
    words = Vocabulary.of(data, DiagnoseConfig()).only("Colors")
    faint = replace(words, embeddings=normalize(words.embeddings + 0.2 * torch.eye(16)[1], dim=1))
    found = ranked(data, faint)
    assert any(entry["clear"] for entry in found.numbers["classes"])
    assert "but no word describes how" in found.sentence
