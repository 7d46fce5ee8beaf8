"""Checkpoints of each family with a few random weights, as the transformers library saves them."""

import json

import pytest
import tokenizers

WORDS = "the a of my is card money lost stolen pay bank rain sun cold weather song play music photo . : , text class"
WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *WORDS.split()]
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


def write_tokenizer(folder, marked=True):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(WORDS[:4])
    if marked:
        marks = [("[CLS]", 0), ("[SEP]", 2)]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=marks)
    tokenizer.save(str(folder / "tokenizer.json"))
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
