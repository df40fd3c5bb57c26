"""Text encoders, decoders and encoder-decoders from transformers, each at the width of a small published model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bench.sweep.entries import VOCABULARY, Entry, mask, tokens

EAGER = {"attn_implementation": "eager"}


def _text(
    name: str,
    maker: str,
    config: Mapping[str, Any] | None = None,
    length: int | tuple[int, int] = (128, 77),
    masked: bool = True,
    vocabulary: int = VOCABULARY,
    **rest: Any,
) -> Entry:
    """Two lengths make that axis dynamic."""
    axis: int | str = length if isinstance(length, int) else "sequence"
    inputs = (tokens("input_ids", axis, high=vocabulary), *([mask("attention_mask", axis)] if masked else []))
    axes = {} if isinstance(length, int) else {"sequence": length}
    return Entry(name, "transformers", maker, inputs, axes, config or {}, **{"layers": 1, **rest})


def _translator(
    name: str, maker: str, config: Mapping[str, Any] | None = None, source: tuple[int, int] = (128, 77), **rest: Any
) -> Entry:
    inputs = (tokens("input_ids", "source"), mask("attention_mask", "source"), tokens("decoder_input_ids", "target"))
    axes = {"source": source, "target": (48, 19)}
    return Entry(name, "transformers", maker, inputs, axes, config or {}, layers=1, **rest)


def _widths(hidden: int, inner: int, heads: int, shared_heads: int | None = None, **rest: Any) -> dict[str, Any]:
    grouped = {} if shared_heads is None else {"num_key_value_heads": shared_heads}
    return {"hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads, **grouped, **rest}


def _bart_widths(hidden: int, inner: int, heads: int) -> dict[str, Any]:
    sides = {f"{side}_ffn_dim": inner for side in ("encoder", "decoder")}
    return {"d_model": hidden, "encoder_attention_heads": heads, "decoder_attention_heads": heads, **sides}


DEBERTA: dict[str, Any] = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False}

ENCODERS = (
    _text("bert", "BertForMaskedLM", layers=2, tuned=True),
    _text("albert", "AlbertModel", _widths(768, 3072, 12), layers=2, dynamo=True),
    _text("big_bird", "BigBirdModel", {"attention_type": "original_full"}, (512, 300)),
    _text("canine", "CanineModel", length=512, dynamo=True),
    _text("convbert", "ConvBertModel"),
    _text("deberta", "DebertaModel", DEBERTA),
    _text("deberta_v3", "DebertaV2Model", _widths(768, 3072, 12, position_buckets=256, **DEBERTA), (256, 150)),
    _text("distilbert", "DistilBertForQuestionAnswering", dynamo=True),
    _text("electra", "ElectraForPreTraining", EAGER, layers=2),
    _text(
        "esm",
        "EsmModel",
        _widths(480, 1920, 20, vocab_size=33, pad_token_id=1, mask_token_id=32, position_embedding_type="rotary"),
        (300, 171),
        vocabulary=32,
    ),
    _text("fnet", "FNetModel", length=512, masked=False, dynamo=True),
    _text("funnel", "FunnelModel", {"block_sizes": [1, 1], "num_decoder_layers": 1}, 128),
    _text("mobilebert", "MobileBertModel", layers=2),
    _text("modernbert", "ModernBertModel", length=(512, 203), layers=2, tuned=True),
    _text("mpnet", "MPNetModel"),
    _text("nomic_bert", "NomicBertModel", dynamo=True),
    _text("nystromformer", "NystromformerModel", length=510),
    _text("roberta", "RobertaForTokenClassification", dynamo=True),
    _text("roformer", "RoFormerModel"),
    _text("squeezebert", "SqueezeBertModel"),
    _text("xlm", "XLMModel", {"emb_dim": 1024, "n_heads": 8}),
    _text("xlnet", "XLNetModel", {"d_model": 768, "n_head": 12, "d_inner": 3072, "use_mems_eval": False}),
)

DECODERS = (
    _text("gpt2", "GPT2LMHeadModel", masked=False, layers=2, dynamo=True, tuned=True),
    _text("bloom", "BloomForCausalLM", {"hidden_size": 1024, "n_head": 16}),
    _text("codegen", "CodeGenForCausalLM", {"n_embd": 1024, "n_head": 16, "rotary_dim": 32}),
    _text("falcon", "FalconForCausalLM", {"hidden_size": 1024, "num_attention_heads": 16}),
    _text("gemma2", "Gemma2Model", _widths(2304, 9216, 8, 4, **EAGER), (64, 37)),
    _text("gemma3", "Gemma3ForCausalLM", _widths(640, 2048, 4, 1, sliding_window=512), (640, 77), dynamo=True),
    _text("gpt_bigcode", "GPTBigCodeForCausalLM", dynamo=True),
    _text(
        "gpt_neo",
        "GPTNeoForCausalLM",
        {"hidden_size": 768, "num_heads": 12, "num_layers": 2, "attention_types": [[["global", "local"], 1]]},
        (320, 77),
    ),
    _text("gpt_neox", "GPTNeoXForCausalLM", _widths(768, 3072, 12), dynamo=True),
    _text("lfm2", "Lfm2ForCausalLM", _widths(1024, 6656, 16, 8, num_hidden_layers=2, full_attn_idxs=[1]), layers=2),
    _text("llama", "LlamaForCausalLM", _widths(576, 1536, 9, 3), (256, 77), layers=2, dynamo=True),
    _text("mamba", "MambaForCausalLM", length=32, masked=False),
    _text("mamba2", "Mamba2ForCausalLM", {"hidden_size": 768, "num_heads": 24, "n_groups": 1, "chunk_size": 64}, 128),
    _text("mpt", "MptForCausalLM", {"d_model": 768, "n_heads": 12}),
    _text("olmo2", "Olmo2Model", _widths(2048, 8192, 16, 16), (64, 37)),
    _text("opt", "OPTForCausalLM", dynamo=True),
    _text("phi", "PhiModel", length=(64, 37)),
    _text("qwen2", "Qwen2ForCausalLM", _widths(896, 4864, 14, 2)),
    _text("qwen3", "Qwen3ForCausalLM", _widths(1024, 3072, 16, 8, head_dim=128), dynamo=True),
    _text("rwkv", "RwkvForCausalLM", {"hidden_size": 768}, 16, masked=False, layers=2),
    _text("xglm", "XGLMForCausalLM"),
)

ENCODER_DECODERS = (
    _translator("bart", "BartForConditionalGeneration", _bart_widths(768, 3072, 12), dynamo=True),
    _translator("blenderbot_small", "BlenderbotSmallForConditionalGeneration"),
    _translator("long_t5", "LongT5ForConditionalGeneration", source=(512, 384)),
    _translator("m2m_100", "M2M100ForConditionalGeneration"),
    _translator("marian", "MarianMTModel", _bart_widths(512, 2048, 8)),
    _translator("mt5", "MT5ForConditionalGeneration", dynamo=True),
    _translator("t5", "T5ForConditionalGeneration", tuned=True),
)

ENTRIES = (*ENCODERS, *DECODERS, *ENCODER_DECODERS)
