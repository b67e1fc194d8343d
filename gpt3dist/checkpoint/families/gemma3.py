"""The text model inside a Gemma 3 vision-language model. It is exported as gemma3_text."""

from dataclasses import replace

from gpt3dist.checkpoint.families import Settings, gemma3_text
from gpt3dist.checkpoint.naming import Naming

_TEXT = gemma3_text.FAMILY
_OUTER = ("model_type", "tie_word_embeddings", "bos_token_id", "eos_token_id")
_VISION = ("vision_tower.", "multi_modal_projector.")


def _text_settings(given: Settings) -> Settings:
    outer = {key: given[key] for key in _OUTER if given.get(key) is not None}
    return _TEXT.prepare({**(given.get("text_config") or {}), **outer})


def _nested(body: str, head: str) -> Naming:
    modules = {
        "word_embeddings": f"{body}.embed_tokens",
        "final_norm": f"{body}.norm",
        "head": head,
    }
    return replace(_TEXT.naming, modules=modules, layer_prefix=body + ".layers.{}.")


FAMILY = _TEXT.extended(
    architecture="Gemma3ForConditionalGeneration",
    naming=_nested("language_model.model", "language_model.lm_head"),
    in_memory=_nested("model.language_model", "lm_head"),
    prepare=_text_settings,
    unused=lambda name, _: name.removeprefix("model.").startswith(_VISION),
    write=lambda _: {"model_type": "gemma3_text"},
    defaults={"text_config": None},
    harmless={
        *("vision_config", "mm_tokens_per_image"),
        *(f"{token}_token_{end}" for token in ("boi", "eoi", "image") for end in ("id", "index")),
    },
    refused={"final_logit_softcapping": None},  # this class never applies it
)
