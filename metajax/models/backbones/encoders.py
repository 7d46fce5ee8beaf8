"""Converters for BERT and its kin, with the pooling that sentence-transformers records beside them."""

from typing import Any

from metajax.core.errors import InputError
from metajax.core.types import Tree
from metajax.models.backbones import tokens
from metajax.models.backbones.checkpoint import Checkpoint, usual_shape
from metajax.models.backbones.text import TextTransformer
from metajax.models.backbones.transformer import Shape

MODULES, POOLING, SENTENCES = "modules.json", "1_Pooling/config.json", "sentence_bert_config.json"
LIMITS = "tokenizer_config.json"
OPTIONAL = (MODULES, POOLING, SENTENCES, LIMITS)
POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first", "lasttoken": "last"}
FEED_FORWARD = {"expand": "intermediate.dense", "contract": "output.dense", "norm2": "output.LayerNorm"}


def bert(checkpoint: Checkpoint, prefix: str = "bert", first_position: int = 0) -> tuple[TextTransformer, Tree]:
    """Devlin et al. 2019. The first segment's embedding is folded into the positions."""
    if (kind := checkpoint.config.get("position_embedding_type", "absolute")) != "absolute":
        raise InputError(f"Only a BERT with absolute positions is supported, not {kind}.")
    checkpoint, shape = checkpoint.within(prefix), usual_shape(checkpoint.config, norm_first=False)
    names = {name: f"attention.self.{name}" for name in ("query", "key", "value")}
    names |= {"output": "attention.output.dense", "norm1": "attention.output.LayerNorm", **FEED_FORWARD}
    module, weights = _encoder(checkpoint, shape, checkpoint.blocks(shape, "encoder.layer", names), first_position)
    weights["positions"] = weights["positions"] + checkpoint.arrays["embeddings.token_type_embeddings.weight"][0]
    return module, weights


def roberta(checkpoint: Checkpoint) -> tuple[TextTransformer, Tree]:
    """Liu et al. 2019. Its positions are counted from after the padding's number."""
    return bert(checkpoint, "roberta", checkpoint.config["pad_token_id"] + 1)


def distilbert(checkpoint: Checkpoint) -> tuple[TextTransformer, Tree]:
    """Sanh et al. 2019."""
    checkpoint, config = checkpoint.within("distilbert"), checkpoint.config
    sizes = (config[name] for name in ("dim", "n_layers", "n_heads", "hidden_dim"))
    shape = Shape(*sizes, epsilon=1e-12, activation=config["activation"], norm_first=False).checked()  # type: ignore[misc]
    names = {name: f"attention.{name[0]}_lin" for name in ("query", "key", "value")}
    names |= {"output": "attention.out_lin", "expand": "ffn.lin1", "contract": "ffn.lin2"}
    names |= {"norm1": "sa_layer_norm", "norm2": "output_layer_norm"}
    return _encoder(checkpoint, shape, checkpoint.blocks(shape, "transformer.layer", names), 0)


def mpnet(checkpoint: Checkpoint) -> tuple[TextTransformer, Tree]:
    """Song et al. 2020. All layers share one bias by relative position."""
    checkpoint, shape = checkpoint.within("mpnet"), usual_shape(checkpoint.config, norm_first=False)
    names = {name: f"attention.attn.{name[0]}" for name in ("query", "key", "value", "output")}
    names |= {"norm1": "attention.LayerNorm", **FEED_FORWARD}
    module, weights = _encoder(checkpoint, shape, checkpoint.blocks(shape, "encoder.layer", names), 2)
    weights["distances"] = checkpoint.arrays["encoder.relative_attention_bias.weight"]
    return module.clone(distances=len(weights["distances"])), weights


def _encoder(checkpoint: Checkpoint, shape: Shape, blocks: Tree, first_position: int) -> tuple[TextTransformer, Tree]:
    files, words = checkpoint.files, checkpoint.arrays["embeddings.word_embeddings.weight"]
    positions = checkpoint.arrays["embeddings.position_embeddings.weight"][first_position:]
    sentences = files.get(SENTENCES, {})
    usual = sentences.get("max_seq_length") or files.get(LIMITS, {}).get("model_max_length", tokens.LONGEST)
    size = tokens.size_within(len(positions), min(usual, tokens.LONGEST), checkpoint.size)
    tokeniser = tokens.Tokeniser(files[tokens.FILE], size, sentences.get("do_lower_case", False))
    weights = {"words": words, "positions": positions, "norm": checkpoint.layer("embeddings.LayerNorm"), **blocks}
    return TextTransformer(tokeniser, shape, len(words), len(positions), _pooling(files)), weights


def _pooling(files: dict[str, Any]) -> Any:
    """The mean, if the checkpoint is no sentence encoder."""
    if MODULES not in files:
        return "mean"
    steps = {module["type"].rpartition(".")[2] for module in files[MODULES]}
    if others := steps - {"Transformer", "Pooling", "Normalize"}:
        raise InputError(f"A sentence encoder with a {min(others)} module is not supported.")
    prefix, settings = "pooling_mode_", files[POOLING]
    modes = [name.removeprefix(prefix) for name, on in settings.items() if name.startswith(prefix) and on]
    if (mode := str(settings.get("pooling_mode") or " and ".join(modes))) not in POOLINGS:
        raise InputError(f"Pooling by {mode} is not supported, only by the mean, the first token or the last.")
    return POOLINGS[mode]
