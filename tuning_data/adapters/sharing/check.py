"""Whether sharing prefixes gives the same training, with these arguments and on this model; and if not, why."""

from collections.abc import Callable
from typing import Any

from tuning_data.adapters.miniature import miniature_of
from tuning_data.adapters.models import DENSE_ATTENTION, attention_of, set_attention, unwrapped
from tuning_data.adapters.parallelism import parallelism_of, uses_data_parallel
from tuning_data.adapters.trial import can_run, has_exact_arithmetic, outcome_of, unusual_layers, virtual_token_adapter
from tuning_data.errors import ConfigError


def refusal(reason: str) -> ConfigError:
    return ConfigError(f"Sharing prefixes would not give the same training: {reason}. Remove `share_prefixes`.")


def why_arguments_differ(args: Any) -> str | None:
    parallelism = parallelism_of(args)
    if parallelism.cp_enabled or parallelism.sp_enabled:
        return "context and sequence parallelism cut a batch apart, which would separate rows from their shared prefix"
    if args.neftune_noise_alpha:
        return "`neftune_noise_alpha` scales its noise by the sequence length, which sharing changes"
    return None


def why_model_differs(model: Any, args: Any, *, longest: int, is_trained: bool) -> str | None:
    """What a short trial cannot show, or would not explain."""
    if (inner := unwrapped(model)) is None:
        return (
            f"{type(model).__name__} is not a Transformers model, so its attention cannot be told which tokens are "
            "shared"
        )
    if uses_data_parallel(model, args):
        return (
            "with several GPUs in one process, `DataParallel` splits batches by their rows, and a shared batch is "
            "one flattened row; `accelerate launch` starts a process for each GPU instead"
        )
    if adapter := virtual_token_adapter(model):
        return f"{adapter} adds virtual tokens before each sequence, and a shared batch is one flattened sequence"
    name, config = type(inner).__name__, inner.config.get_text_config()
    if kinds := unusual_layers(inner):
        return (
            f"{name} has recurrent or other layers ({', '.join(kinds)}) that would treat a flattened batch as one "
            "document"
        )
    if is_trained and _has_auxiliary_loss(config, args):
        return (
            "the auxiliary loss of a mixture of experts would count a shared token once "
            "(`router_aux_loss_coef: 0` turns that loss off)"
        )
    if getattr(config, "attn_temperature_tuning", False):  # only from thousands of tokens on
        return (
            f"{name} scales its attention by a token's index in the flattened batch, and not by its position in its "
            "own row"
        )
    if (limit := _rescales_positions_past(config)) and longest > limit:
        return (
            f"{name} rescales all of a batch's positions once one row has over {limit:,} tokens, "
            "so a row would depend on what it is grouped with (a lower `max_length` avoids that)"
        )
    return None


def why_trial_fails(trial: Callable[[Any], str | None], model: Any, args: Any) -> str | None:
    """Half precision hides a small error, so then a small model in float32 must pass too."""
    attention, name = attention_of(model, args), f"a trial of {type(model).__name__}"
    small = f"{name}, on a small model of its config"
    dense = attention if attention in DENSE_ATTENTION else "eager"

    def small_with_the_same_kernel() -> Any:
        miniature = miniature_of(model, dense).to(args.device)
        set_attention(miniature.config, attention)
        return miniature

    if can_run(model, args):
        fault = outcome_of(trial, lambda: model, name, model, args)
    else:
        fault = outcome_of(trial, small_with_the_same_kernel, f"{small}, under {attention}", model, args)
    if fault or has_exact_arithmetic(model):
        return fault
    return outcome_of(trial, lambda: miniature_of(model, dense).float(), small, model, args)


def _has_auxiliary_loss(config: Any, args: Any) -> bool:
    """TRL's trainers add it wherever its weight is not 0. `Trainer` leaves that to the model's config."""
    weight = getattr(args, "router_aux_loss_coef", None)
    weight = getattr(config, "router_aux_loss_coef", 0) if weight is None else weight
    is_asked_for = getattr(config, "output_router_logits", None)
    return bool(weight) and is_asked_for is not None and (is_asked_for or hasattr(args, "router_aux_loss_coef"))


def _rescales_positions_past(config: Any) -> int | None:
    """Two kinds of rotary embedding choose their frequencies by the longest row of a batch."""
    settings = getattr(config, "rope_parameters", None) or {}
    for rope in (settings, *(own for own in settings.values() if isinstance(own, dict))):  # or by the kind of layer
        if rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
        if "dynamic" in str(rope.get("rope_type")):
            return config.max_position_embeddings
    return None
