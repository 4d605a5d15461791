"""The keys of axolotl's YAML that are about the model and the trainer."""

from tuning_data.compat.draft import OTHER_MODEL, Draft
from tuning_data.compat.keys import NUMBER, Keys, carry, items
from tuning_data.compat.trainer_keys import carry_model_keys, carry_trainer_keys

_RENAMED = {
    "micro_batch_size": "per_device_train_batch_size",
    "eval_batch_size": "per_device_eval_batch_size",
    "num_epochs": "num_train_epochs",
    "lr_scheduler": "lr_scheduler_type",
    "optimizer": "optim",
}
_OF_DPO = {
    **{f"dpo_{name}": name for name in ("beta", "loss_type", "loss_weights", "label_smoothing", "use_weighting")},
    "rl_beta": "beta",
}
# By `rl`: the trainer, the arguments that make it that method, and their names for its other arguments.
_METHODS: dict[str | None, tuple[str | None, dict[str, str], dict[str, str]]] = {
    "dpo": (None, {}, _OF_DPO),
    "ipo": (None, {"loss_type": "ipo"}, _OF_DPO),
    "orpo": ("orpo", {}, {"rl_beta": "beta", "orpo_alpha": "beta"}),
    "simpo": ("cpo", {"loss_type": "simpo"}, {"rl_beta": "beta"}),
    "kto": (None, {}, {"rl_beta": "beta", **{f"kto_{n}": n for n in ("desirable_weight", "undesirable_weight")}}),
    "grpo": (None, {}, {}),
    "gdpo": (None, {"multi_objective_aggregation": "normalize_then_sum"}, {}),
    None: (None, {}, {}),
}
_ATTENTION_FLAGS = {
    "flex_attention": "flex_attention",
    "flash_attention": "flash_attention_2",
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
}
_THEIR_OWN_ATTENTION = "xformers", "sage", "fp8"
_OTHER_METHODS = (
    *("unfrozen_parameters", "freeze_mm_modules", "lisa_n_layers", "relora", "qat", "diffusion", "use_eaft"),
    *("reinit_weights", "loraplus_lr_ratio", "llmcompressor", "kd_trainer"),
)


def translate_training(theirs: Keys, draft: Draft) -> None:
    _model(theirs, draft)
    training = draft.training
    draft.trainer, arguments, renamed = _METHODS[theirs.take("rl", str)]
    training |= arguments
    for key in ("gradient_checkpointing", "activation_offloading"):
        if str(theirs.peek(key)).startswith(("offload", "legacy", "disk", "hidden_states")):  # ways to save memory
            theirs.put(key, True)
    if isinstance(options := theirs.peek("optim_args"), dict):
        theirs.put("optim_args", ",".join(f"{name}={value}" for name, value in options.items()))
    carry_trainer_keys(theirs, draft, **_RENAMED, **renamed)
    if draft.data["stage"] == "prompt":
        carry_trainer_keys(theirs.section("trl"), draft)
    draft.data["seed"] = training.get("seed")
    if theirs.take("group_by_length", bool):
        training.setdefault("train_sampling_strategy", "group_by_length")
    if "eval_steps" in training and draft.evaluates:
        training.setdefault("eval_strategy", "steps")
    if draft.evaluates:
        _per_epoch(theirs, draft, "eval")
    elif theirs.take("evals_per_epoch", object):
        draft.notes.append("`evals_per_epoch` has no effect without `val_set_size` or `test_datasets`.")
    _per_epoch(theirs, draft, "save")
    if "hub_model_id" in training and "push_to_hub" not in training:
        draft.notes.append(
            "`hub_model_id` alone uploads nothing. To upload as axolotl would, "
            "set `training.push_to_hub` and `training.hub_private_repo`."
        )
    draft.note_keys(theirs, _OTHER_METHODS, OTHER_MODEL)


def _model(theirs: Keys, draft: Draft) -> None:
    model = draft.model
    carry(theirs, model, base_model="model_name_or_path", lora_model_dir="adapter_name_or_path")
    carry(theirs, model, revision_of_model="model_revision", trust_remote_code="trust_remote_code")
    model |= {key: True for key in ("load_in_4bit", "load_in_8bit") if theirs.take(key, bool)}
    if theirs.choose("adapter", {"lora": True, "qlora": True, "": False}):
        model["use_peft"] = True
        carry(theirs, model, peft_use_dora="use_dora", peft_use_rslora="use_rslora")
        if theirs.take("lora_target_linear", bool):
            if others := {"embed_tokens", "lm_head"} & set(items(theirs.peek("lora_target_modules"))):
                draft.notes.append(f"LoRA is put on all linear layers, and not on {' or '.join(sorted(others))} too.")
            theirs.put("lora_target_modules", "all-linear")
    if flagged := [name for flag, name in _ATTENTION_FLAGS.items() if theirs.take(flag, bool)]:
        model["attn_implementation"] = flagged[0]
    if theirs.peek("attn_implementation") in _THEIR_OWN_ATTENTION:
        name = theirs.take("attn_implementation", str)
        draft.notes.append(f"Transformers has no `attn_implementation: {name}`, so the model's default is used.")
    carry_model_keys(theirs, draft)


def _per_epoch(theirs: Keys, draft: Draft, action: str) -> None:
    """The trainer takes a number of steps below 1 for a share of the whole run."""
    training, times = draft.training, theirs.take(f"{action}s_per_epoch", NUMBER, 0)
    if times <= 0 or f"{action}_steps" in training or training.get(f"{action}_strategy") in ("no", False, "best"):
        return
    epochs = training.setdefault("num_train_epochs", 1)  # their default, which the share depends on
    if isinstance(epochs, NUMBER) and times * epochs > 1:
        training |= {f"{action}_strategy": "steps", f"{action}_steps": 1 / (times * epochs)}
    else:
        training.setdefault(f"{action}_strategy", "epoch")
