"""The keys of LLaMA-Factory's and LLamaTuner's YAML that are about the model and the trainer."""

from typing import Any

from tuning_data.compat.draft import OTHER_MODEL, Draft
from tuning_data.compat.keys import NUMBER, Keys, carry, items
from tuning_data.compat.trainer_keys import carry_model_keys, carry_trainer_keys

# The trainer, and its arguments.
_LOSSES: dict[str, tuple[str | None, dict[str, Any]]] = {
    "sigmoid": (None, {}),
    "hinge": (None, {"loss_type": "hinge"}),
    "ipo": (None, {"loss_type": "ipo"}),
    "orpo": ("orpo", {}),
    "simpo": ("cpo", {"loss_type": "simpo", "cpo_alpha": 0.0}),
}
_ATTENTIONS = {
    "auto": None,
    "disabled": "eager",
    "sdpa": "sdpa",
    "fa2": "flash_attention_2",
    "fa3": "flash_attention_3",
}
_OTHER_METHODS = (
    *("use_galore", "use_apollo", "use_badam", "use_adam_mini", "use_muon", "use_llama_pro", "mixture_of_depths"),
    *("use_dft_loss", "use_asft_loss", "use_eaft_loss", "pissa_init", "loraplus_lr_ratio", "train_from_scratch"),
    *("freeze_vision_tower", "freeze_multi_modal_projector", "freeze_language_model"),
)


def translate_training(theirs: Keys, draft: Draft) -> None:
    _model(theirs, draft)
    if theirs.peek("do_train") is None and (theirs.peek("do_eval") or theirs.peek("do_predict")):
        theirs.put("do_train", False)
    theirs.only(predict_with_generate=False)
    carry_loss_and_trainer_keys(theirs, draft)
    draft.note_keys(theirs, _OTHER_METHODS, OTHER_MODEL)


def carry_loss_and_trainer_keys(theirs: Keys, draft: Draft, **renamed: str) -> None:
    draft.trainer, loss = theirs.choose("pref_loss", _LOSSES, "sigmoid") or _LOSSES["sigmoid"]
    draft.training |= loss
    if draft.data.get("stage") in ("dpo", "kto"):
        renamed["pref_beta"] = "beta"
    if draft.data.get("stage") == "kto":
        renamed |= {"kto_chosen_weight": "desirable_weight", "kto_rejected_weight": "undesirable_weight"}
    elif draft.data.get("stage") == "dpo":
        renamed |= {} if draft.trainer == "orpo" else {"dpo_label_smoothing": "label_smoothing"}
    if draft.trainer == "cpo":
        renamed["pref_ftx"] = "cpo_alpha"
    carry_trainer_keys(theirs, draft, **renamed)
    draft.data["seed"] = draft.training.get("seed")


def carry_adapters(theirs: Keys, draft: Draft, *, merges_all: bool = False) -> None:
    """Theirs merges these into the model first. Listed, they make `tuning-data train` say how to do that."""
    adapters = items(theirs.take("adapter_name_or_path", (str, list), []))
    draft.model["adapter_name_or_path"] = adapters if len(adapters) > 1 or merges_all else next(iter(adapters), None)


def carry_trust(theirs: Keys, draft: Draft) -> None:
    if theirs.take("trust_remote_code", bool):
        draft.model["trust_remote_code"] = draft.data["trust_remote_code"] = True


def carry_bits(theirs: Keys, draft: Draft) -> None:
    if theirs.peek("quantization_bit") in (4, 8):
        draft.model[f"load_in_{theirs.take('quantization_bit', NUMBER):.0f}bit"] = True


def lora_targets(theirs: Keys, key: str) -> str | list[str]:
    targets = items(theirs.take(key, (str, list), "all"))
    return "all-linear" if targets == ["all"] else targets


def _model(theirs: Keys, draft: Draft) -> None:
    model = draft.model
    carry(theirs, model, model_name_or_path="model_name_or_path", model_revision="model_revision")
    carry_adapters(theirs, draft, merges_all=theirs.take("create_new_adapter", bool))
    carry_trust(theirs, draft)
    if theirs.peek("finetuning_type") == "freeze":
        draft.trains_every_layer("finetuning_type: freeze")
    default = "lora" if any(model.values()) else None
    if theirs.choose("finetuning_type", {"lora": True, "full": False, "freeze": False}, default):
        rank = theirs.take("lora_rank", int, 8)
        model |= {
            "use_peft": True,
            "lora_r": rank,
            "lora_alpha": theirs.take("lora_alpha", NUMBER, 2 * rank),
            "lora_dropout": theirs.take("lora_dropout", NUMBER, 0.0),
            "lora_target_modules": lora_targets(theirs, "lora_target"),
            "lora_modules_to_save": items(theirs.take("additional_target", (str, list), [])),
        }
    carry_bits(theirs, draft)
    if str(theirs.peek("flash_attn")) in _ATTENTIONS:
        model["attn_implementation"] = theirs.choose("flash_attn", _ATTENTIONS)
    carry_model_keys(theirs, draft)
