import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.builders import tiny_timm
from tests.rotation.cases import language_model, protected
from warpedit import WarpeditError, rotation_summary, sample_inputs


def texts(*args, **kwargs):
    return torch.cat([batch["input_ids"] for batch in sample_inputs(*args, **kwargs)])


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@torch.no_grad()
def test_samples_follow_the_model_whatever_its_generation_config(kind):
    model = language_model(kind)
    model.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(model.lm_head.weight))
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=3.0)
    drawn = texts(model, 1000, 6)
    assert drawn.shape == (1000, 6)
    assert not drawn[:, 0].any()
    # Under the distribution that drew them, tokens are as surprising as its entropy says, at every position.
    logs = model(drawn).logits[:, :-1].log_softmax(-1)
    surprise, entropy = -logs.gather(2, drawn[:, 1:, None])[..., 0], -(logs.exp() * logs).sum(-1)
    assert_close(surprise.mean(0), entropy.mean(0), rtol=0, atol=0.12)
    assert 0.5 < entropy.mean() < 3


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
