"""Checkpoints of each family with a few random weights, as the transformers library saves them."""

import json

import numpy as np
import pytest
import safetensors.numpy
import tokenizers

WORDS = "the a of my is card money lost stolen pay bank rain sun cold weather song play music photo . : , text class"
WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *WORDS.split(), "classes", "\n"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}
TEXT = {"vocab_size": len(WORDS), "pad_token_id": 1, "max_position_embeddings": 200, **SIZES}
PICTURES = {"image_size": 16, "patch_size": 4, **SIZES}
SLOWED = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SLOWED["original_max_position_embeddings"] = 100
GPT2 = {"vocab_size": len(WORDS), "n_embd": 16, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 2}
# The class in transformers, and its configuration.
FAMILIES = {
    "bert": ("BertForMaskedLM", TEXT),
    "roberta": ("RobertaModel", TEXT),
    "xlm-roberta": ("XLMRobertaForMaskedLM", TEXT),
    "distilbert": ("DistilBertModel", {**TEXT, "hidden_dim": 24}),
    "mpnet": ("MPNetModel", TEXT),
    "gpt2": ("GPT2LMHeadModel", GPT2),
    "llama": ("LlamaForCausalLM", {**TEXT, "num_key_value_heads": 2}),
    "llama 3": ("LlamaForCausalLM", {**TEXT, "tie_word_embeddings": True, "rope_parameters": SLOWED}),
    "vit": ("ViTForImageClassification", PICTURES),
    "dinov2": ("Dinov2Model", PICTURES),
    "siglip": ("SiglipModel", {"vision_config": PICTURES, "text_config": {**TEXT, "max_position_embeddings": 12}}),
}


def tiny_tokenizer(marked):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\w+|[^\w ]"), "removed", invert=True)
    tokenizer.add_special_tokens(WORDS[:4])
    if marked:
        marks = [("[CLS]", 0), ("[SEP]", 2)]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=marks)
    return tokenizer


def write_tokenizer(folder, marked=True):
    tiny_tokenizer(marked).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "[PAD]"}))


def write_checkpoint(family, folder):
    """Returns the PyTorch model."""
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    name, config = FAMILIES[family]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**config)).eval().requires_grad_(False)
    for weight in model.parameters():  # or else biases would be 0 and scales 1, which hides mistakes
        weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    processor = {"size": {"height": 16, "width": 16}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    write_tokenizer(folder, marked="LMHead" not in name and "Causal" not in name)
    return model


def write_bag_of_words(folder):
    """A BERT whose one layer does little, so that texts are alike if they share words. It needs no PyTorch."""
    random, width = np.random.default_rng(0), 32
    config = {"model_type": "bert", "hidden_act": "gelu", "layer_norm_eps": 1e-6, **SIZES}
    config |= {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    arrays = {"embeddings.word_embeddings.weight": random.normal(size=(len(WORDS), width))}
    arrays["embeddings.position_embeddings.weight"] = 0.1 * random.normal(size=(40, width))
    arrays["embeddings.token_type_embeddings.weight"] = np.zeros((1, width))
    layers = [f"attention.self.{name}" for name in ("query", "key", "value")]
    for name in (*layers, "attention.output.dense", "intermediate.dense", "output.dense"):
        arrays[f"encoder.layer.0.{name}.weight"] = 0.03 * random.normal(size=(width, width))
    for name in ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"):
        arrays[f"{name}.LayerNorm.weight"] = np.ones(width)
    arrays |= {name.replace("weight", "bias"): np.zeros(width) for name in arrays if "_embeddings" not in name}
    safetensors.numpy.save_file({name: a.astype("f") for name, a in arrays.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder
