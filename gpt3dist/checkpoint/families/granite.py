"""Granite: LLaMA with multipliers on the embeddings, scores, sublayer outputs and logits."""

from gpt3dist.checkpoint.families import Fields, Key, Settings, llama


def _read(settings: Settings, _: Fields) -> Fields:
    for name in ("attention_multiplier", "logits_scaling"):
        if type(settings[name]) not in (int, float) or not 0 < settings[name] < 1e6:
            raise ValueError(f"{name} must be a positive number, not {settings[name]!r}")
    return {
        "attention_scale": settings["attention_multiplier"],
        "logit_multiplier": 1 / settings["logits_scaling"],
    }


FAMILY = llama.FAMILY.extended(
    architecture="GraniteForCausalLM",
    keys={name: Key(name, 1.0) for name in ("embedding_multiplier", "residual_multiplier")},
    defaults={"attention_multiplier": 1.0, "logits_scaling": 1.0},
    read=_read,
    write=lambda config: {
        "attention_multiplier": config.score_scale(0),
        "logits_scaling": 1 / config.logit_multiplier,
    },
)
