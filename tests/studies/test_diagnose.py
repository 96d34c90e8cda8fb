import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from lightning_clip.config.studies import DiagnoseConfig
from lightning_clip.finding.vocabulary import OWN, Vocabulary, own_words
from lightning_clip.methods.registry import make_method
from lightning_clip.report import canvas
from lightning_clip.studies.diagnose import command
from lightning_clip.studies.diagnose.command import DRAW, diagnose, headline, write_findings
from lightning_clip.studies.diagnose.mistakes import error_words, rivalry
from lightning_clip.studies.diagnose.subject import Subject
from lightning_clip.utils.errors import UserError

WORDS = ["snow", "grass", "night", "sofa", "blur"]


def subject_of(data):
    return Subject(data, "test", make_method("dat", {}))


def words_of(data, words=WORDS):
    return Vocabulary.of(data, DiagnoseConfig(words=words, word_prompts=["{word}"])).only(OWN)


def findings_of(data):
    return {found.name: found for found in diagnose(subject_of(data), words_of(data))}


def first_words(numbers):
    return {entry["class"]: entry["words"][0]["word"] for entry in numbers["classes"]}


def test_the_planted_cue_comes_first_without_attributes(make_data):
    data = make_data(attributes=())
    found = error_words(data, Vocabulary.of(data, DiagnoseConfig()))
    assert first_words(found.numbers) == {"cat": "on grass", "dog": "on a sofa"}
    assert "errors on dog go with “on a sofa”" in found.sentence


def test_no_word_is_called_clear_when_errors_have_no_cue(make_data):
    unrelated = [f"word {number}" for number in range(200)]
    found = error_words(make_data(), words_of(make_data(), unrelated))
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
    numbers = error_words(data, words).numbers
    assert not any(entry["clear"] for entry in numbers["classes"])
    assert numbers["together"]["clear"]
    assert numbers["together"]["words"][0]["word"] == "grass"


def test_words_are_ranked_on_test_only_if_nothing_else_is_labelled(make_data, edited):
    data = make_data()
    is_test, labels = data.table["split"] == "test", data.table["label"]
    found = error_words(data, words_of(data))
    assert found == error_words(edited(data, label=labels ^ is_test.astype(int)), words_of(data))
    alone = error_words(edited(data, label=labels.where(is_test, -1)), words_of(data))
    assert (found.numbers["splits"], alone.numbers["splits"]) == (["train", "val"], ["test"])


def test_findings_describe_the_planted_shortcut(make_data):
    data = make_data()
    found = findings_of(data)
    rows = data.table.query("split == 'test' and label == 1 and attribute == 0").index.tolist()
    right = (data.embeddings[rows] @ data.prompts.classes.T).argmax(1).float().mean()
    assert f"dog/sofa: {right:.1%} of its 30 test images" in headline(subject_of(data))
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


def test_unlabelled_images_are_one_message(make_data, edited):
    with pytest.raises(UserError, match="needs class labels"):
        subject_of(edited(make_data(), label=-1))


@pytest.mark.parametrize("content", [None, b"\xff\xfe", b"# only a comment\n"])
def test_a_bad_word_file_is_named(tmp_path, content):
    if content:
        (tmp_path / "mine.txt").write_bytes(content)
    with pytest.raises(UserError, match=r"mine\.txt"):
        own_words(DiagnoseConfig(words_file=tmp_path / "mine.txt"))


def test_the_command_draws_62_classes_and_keeps_names_as_text(
    make_data, configure, encoding_gives, monkeypatch
):
    monkeypatch.setitem(canvas.STYLE, "savefig.dpi", 30)
    hostile = "<script>dog</script> $\\nope{$"
    classes = ["_cat", hostile, *(f"class {n}" for n in range(60))]
    asked = encoding_gives(make_data({"train": 8, "test": 6}, classes))
    config = configure(diagnose={"words": WORDS})
    command.run(config)
    folder = config.output_dir / "diagnose"
    assert asked == [{"train", "val", "test"}]
    for name in DRAW:
        assert (folder / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert json.loads((folder / f"{name}.json").read_text())["format_version"] == 1
    assert len(json.loads((folder / "mahalanobis.json").read_text())["numbers"]["groups"]) == 124
    page = (folder / "diagnose.html").read_text(encoding="utf-8")
    assert page.count('src="data:image/png') == page.count("src=") == len(DRAW)
    assert "<script" not in page
    assert "&lt;script&gt;dog" in page


def test_too_few_images_leave_out_figures(make_data, tmp_path):
    found = findings_of(make_data({"test": 1}, attributes=()))
    undrawn = [finding for finding in found.values() if not finding.numbers]
    assert [finding.name for finding in undrawn] == ["words", "rivalry", "mahalanobis"]
    write_findings(undrawn, "headline", "model", tmp_path)
    assert "<img" not in (tmp_path / "diagnose.html").read_text(encoding="utf-8")
    assert found["rivalry"].sentence.startswith("Not drawn")


def test_half_of_the_evaluated_images_shares_no_unit_with_the_rest(make_data, edited):
    data = make_data({"test": 20})
    data = edited(data, unit=np.random.default_rng(0).integers(30, size=len(data.table)))
    subject = subject_of(data)
    pooled = data.column("unit", torch.cat(subject.pool.members))
    held = torch.cat([subject.held_out(group) for group in range(4)])
    assert len(held)
    assert not torch.isin(data.column("unit", held), pooled).any()
