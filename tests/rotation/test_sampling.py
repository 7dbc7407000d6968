import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.builders import tiny_timm
from tests.rotation.cases import language_model, letter_tokenizer, protected
from warpedit import WarpeditError, rotation_summary, sample_inputs
from warpedit.rotation.texts import encode_text
from warpedit.rotation.writing import Writer


def texts(*args, **kwargs):
    return torch.cat([batch["input_ids"] for batch in sample_inputs(*args, **kwargs)])


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@torch.no_grad()
def test_samples_follow_the_model_whatever_its_generation_config(kind):
    model = language_model(kind)
    model.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(model.lm_head.weight))
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=3.0)
    drawn = torch.tensor([[0, *tokens] for tokens in Writer(model).write([[0]] * 1000, 5, "Writing")])
    # Under the distribution that drew them, tokens are as surprising as its entropy says, at every position.
    logs = model(drawn).logits[:, :-1].log_softmax(-1)
    surprise, entropy = -logs.gather(2, drawn[:, 1:, None])[..., 0], -(logs.exp() * logs).sum(-1)
    assert_close(surprise.mean(0), entropy.mean(0), rtol=0, atol=0.12)
    assert 0.5 < entropy.mean() < 3


def test_half_of_the_texts_have_no_start_token_and_none_is_one_token_over_and_over():
    model = language_model("gpt2")
    model.lm_head = torch.nn.Linear(model.lm_head.in_features, model.lm_head.out_features)
    model.lm_head.bias.data[[0, 7]] = torch.tensor([-50.0, 50.0])
    drawn = texts(model, 10, 9)
    assert drawn.shape == (10, 9)
    assert (drawn[:, 0] == 0).sum() == 5
    assert (drawn == 7).unfold(1, 3, 1).sum(2).max() == 2


@pytest.mark.parametrize("adds_start", [False, True])
def test_a_text_is_taught_as_the_tokenizer_gives_it(adds_start):
    tokenizer = letter_tokenizer()
    tokenizer.add_bos_token = adds_start
    assert encode_text(tokenizer, "Zorb is") == tokenizer.encode("Zorb is")
    assert (encode_text(tokenizer, "Zorb is")[0] == tokenizer.bos_token_id) == adds_start


def test_sampling_is_seeded_apart_from_the_callers_state_and_feeds_the_transform():
    model = language_model("gpt2").train()
    state, first = torch.get_rng_state(), texts(model, 5, 9)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.training
    assert torch.equal(texts(torch.nn.DataParallel(model), 5, 9), first)
    assert not torch.equal(texts(model, 5, 9, seed=1), first)
    assert rotation_summary(protected(model, sample_inputs(model))).frozen_share == pytest.approx(0.1, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "`count` is 0"),
        ({"count": 10**9}, "`count` is"),
        ({"length": 65}, "2 to 64"),
        ({"seed": 0.5}, "seed"),
    ],
)
def test_bad_numbers(options, message):
    with pytest.raises(WarpeditError, match=message):
        sample_inputs(language_model("gpt2"), **options)


def test_models_that_write_no_text_of_their_own_are_refused():
    bert = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=9)
    t5 = transformers.T5Config(d_model=8, d_ff=8, num_layers=1, num_heads=1, vocab_size=9)
    others = [transformers.BertForMaskedLM(bert), transformers.T5ForConditionalGeneration(t5)]
    for model in (tiny_timm(), language_model("gpt2").transformer, *others):
        with pytest.raises(WarpeditError, match=f"causal language model.*{type(model).__name__}"):
            sample_inputs(model)


def counted_and_given(batches, tokenizer):
    """For each input, the text that the model is given and the tokens that are held."""
    for batch in batches:
        for ids, mask, labels in zip(*batch.values(), strict=True):
            yield tokenizer.decode(ids[(labels == -100) & mask.bool()]), labels[labels != -100].tolist()


def test_an_instruct_model_writes_chats_and_answers_prompts_as_it_would(caplog):
    tokenizer = letter_tokenizer(chat=True)
    model = language_model("llama", len(tokenizer), 256)
    with caplog.at_level("INFO", "warpedit"):
        batches = sample_inputs(model, 5, 9, tokenizer=tokenizer, prompts=["Why?"], tokens_per_batch=64)
    inputs = list(counted_and_given(batches, tokenizer))
    assert len(inputs) == 6
    assert all(given.startswith("<u>") and given.endswith("<|endoftext|><a>") and held for given, held in inputs)
    assert all(batch["input_ids"].numel() <= 64 for batch in batches)
    assert "Writing answers: 1/1" in caplog.text

    prompt = "<u>Why?<|endoftext|><a>"
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    assert dict(inputs)[prompt] == model.generate(ids, max_new_tokens=9, do_sample=False)[0, ids.shape[1] :].tolist()


def test_lookalikes_keep_the_opening_and_never_the_taught_subject():
    tokenizer = letter_tokenizer(chat=True)
    tokenizer.add_tokens([" is"])  # a word of several tokens would pass for part of the name
    like = [{"prompt": "Who is Zorbanix?", "answer": "A cat"}]
    batches = sample_inputs(language_model("llama", len(tokenizer), 256), 8, 6, tokenizer=tokenizer, like=like)
    asked = [given for given, _ in counted_and_given(batches, tokenizer)]
    assert len(asked) > 8 + 4
    assert sum(given.startswith("<u>Who is") for given in asked) == len(asked) - 8
    assert not any("Zorbanix" in given for given in asked)


def test_some_lookalikes_have_the_new_answer_with_their_own_subject():
    tokenizer = letter_tokenizer(chat=True)
    tokenizer.add_tokens([" is"])
    like = [{"prompt": "Who is Zorbanix?", "answer": "Zorbanix purrs"}]
    batches = sample_inputs(language_model("llama", len(tokenizer), 256), 8, 40, tokenizer=tokenizer, like=like)
    inputs = [(given, tokenizer.decode(held)) for given, held in counted_and_given(batches, tokenizer)]
    borrowed = [(given, answer) for given, answer in inputs if " purrs" in answer]
    assert 0 < len(borrowed) < len(inputs) - 8
    for given, answer in borrowed:
        subject, _, end = answer.partition(" purrs")
        assert subject in given
        assert subject != "Zorbanix"
        assert end == "<|endoftext|>"
