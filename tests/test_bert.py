"""The encoder against transformers, and the many ways in which a model folder can differ."""

import json
import math
from pathlib import Path

import pytest
import torch
from conftest import CPU, VOCAB, make_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoTokenizer, BertForQuestionAnswering, BertModel

from bert import Attention, Layout, attend_to_all_rows, load_bert, to_hugging_face
from pghc import Reader, random_positions
from plumbing import models
from plumbing.tokenizer import load_tokenizer


@pytest.mark.parametrize("shuffled", [False, True])
def test_outputs_and_gradients_match_transformers(model, encoder, windows, shuffled):
    ours, theirs = load_bert(model).eval(), BertModel.from_pretrained(model).eval()
    b = encoder.batch(windows)
    layout, positions = Layout(b.mask), random_positions(b.mask) if shuffled else None
    mine = ours(b.ids, b.segments, layout, ours.position_vectors(layout, positions))
    output = theirs(b.ids, b.mask.long(), b.segments, positions, output_hidden_states=True)
    reference = [h[b.mask] for h in output.hidden_states[1:]]
    assert_close(mine, reference, atol=1e-4, rtol=0)
    direction = torch.randn_like(mine[0]) / 10
    for layers in mine, reference:
        (sum(layers) * direction).sum().backward()
    expected = {k: p.grad for k, p in theirs.named_parameters() if not k.startswith("pooler")}
    found = to_hugging_face({k: p.grad for k, p in ours.named_parameters()})
    assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("hc", [False, True])
def test_logits_do_not_depend_on_the_rest_of_the_batch(model, encoder, windows, hc):
    reader = Reader(load_bert(model), hc).eval()
    b = encoder.batch(windows)
    together, _ = reader(b.ids, b.segments, Layout(b.mask, b.slots))
    for row, window in zip(together, windows, strict=True):
        b = encoder.batch([window])
        alone = reader(b.ids, b.segments, Layout(b.mask))[0][0]
        assert_close(row[:, : alone.shape[1]], alone, atol=1e-5, rtol=0)


def test_dropout_is_where_transformers_has_it(tmp_path, encoder, windows, monkeypatch):
    """A dropout that only shrinks its input, by its rate, leaves the same trace in both."""
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p, *_, **__: x * (1 - p))
    rates = dict(hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.6)
    folder, b = make_model(tmp_path, layer_norm_eps=0.1, **rates), encoder.batch(windows)
    theirs = BertModel.from_pretrained(folder, attn_implementation="eager").train()
    expected = theirs(b.ids, b.mask.long(), b.segments).last_hidden_state[b.mask]
    found = load_bert(folder)(b.ids, b.segments, Layout(b.mask))[-1]
    assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("training", [True, False])
def test_the_ways_to_attend_agree(training):
    torch.manual_seed(0)
    layout = Layout(torch.arange(7) < torch.tensor([[7], [2], [5]]))
    qkv = torch.randn(14, 3 * 2 * 4, requires_grad=True)
    one = Attention(heads=2, p=0.0).train(training)(qkv, layout)
    other = attend_to_all_rows(qkv.view(14, 3, 2, 4), layout, 0.0).flatten(1)
    assert_close(*([y, torch.autograd.grad(y.square().sum(), qkv)] for y in (one, other)))


def test_attention_by_hand():
    """d = 4. The first query fits the keys by 2 ln 3 and 0, which scaled are odds of 3 to 1."""
    row = torch.zeros(2, 3, 1, 4)
    row[0, 0, 0, 0], row[0, 1, 0, 0] = 2.0, math.log(3)
    row[:, 2, 0, 0] = torch.tensor([8.0, 4.0])
    assert Attention(heads=1, p=0.0).attend(row)[:, 0, 0].tolist() == pytest.approx([7, 6])


def test_linear_layers_see_no_padding(model, encoder, windows):
    reader, b, seen = Reader(load_bert(model), hc=False), encoder.batch(windows), set()
    for module in reader.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, x, y: seen.add(x[0].shape[:-1].numel()))
    reader(b.ids, b.segments, Layout(b.mask))
    assert seen == {b.mask.sum().item()} and not b.mask.all()


def rewrite(folder, change):
    path = Path(folder, "model.safetensors")
    save_file(change({k: v.clone() for k, v in load_file(path).items()}), path)


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def test_prefixed_keys_with_gamma_and_beta(model, tmp_path):
    def old(key):
        return "bert." + key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    rewrite(make_model(tmp_path), lambda weights: {old(k): v for k, v in weights.items()})
    assert_close(load_bert(str(tmp_path)).state_dict(), load_bert(model).state_dict())


def test_missing_misshapen_and_spare_weights_are_errors(tmp_path):
    key = "encoder.layer.1.attention.self.key.bias"
    folder = make_model(tmp_path)
    edit_config(folder, num_hidden_layers=1)
    with pytest.raises(ValueError, match="no place for the weight encoder.layer.1"):
        load_bert(folder)
    rewrite(make_model(tmp_path), lambda weights: weights | {key: torch.zeros(1)})
    with pytest.raises(ValueError, match=rf"{key} has shape \(1,\)"):
        load_bert(folder)
    rewrite(folder, lambda weights: {k: v for k, v in weights.items() if k != key})
    with pytest.raises(ValueError, match=f"{key} is missing"):
        load_bert(folder)


def test_damaged_weights_and_pickles_are_refused(tmp_path):
    weights = Path(make_model(tmp_path), "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:500])
    with pytest.raises(ValueError, match="damaged"):
        load_bert(str(tmp_path))
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="no model.safetensors"):
        models.Source(str(tmp_path))


@pytest.mark.parametrize(
    "key, value",
    [
        ("model_type", "distilbert"),
        ("model_type", "roberta"),
        ("hidden_act", "relu"),
        ("position_embedding_type", "relative_key"),
        ("hidden_size", None),
        ("type_vocab_size", 1),
        ("num_attention_heads", 5),
    ],
)
def test_other_architectures_are_refused_by_name(tmp_path, key, value):
    edit_config(make_model(tmp_path), **{key: value})
    with pytest.raises(ValueError, match=value if isinstance(value, str) else key):
        load_bert(str(tmp_path))


def tokens(folder, text):
    return load_tokenizer(Path(folder), {}).encode(text, add_special_tokens=False).tokens


def test_vocab_alone_is_lower_cased_unless_it_is_cased(model, tmp_path):
    assert tokens(model, "Paris") == ["paris"]
    make_model(tmp_path, vocab=[*VOCAB, "A", "Paris"])
    assert tokens(tmp_path, "Paris") == ["Paris"]
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    assert tokens(tmp_path, "Paris") == ["paris"]


def test_tokenizer_settings_are_followed_and_exported(run, tmp_path):
    folder = make_model(tmp_path / "nordic", vocab=[*VOCAB, "ö", "##ö", "北京"])
    options = {"do_lower_case": True, "strip_accents": False, "tokenize_chinese_chars": False}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(options))
    run(model=folder, max_length=200, hc=False)
    theirs = AutoTokenizer.from_pretrained(tmp_path / "run")
    found = [
        tokens(folder, "Öl 北京"),
        tokens(tmp_path / "run", "Öl 北京"),
        theirs.tokenize("Öl 北京"),
    ]
    assert found == [["ö", "##l", "北京"]] * 3 and theirs.model_max_length == 200


def test_a_checkpoint_is_scored_in_windows_of_its_own_length(tmp_path):
    folder = make_model(tmp_path, BertForQuestionAnswering)
    (tmp_path / "tokenizer_config.json").write_text('{"model_max_length": 128}')
    assert models.load_trained(folder, CPU)[1].max_length == 128


@pytest.mark.parametrize("file", ["tokenizer_config.json", "config.json"])
def test_another_kind_of_tokenizer_is_refused_by_name(tmp_path, file):
    make_model(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_bytes())
    (tmp_path / file).write_text(json.dumps(stored | {"tokenizer_class": "BertJapaneseTokenizer"}))
    with pytest.raises(ValueError, match="BertJapaneseTokenizer"):
        models.Source(str(tmp_path)).encoder(512, False)


def test_sharded_weights(model, tmp_path):
    BertModel.from_pretrained(model).save_pretrained(tmp_path, max_shard_size="40KB")
    shards, source = sorted(tmp_path.glob("model-*")), models.Source(str(tmp_path))
    assert len(shards) > 1 and set(shards) <= set(source.files().values())
    assert_close(source.reader(hc=False).bert.state_dict(), load_bert(model).state_dict())
    shards[1].unlink()
    with pytest.raises(ValueError, match=shards[1].name):
        models.Source(str(tmp_path))


def test_a_cased_run_stays_cased(run, tmp_path):
    run(model=make_model(tmp_path / "cased", vocab=[*VOCAB, "A", "Paris"]))
    assert tokens(tmp_path / "run", "Paris") == ["Paris"]


def test_stored_truncation_and_padding_are_switched_off(model, tmp_path):
    tokenizer = load_tokenizer(Path(model), {})
    tokenizer.enable_truncation(128)
    tokenizer.enable_padding(length=128)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    encoder = models.Source(make_model(tmp_path)).encoder(512, context_first=False)
    assert [len(text.ids) for text in encoder.tokenize(["paris " * 300, "paris"])] == [300, 1]


def test_a_trained_head_is_used_and_an_absent_one_is_an_error(model, qa_model):
    head = BertForQuestionAnswering.from_pretrained(qa_model).qa_outputs.state_dict()
    assert_close(models.load_trained(qa_model, CPU)[0].qa_outputs.state_dict(), head)
    assert_close(models.Source(qa_model).reader(hc=False).qa_outputs.state_dict(), head)
    with pytest.raises(ValueError, match="no trained span head"):
        models.load_trained(model, CPU)


@pytest.mark.parametrize("training, rate", [(True, 0.3), (False, 0.0)])
def test_on_a_gpu_too_attention_drops_out_in_training_only(monkeypatch, training, rate):
    seen = []
    monkeypatch.setattr("bert.attend_to_all_rows", lambda qkv, _, p: seen.append(p) or qkv)
    Attention(heads=1, p=0.3).train(training)(torch.empty(2, 6, device="meta"), None)
    assert seen == [rate]
