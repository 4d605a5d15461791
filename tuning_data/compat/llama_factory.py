"""The data keys of LLaMA-Factory's and LLamaTuner's YAML, or their registry alone."""

from typing import Any

from tuning_data.compat.draft import OTHER_DATA, OWN_PACKING, OWN_SPLIT, OWN_TRUNCATION, Draft, spread
from tuning_data.compat.keys import NUMBER, Keys, carry, items
from tuning_data.compat.registry import SOURCE_KEYS, registry_entry, registry_file
from tuning_data.config.recipe import read_keys
from tuning_data.errors import ConfigError

NAME = "LLaMA-Factory or LLamaTuner"

_STAGES = {"pt": "pt", "sft": "sft", "rm": "rm", "dpo": "dpo", "kto": "kto", "ppo": "prompt"}
_MIXES = {
    "concat": None,
    "interleave_under": "first_exhausted",
    "interleave_over": "all_exhausted",
    "interleave_once": "all_exhausted_without_replacement",
}
_OF_PROCESSOR = (
    *("image_max_pixels", "image_min_pixels", "image_do_pan_and_scan", "crop_to_patches"),
    *("video_max_pixels", "video_min_pixels", "video_fps", "video_maxlen", "use_audio_in_video", "audio_sampling_rate"),
)
_PROCESSOR_DECIDES = (
    f"{OTHER_DATA} The model's processor sizes and samples media. To change its settings, save a copy with others, "
    "and name that as `tokenizer.name_or_path`."
)
_OWN_KEYS = {
    "model_name_or_path",
    "template",
    "cutoff_len",
    "finetuning_type",
    "val_size",
    "mix_strategy",
    "max_samples",
}


def recognises(keys: dict[str, Any]) -> bool:
    # Alone, each is more likely one of ours misspelt.
    if "dataset" in keys or ("eval_dataset" in keys and "datasets" not in keys):
        return bool(keys.keys() & {*_OWN_KEYS, "dataset_dir"})
    return _is_registry(keys) or ("datasets" not in keys and "tokenized_path" in keys and bool(keys.keys() & _OWN_KEYS))


def _is_registry(keys: dict[str, Any]) -> bool:
    return bool(keys) and all(isinstance(entry, dict) and entry.keys() & SOURCE_KEYS for entry in keys.values())


def translate_data(theirs: Keys, draft: Draft) -> None:
    if _is_registry(registry := theirs.unread()):
        draft.data["datasets"] = [registry_entry(registry, name, str(draft.folder), "sft") for name in registry]
        draft.notes.append(
            "This file is a dataset registry and not a training config, so every entry is listed. Keep those that "
            "you train on."
        )
        theirs.drop(*registry)
        return
    data = draft.data
    data["stage"] = theirs.choose("stage", _STAGES, "sft")
    is_tuner = _datasets(theirs, draft) or bool(theirs.unread().keys() & {"eval_dataset_size", "image_dir"})
    data["max_length"] = theirs.take("cutoff_len", int, 1024 if is_tuner else 2048)
    carry(
        theirs,
        data,
        streaming="streaming",
        buffer_size="buffer_size",
        tokenized_path="tokenized_path",
        default_system="default_system",
    )
    carry(
        theirs,
        data,
        preprocessing_num_workers="num_workers",
        media_dir="media_dir",
        image_dir="media_dir",
        packing="packing",
    )
    if theirs.take("neat_packing", bool):
        data["packing"] = True
    trains_prompt, masks_history = theirs.take("train_on_prompt", bool), theirs.take("mask_history", bool)
    if trains_prompt and masks_history:
        theirs.refuse("mask_history", "It contradicts `train_on_prompt`.")
    data["train_on"] = "all" if trains_prompt else "last" if masks_history else None
    data["chat_template_kwargs"] = {}
    carry(
        theirs, data["chat_template_kwargs"], enable_thinking="enable_thinking", preserve_thinking="preserve_thinking"
    )
    theirs.only(tool_format=None, ignore_pad_token_for_loss=True, split_special_tokens=False)
    for key in ("add_tokens", "add_special_tokens", "new_special_tokens"):
        draft.add_tokens(items(theirs.take(key, (str, list), [])))
    theirs.drop("resize_vocab")  # the embeddings grow wherever they must
    theirs.drop("overwrite_cache", "preprocessing_batch_size", "data_shared_file_system")
    _mix_and_split(theirs, draft)
    if data.get("packing") or data.get("streaming"):  # neither keeps the order
        draft.note_keys(theirs, ["disable_shuffling"], OTHER_DATA)
    elif theirs.take("disable_shuffling", bool):
        draft.training["train_sampling_strategy"] = "sequential"
    draft.note_keys(theirs, ["new_special_tokens_config"], OTHER_DATA)
    draft.note_keys(theirs, _OF_PROCESSOR, _PROCESSOR_DECIDES)

    if template := theirs.take("template", str):
        data["chat_template"] = draft.template_named(template, f"`template: {template}`")
    if data["stage"] == "pt":
        draft.notes.append("No token of a document is dropped, and documents in a row do not attend to each other.")
    else:
        draft.notes += [OWN_TRUNCATION, *([OWN_PACKING] if data.get("packing") else [])]


def _datasets(theirs: Keys, draft: Draft) -> bool:
    """Whether the registry is LLamaTuner's."""
    folder = theirs.take("dataset_dir", (str, dict), "data")
    names = {
        ours: items(theirs.take(key, (str, list), []))
        for key, ours in (("dataset", "datasets"), ("eval_dataset", "eval_datasets"))
    }
    everything, file = names["datasets"] + names["eval_datasets"], None
    if isinstance(folder, dict):
        registry, folder = folder, "."
    elif folder == "ONLINE" or not everything:
        registry = {name: {"hf_hub_url": name} for name in everything}
    else:
        try:
            registry = read_keys(file := registry_file(folder))
        except ConfigError:
            if not theirs.peek("tokenized_path"):
                raise
            registry, names = {}, {}
            draft.notes.append("The dataset registry was not found, so only `tokenized_path` is read.")
    limit = theirs.take("max_samples", int)
    tokens = {"huggingface": theirs.take("hf_hub_token", str), "modelscope": theirs.take("ms_hub_token", str)}
    for key, own in names.items():
        entries = draft.data[key] = [registry_entry(registry, name, folder, draft.data["stage"]) for name in own]
        for entry in entries:
            entry["token"] = tokens.get(entry.get("hub", ""))
            if key == "eval_datasets" and entry["name"] in names["datasets"]:
                entry["name"] += "_eval"
            if limit and "num_samples" in entry:  # theirs draws first, and then takes the first rows
                entry["num_samples"] = (
                    min(limit, int(entry["num_samples"]))
                    if str(entry["num_samples"]).isdecimal()
                    else entry["num_samples"]
                )
            else:
                entry["max_samples"] = limit
    draft.data["media_dir"] = folder if file and not folder.startswith("REMOTE:") else None
    return file is not None and file.suffix != ".json"


def _mix_and_split(theirs: Keys, draft: Draft) -> None:
    data, entries = draft.data, draft.data.get("datasets", [])
    stop = theirs.choose("mix_strategy", _MIXES)
    weights = items(theirs.take("interleave_probs", (str, list, *NUMBER), []))
    if weights and (not stop or len(weights) != len(entries)):
        theirs.refuse("interleave_probs", "It needs an interleaving `mix_strategy`, and one number for each dataset.")
    if stop:
        data |= {"mix": "interleave", "stop": stop}
    for entry, weight in zip(entries, weights):
        entry["weight"] = float(weight) if weight.replace(".", "", 1).isdecimal() else weight
    if size := theirs.take("val_size", NUMBER) or theirs.take("eval_dataset_size", NUMBER):
        spread(size, entries)
        draft.notes.append(OWN_SPLIT)
    is_apart = theirs.take("eval_on_each_dataset", bool)
    if not is_apart and len(data.get("eval_datasets", ())) + len(entries) * bool(size) > 1:
        data["merge_eval"] = True
