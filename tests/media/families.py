"""Real processors and tiny models of several families, built from their configs."""

import copy
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor
from transformers.video_processing_utils import BaseVideoProcessor

from tests.samples import template

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
HAS_TORCHVISION = find_spec("torchvision") is not None
_CHATML = "<|im_start|>", "<|im_end|>"
_QWEN_VISION = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_AUDIO_TOWER = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
_AUDIO_TOWER |= {"num_mel_bins": 16, "max_source_positions": 200}


class Family(NamedTuple):
    processor: object
    config: object

    def model(self, attention="sdpa"):
        torch.manual_seed(0)
        config = copy.deepcopy(self.config)
        model = transformers.AutoModelForMultimodalLM.from_config(
            config, attn_implementation=attention, dtype="float32"
        )
        for weights in model.parameters():  # large weights make attention matter, and leave no projection at zero
            if weights.ndim > 1:
                torch.nn.init.normal_(weights, std=0.2)
        return model

    def saved(self, folder):
        self.model().save_pretrained(folder)
        self.processor.save_pretrained(folder)
        return str(folder)


@cache
def family(name):
    return Family(*globals()[f"_{name}"]())


def _tokenizer(*tokens, eos, **named):
    """One token for each byte. The special ones lie past a miniature's vocabulary, as they do in real models."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"[unused{number}]" for number in range(300))]
    inner = Tokenizer(models.BPE({token: at for at, token in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    inner.add_special_tokens(["<pad>", "<bos>", *tokens])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", bos_token="<bos>", eos_token=eos, extra_special_tokens=named
    )


def _text(tokenizer, **more):
    sizes = _TOWER | {"hidden_size": 32, "num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    return sizes | {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")} | more


def _llava():
    tokenizer = _tokenizer("<image>", "</s>", eos="</s>")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(images, tokenizer, chat_template=template("llava_next"), **options)
    vision = _TOWER | {"image_size": 16, "patch_size": 8}
    return processor, transformers.LlavaConfig(
        vision_config=vision, text_config=_text(tokenizer), image_token_id=processor.image_token_id
    )


def _llava_next():
    """The number of its tokens follows an image's shape."""
    (base, config), grids = _llava(), [[16, 32], [32, 16], [48, 16]]
    images = transformers.LlavaNextImageProcessorPil(
        size={"shortest_edge": 16}, crop_size=16, image_grid_pinpoints=grids
    )
    processor = transformers.LlavaNextProcessor(
        images, base.tokenizer, 8, "default", chat_template=base.chat_template, num_additional_image_tokens=1
    )
    return processor, transformers.LlavaNextConfig(
        vision_config=config.vision_config,
        text_config=config.text_config,
        image_token_index=config.image_token_id,
        image_grid_pinpoints=grids,
    )


def _idefics3():
    """SmolVLM's architecture, which cuts an image into tiles."""
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    marks = "<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>", "<|im_start|>"
    tokenizer = _tokenizer(*marks, *tiles, eos="<end_of_utterance>")
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template("smolvlm"))
    return processor, transformers.Idefics3Config(
        vision_config=_TOWER | {"image_size": 16, "patch_size": 4},
        text_config=_text(tokenizer),
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )


def _gemma3():
    """Its image tokens attend both ways."""
    marks = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer = _tokenizer("<start_of_turn>", "<end_of_turn>", eos="<end_of_turn>", **marks)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(images, tokenizer, chat_template=template("gemma3"), image_seq_length=4)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 32, "head_dim": 16}
    return processor, transformers.Gemma3Config(
        vision_config=_TOWER | {"image_size": 16, "patch_size": 4},
        text_config=_text(tokenizer, **layers),
        mm_tokens_per_image=4,
        **{f"{name}_index": getattr(tokenizer, f"{name}_id") for name in marks},
    )


def _mistral3():
    """Pixtral's processor ends each row of an image with a token, so its text follows the image's shape."""
    tokenizer = _tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]", *_CHATML, eos="<|im_end|>")
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": 32}, patch_size=4)
    source = template("qwen2_5_vl").replace("<|vision_start|><|image_pad|><|vision_end|>", "[IMG]")
    processor = transformers.PixtralProcessor(images, tokenizer, 4, spatial_merge_size=2, chat_template=source)
    return processor, transformers.Mistral3Config(
        vision_config=_TOWER | {"model_type": "pixtral", "image_size": 32, "patch_size": 4, "head_dim": 8},
        text_config=_text(tokenizer, model_type="mistral", head_dim=16),
        image_token_index=processor.image_token_id,
    )


class _InPlainTorch(BaseVideoProcessor):
    """Torchvision does not load beside the CPU build of torch. A video processor needs it for these three steps."""

    def convert_to_rgb(self, video):
        return video

    def resize(self, image, size, **_):
        return torch.nn.functional.interpolate(image, (image.shape[2], size.height, size.width))

    def normalize(self, image, mean, std, **_):
        return (image - torch.as_tensor(mean)[:, None, None]) / torch.as_tensor(std)[:, None, None]


class _VideoProcessor(Qwen3VLVideoProcessor, _InPlainTorch):
    pass


class _TakesAnyParts:
    def check_argument_for_proper_class(self, name, part):
        return type(part)


class _Qwen2VL(_TakesAnyParts, transformers.Qwen2VLProcessor):
    pass


class _Qwen2_5_VL(_TakesAnyParts, transformers.Qwen2_5_VLProcessor):
    pass


class _Qwen3VL(_TakesAnyParts, transformers.Qwen3VLProcessor):
    pass


class _Qwen2_5Omni(_TakesAnyParts, transformers.Qwen2_5OmniProcessor):
    pass


def _qwen_vl(processor_class, video_class, source):
    """With torchvision, these are the family's own classes."""
    processor_class = processor_class.__bases__[1] if HAS_TORCHVISION else processor_class
    video_class = getattr(transformers, video_class) if HAS_TORCHVISION else _VideoProcessor
    tokenizer = _tokenizer(*_CHATML, *_QWEN_VISION, eos="<|im_end|>")
    sizes = {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": 32 * 32}}
    sampling = {"do_sample_frames": True, "fps": 2, "min_frames": 2, "cap_pixels_per_frame": False}
    parts = transformers.Qwen2VLImageProcessorPil(**sizes), tokenizer, video_class(**sizes, **sampling)
    processor = processor_class(*parts, chat_template=template(source))
    ids = map(tokenizer.convert_tokens_to_ids, _QWEN_VISION)
    keys = dict(zip((f"{name}_token_id" for name in ("vision_start", "vision_end", "image", "video")), ids))
    rotation = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    return processor, keys | {"text_config": _text(tokenizer, rope_parameters=rotation, head_dim=16)}


_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 4}


def _qwen2_vl():
    processor, keys = _qwen_vl(_Qwen2VL, "Qwen2VLVideoProcessor", "qwen2_5_vl")
    vision = {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
    return processor, transformers.Qwen2VLConfig(vision_config=vision, **keys)


def _qwen2_5_vl():
    processor, keys = _qwen_vl(_Qwen2_5_VL, "Qwen2VLVideoProcessor", "qwen2_5_vl")
    vision = _QWEN_TOWER | {"out_hidden_size": 32, "window_size": 16, "fullatt_block_indexes": [1]}
    return processor, transformers.Qwen2_5_VLConfig(vision_config=vision, **keys)


def _qwen3_vl():
    processor, keys = _qwen_vl(_Qwen3VL, "Qwen3VLVideoProcessor", "qwen3_vl")
    vision = _QWEN_TOWER | {"out_hidden_size": 32, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    return processor, transformers.Qwen3VLConfig(vision_config=vision, **keys)


def _qwen3_5():
    """Its recurrent layers carry state from one document to the next, unless they run on a GPU's kernels."""
    processor, keys = _qwen_vl(_Qwen3VL, "Qwen3VLVideoProcessor", "qwen3_vl")
    recurrent = {f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
    keys["text_config"] |= recurrent | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
    return processor, transformers.Qwen3_5Config(vision_config=_QWEN_TOWER | {"out_hidden_size": 32}, **keys)


def _qwen2_5_omni():
    """It takes all three media. The config is that of the whole model, which also speaks."""
    sounds = {"audio_token": "<|AUDIO|>", "audio_bos_token": "<|audio_bos|>", "audio_eos_token": "<|audio_eos|>"}
    names = "vision_bos_token", "vision_eos_token", "image_token", "video_token"
    tokenizer = _tokenizer(*_CHATML, eos="<|im_end|>", **sounds, **dict(zip(names, _QWEN_VISION)))
    of_vision, keys = _qwen_vl(_Qwen2VL, "Qwen2VLVideoProcessor", "qwen2_5_vl")
    sound = "{% elif content['type'] == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|>{% elif 'text' in content %}"
    processor = (_Qwen2_5Omni.__bases__[1] if HAS_TORCHVISION else _Qwen2_5Omni)(
        of_vision.image_processor,
        of_vision.video_processor,
        transformers.WhisperFeatureExtractor(16, chunk_length=4),
        tokenizer,
        chat_template=of_vision.chat_template.replace("{% elif 'text' in content %}", sound),
    )
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in (*sounds.items(), *zip(names, _QWEN_VISION))}
    thinker = {
        "text_config": _text(tokenizer, rope_parameters=keys["text_config"]["rope_parameters"], head_dim=16),
        "vision_config": _QWEN_TOWER | {"out_hidden_size": 32, "window_size": 16, "fullatt_block_indexes": [1]},
        "audio_config": _AUDIO_TOWER | {"output_dim": 32},
        **{f"{kind}_token_index": ids[f"{kind}_token"] for kind in ("audio", "image", "video")},
        **{f"{kind}_start_token_id": ids[f"{kind}_bos_token"] for kind in ("audio", "vision")},
    }
    return processor, transformers.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False)


def _qwen2_audio():
    tokenizer = _tokenizer(*_CHATML, "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>", eos="<|im_end|>")
    processor = transformers.Qwen2AudioProcessor(transformers.WhisperFeatureExtractor(16, chunk_length=4), tokenizer)
    return processor, transformers.Qwen2AudioConfig(
        audio_config=_AUDIO_TOWER,
        text_config=_text(tokenizer),
        audio_token_index=processor.audio_token_id,
    )
