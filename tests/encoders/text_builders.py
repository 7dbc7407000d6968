"""Tiny models of text with a tokenizer made on the spot, and sentences about a few topics."""

import random

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

TOPICS = {
    "refund": "refund money back return charged twice",
    "card": "card lost stolen pin blocked wallet",
    "transfer": "transfer send account abroad payment bank",
    "weather": "weather rain sunny cold wind tomorrow",
    "food": "food pizza hungry dinner soup order",
    "music": "music song play loud album band",
}
COMMON = "i my the a is please where thanks to of query : ? ! ,"
SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
WORDS = [*SPECIAL.values(), *COMMON.split(), *" ".join(TOPICS.values()).split()]
MAX_LENGTH = 48


def sentence(name, index=0):
    dice = random.Random(f"{name} {index}")
    return " ".join([dice.choice(COMMON.split()[:8]), *dice.choices(TOPICS[name].split(), k=4 + index % 4)])


def sentences(names, count=5, first=0):
    return {name: [sentence(name, index) for index in range(first, first + count)] for name in names}


def tiny_tokenizer():
    """One token a word. It states no length limit."""
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL)


def tiny_text_model(name="BertModel", **settings):
    torch.manual_seed(0)
    architecture = getattr(transformers, name)
    config = architecture.config_class(vocab_size=len(WORDS), pad_token_id=0, bos_token_id=2, eos_token_id=3)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config.update(
        sizes | {"hidden_dim": 32, "max_position_embeddings": MAX_LENGTH, "initializer_range": 0.1} | settings
    )
    model = architecture(config).eval()
    model.get_input_embeddings().weight.data.normal_()  # so that words matter more than positions
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def tiny_encoder(folder):
    return saved(tiny_text_model(), folder)


def tiny_sequence_classifier(folder, name="DistilBertForSequenceClassification"):
    return saved(tiny_text_model(name, id2label={0: "negative", 1: "positive"}, label2id=None), folder)


def tiny_sentence_model(folder, pooling="mean", dense=False, prompt="", include_prompt=True):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    stages = [modules.Transformer(str(tiny_encoder(folder))), modules.Pooling(32, pooling, include_prompt)]
    stages += [*([modules.Dense(32, 24)] if dense else []), modules.Normalize()]
    prompts = {"prompts": {"task": prompt}, "default_prompt_name": "task"} if prompt else {}
    SentenceTransformer(modules=stages, device="cpu", **prompts).save(str(folder), create_model_card=False)
    return folder
