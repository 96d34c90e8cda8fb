import gzip
import io
import json
import math
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_clip.studies.coverage import command, corpus
from lightning_clip.studies.coverage import corpus as term_counts
from lightning_clip.studies.coverage.measures import card_measure, task_terms
from lightning_clip.utils.errors import UserError

CAPTIONS = ["A Herring-gull, and a gull.", "", "seagull gulls herring", "gull", "Éider_gull é"]
TERMS, COUNTS = ["gull", "herring gull", "éider", "tern"], [4, 1, 1, 0]
TASK = {
    "classes": ["landbird", "waterbird"],
    "subclasses": {"landbird": ["House Wren", "Rock Wren", "Jay"], "waterbird": ["Ivory_Gull"]},
}


def count(location, field=None):
    batches = corpus.read_captions(corpus.corpus_files(location), field)
    return term_counts.count_terms(TERMS, batches)


def write_shard(path, suffix="txt"):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for number, caption in enumerate(CAPTIONS):
            content = (caption if suffix == "txt" else json.dumps({"alt": caption})).encode()
            member = tarfile.TarInfo(f"{number}.{suffix}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("abAÉé1 -_\n", max_size=12), max_size=8), st.sampled_from([0, 10**6]))
def test_counts_match_a_naive_count(captions, max_pattern):
    terms = ["a", "ab", "é", "a b", "a a", "b1", "É-a"]

    def words(text):
        return "".join(c if c.isalnum() else " " for c in text.lower()).split()

    want = [
        sum(
            words(caption)[start : start + len(words(term))] == words(term)
            for caption in captions
            for start in range(len(caption))
        )
        for term in terms
    ]
    batches = [pa.array(part, pa.string()) for part in (captions[:3], captions[3:])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(term_counts, "_MAX_PATTERN", max_pattern)
        assert term_counts.count_terms(terms, batches) == (want, len(captions))


@pytest.mark.parametrize("block", [1, 7, 1000])
def test_every_format_gives_the_same_counts_in_any_batches(tmp_path, monkeypatch, block):
    monkeypatch.setattr(corpus, "BLOCK", block)
    monkeypatch.setattr(corpus, "ROWS", block)
    text = "\r\n".join(CAPTIONS).encode("utf-8-sig")
    (tmp_path / "a.txt").write_bytes(text)
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(text))
    pq.write_table(pa.table({"TEXT": [*CAPTIONS, None]}), tmp_path / "c.parquet")
    pq.write_table(pa.table({"caption": [CAPTIONS, None]}), tmp_path / "d.parquet")
    write_shard(tmp_path / "e.tar")
    write_shard(tmp_path / "f.tar.gz")
    for path in list(tmp_path.iterdir()):
        assert count(path) == (COUNTS, 4), path.name
    assert count(write_shard(tmp_path / "g.tar", "json"), "alt") == (COUNTS, 4)
    assert count(tmp_path / "{c,d}.parquet") == ([2 * n for n in COUNTS], 8)
    with pytest.raises(UserError, match="may repeat each other's"):
        count(tmp_path)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.csv", b"url,caption", "known format"),
        ("a.txt", "gull".encode("utf-16"), "UTF-16"),
        ("a.txt", b"x" * 300, "line of over"),
        ("a.txt.gz", gzip.compress(b"gull\n" * 50, mtime=0)[:-9], "Cannot read"),
        ("a.parquet", b"PAR1", "Cannot read"),
    ],
)
def test_a_bad_corpus_is_named(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(corpus, "BLOCK", 100)
    monkeypatch.setattr(corpus, "MAX_CAPTION", 100)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as error:
        count(tmp_path / name)
    assert name in str(error.value)


def test_a_cut_shard_or_a_wrong_field_is_no_silent_undercount(tmp_path):
    shard = write_shard(tmp_path / "a.tar")
    with pytest.raises(UserError, match="no sample has a JSON field 'alt'"):
        count(shard, "alt")
    shard.write_bytes(shard.read_bytes()[:1024])
    with pytest.raises(UserError, match="cut short"):
        count(shard)
    pq.write_table(pa.table({"captions": CAPTIONS}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="Did you mean 'captions'"):
        count(tmp_path / "a.parquet")


def test_waterbirds_has_the_papers_72_terms(configure):
    config = configure("waterbirds.yaml")
    kinds = list(task_terms(config.task, config.coverage).kinds.values())
    assert (kinds.count("class"), kinds.count("subclass")) == (2, 70)


@pytest.mark.parametrize("content", ["[1]", '{"a": -1}', '{"a": "many"}', "{}", "{"])
def test_a_bad_card_is_one_message(tmp_path, content):
    (tmp_path / "card.json").write_text(content)
    with pytest.raises(UserError, match="not a data card"):
        card_measure(["a"], tmp_path / "card.json")


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    from tokenizers import Tokenizer, models
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("model")
    letters = {letter: index for index, letter in enumerate("abcdefghijklmnopqrstuvwxyzT ")}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(letters, [])))
    torch.manual_seed(0)
    shape = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 40, "initializer_range": 0.5}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(letters), **shape)).eval()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)

    @torch.no_grad()
    def log_probability(prefix, term):
        text = [letters[letter] for letter in f"{prefix} {term}"]
        return sum(
            float(model(torch.tensor([text[:end]])).logits[0, -1].log_softmax(0)[text[end]])
            for end in range(len(prefix), len(text))
        )

    return str(folder), log_probability


def test_batched_log_probabilities_match_one_token_at_a_time(tiny_model):
    from lightning_clip.models.language import LanguageModel

    folder, log_probability = tiny_model
    model, terms = LanguageModel(folder), ["a", "herring gull", "jay"]
    want = [log_probability("this is", term) for term in terms]
    assert model.log_probabilities("this is ", terms, 2) == pytest.approx(want, abs=1e-4)
    with pytest.raises(UserError, match="40 tokens at most"):
        model.log_probabilities("a" * 40, terms, 2)


def test_a_masked_model_is_refused(tmp_path):
    from lightning_clip.models.language import LanguageModel

    config = {"model_type": "bert", "architectures": ["BertForMaskedLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="not a causal language model"):
        LanguageModel(str(tmp_path))


def test_the_command_points_out_rare_class_names(tmp_path, configure, tiny_model, capsys):
    (tmp_path / "c.txt").write_text("wren\n" * 30 + "jay\n" * 10 + "gull landbird waterbird\n")
    card = {"Wren": 3, "wren": 1, "jay": 2, "waterbird": 1, "gull": 1, "the": 2}
    (tmp_path / "card.json").write_text(json.dumps(card))
    sources = {"corpus": tmp_path / "c.txt", "card": tmp_path / "card.json"}
    config = configure(task=TASK, coverage=sources | {"language_model": tiny_model[0]})
    command.run(config)
    found = json.loads((config.output_dir / "coverage" / "coverage.json").read_text())
    terms = {row["term"]: row for row in found["terms"]}
    assert set(terms) == {"landbird", "waterbird", "wren", "jay", "gull"}
    assert (terms["wren"]["corpus_count"], terms["wren"]["corpus_rank"]) == (30, 1)
    assert terms["wren"]["card_log10"] == pytest.approx(math.log10(0.4))
    assert terms["landbird"]["card_log10"] is None
    want = tiny_model[1]("This is a picture of", "jay") / math.log(10)
    assert terms["jay"]["language_model_log10"] == pytest.approx(want, abs=1e-4)
    rare = {(r["class"], r["measure"]): r["times_rarer"] for r in found["rare_classes"]}
    assert rare["landbird", "corpus"] == pytest.approx(20)
    assert rare["landbird", "card"] is None
    assert not {("waterbird", "corpus"), ("waterbird", "card")} & set(rare)
    assert "'landbird' is 20 times rarer" in capsys.readouterr().out
    assert (config.output_dir / "coverage" / "coverage.pdf").exists()


def test_no_measure_is_one_message(configure):
    with pytest.raises(UserError, match="nothing to measure"):
        command.run(configure(task=TASK, coverage={"language_model": None}))
