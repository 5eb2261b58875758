import json
import math

import gguf
import numpy as np
import pytest

from monokernel.errors import MonokernelError
from monokernel.loader.convert.conversion import OUTPUT_TYPES, convert
from monokernel.loader.gguf.quantize import quantize
from monokernel.loader.model import load_model
from tests.loader.convert.checkpoints import (
    LLAMA3_PATTERN,
    bpe_tokenizer,
    sentencepiece_tokenizer,
    tiny_checkpoint,
)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoint"


def loaded(folder, type="F32", **options):
    return load_model(convert(folder, folder.parent / "out.gguf", type), **options)


def dense(path):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3"])
def test_tensors_keep_their_values_under_llama_cpps_names(folder, architecture):
    tensors = tiny_checkpoint(folder, architecture, shards=3)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2)
    written = dense(loaded(folder).path)
    assert len(written) == len(tensors)
    for name, values in tensors.items():
        np.testing.assert_array_equal(written[names.get_name(name, (".weight", ".bias"))], values)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_llamas_rope_pairs_become_adjacent(folder, model_type):
    tensors = tiny_checkpoint(folder, model_type)
    written = dense(loaded(folder).path)
    for name in "qk":
        before = tensors[f"model.layers.1.self_attn.{name}_proj.weight"].reshape(-1, 64, 256)
        after = written[f"blk.1.attn_{name}.weight"].reshape(-1, 64, 256)
        np.testing.assert_array_equal(after[:, 0::2], before[:, :32])
        np.testing.assert_array_equal(after[:, 1::2], before[:, 32:])
    np.testing.assert_array_equal(
        written["blk.1.attn_v.weight"], tensors["model.layers.1.self_attn.v_proj.weight"]
    )


@pytest.mark.parametrize("type", [type for type in OUTPUT_TYPES if type != "MXFP4_MOE"])
def test_each_type_is_as_close_as_its_bits_allow(folder, type):
    tensors = tiny_checkpoint(folder, dtype="F32", num_hidden_layers=1)
    model = loaded(folder, type.lower())
    bits = {"Q4": 4, "Q5": 5, "Q8": 8}.get(type[:2], 16)
    assert (model.weights.layers[0].matrices["ffn_up"].type, model.weights.head.type) == (
        type,
        "Q6_K" if bits < 6 else type,
    )
    error = dense(model.path)["blk.0.ffn_up.weight"] - tensors["model.layers.0.mlp.up_proj.weight"]
    assert error.std() * 16 < 1.5 / 2**bits


def test_rows_that_fit_no_block_get_a_wider_type(folder):
    tiny_checkpoint(folder, hidden_size=96, intermediate_size=80, tie_word_embeddings=True, dtype="F16")
    weights = loaded(folder, "Q4_0").weights
    assert (
        weights.head.type,
        weights.layers[0].matrices["ffn_up"].type,
        weights.layers[0].matrices["ffn_down"].type,
    ) == (
        "Q8_0",
        "Q4_0",
        "F16",
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("spread", [0, 0.02, 300])
def test_q6_k_decodes_to_within_its_precision(spread):
    values = np.random.default_rng(0).normal(0, spread, (64, 512)).astype(np.float32)
    values[0, :16] = 0
    decoded = gguf.dequantize(quantize(values, "Q6_K"), gguf.GGMLQuantizationType.Q6_K).reshape(values.shape)
    # Uniform rounding in steps of peak / 32, where the peak of 16 normal values has an RMS of 2.1.
    assert np.sqrt(np.mean((decoded - values) ** 2)) <= spread * 2.1 / 32 / math.sqrt(12)


def test_a_tied_checkpoints_spare_head_is_dropped(folder):
    def edit(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(32, np.float32)

    tiny_checkpoint(folder, tie_word_embeddings=True, edit=edit)
    weights = loaded(folder).weights
    assert weights.head is weights.embedding


@pytest.mark.parametrize(
    ("config", "slowest", "magnitude"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 1 / 2, 1),
        (
            {"rope_scaling": {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 64}},
            1 / 8,
            1,
        ),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, 1 / 4, 1.13863),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4, "attention_factor": 1.5}}, 1 / 4, 1.5),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}, 100 ** (-31 / 32), 1),
    ],
)
def test_rope_settings_carry_over(folder, config, slowest, magnitude):
    tiny_checkpoint(folder, **config)
    found = loaded(folder).weights.config
    assert found.rope_frequencies[-1] == pytest.approx(10_000 ** (-31 / 32) * slowest)
    assert found.rope_magnitude == pytest.approx(magnitude, rel=1e-5)


@pytest.mark.parametrize(
    ("config", "context", "window"),
    [
        ({"model_type": "mistral"}, 512, 100),
        ({"model_type": "phi3"}, 512, 100),
        ({"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"]}, 100, 0),
        ({"model_type": "qwen2", "use_sliding_window": True}, 100, 0),
        ({"model_type": "qwen2"}, 512, 0),
    ],
)
def test_a_window_is_kept_if_every_layer_has_it_and_else_bounds_the_context(folder, config, context, window):
    tiny_checkpoint(folder, sliding_window=100, hidden_size=64, **config)
    found = loaded(folder).weights.config
    assert (found.context_length, found.window) == (context, window)


def test_the_tokenizer_template_and_generation_settings_carry_over(folder):
    tiny_checkpoint(folder)
    generation = {"eos_token_id": [263, 7], "temperature": 0.6, "top_k": 20, "top_p": None}
    generation["repetition_penalty"] = 1.05
    (folder / "generation_config.json").write_text(json.dumps(generation))
    (folder / "chat_template.jinja").write_text("<|im_start|>{{ messages[0].content }}<think>")
    model = loaded(folder)
    assert model.template.encode([{"role": "user", "content": " the12"}]) == [262, 258, *b"12", 264]
    assert model.end_tokens == (263, 7, 261)
    assert model.sampling_defaults == {"temperature": 0.6, "top_k": 20, "repeat_penalty": 1.05}
    assert (len(model.tokenizer), model.tokenizer.decode([299, 262, 264])) == (300, "<think>")


def test_llama_3s_pre_tokenizer_and_bos_are_recognised(folder):
    post = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<|endoftext|>"}}, {"Sequence": {}}],
    }
    tokenizer = bpe_tokenizer(LLAMA3_PATTERN) | {"post_processor": {"type": "Sequence", "processors": [post]}}
    tiny_checkpoint(folder, tokenizer=tokenizer, bos_token_id=261)
    model = loaded(folder)
    assert model.metadata.text("tokenizer.ggml.pre") == "llama-bpe"
    assert model.tokenizer.encode_prompt("12") == [261, 259]


def test_an_unknown_pre_tokenizer_is_not_guessed(folder, capsys):
    tiny_checkpoint(folder, tokenizer=bpe_tokenizer(r"\w+"))
    with pytest.raises(MonokernelError, match="--pre-tokenizer"):
        _ = loaded(folder).tokenizer
    assert "unknown pre-tokenizer" in capsys.readouterr().err
    assert loaded(folder, pre_tokenizer="gpt-2").tokenizer.encode("12") == [259]


def test_sentencepiece_scores_follow_the_merges(folder):
    definition = sentencepiece_tokenizer()
    tiny_checkpoint(folder, "mistral", tokenizer=definition)
    expected = [definition["model"]["vocab"][piece] for piece in ("<s>", "▁a", "bc", "<0x21>")]
    assert loaded(folder).tokenizer.encode_prompt("abc!") == expected


def test_a_folder_is_converted_once_and_again_when_it_or_the_result_changes(folder, capsys):
    def conversions():
        model = load_model(folder)
        assert (model.name, model.weights.layers[0].matrices["attn_q"].type) == ("checkpoint", "Q4_0")
        return capsys.readouterr().err.count("Converting")

    tiny_checkpoint(folder)
    assert [conversions(), conversions()] == [1, 0]
    load_model(folder).path.write_bytes(b"GGUF")
    assert conversions() == 1
    tiny_checkpoint(folder, num_hidden_layers=1)
    assert conversions() == 1


def add(name, value):
    return lambda tensors: tensors.update({name: np.full(256, value, np.float32)})


BAD_CHECKPOINTS = {
    "architecture 'gpt2'": {"model_type": "gpt2"},
    "already quantized": {"quantization_config": {}},
    "activation 'gelu'": {"hidden_act": "gelu"},
    "RoPE scaling.*dynamic": {"rope_scaling": {"type": "dynamic", "factor": 2}},
    "rotates 32": {"partial_rotary_factor": 0.5},
    "'long' for max_position_embeddings": {"max_position_embeddings": "long"},
    "only 260 embeddings": {"vocab_size": 260},
    "as I8": {"dtype": "I8"},
    "Unigram tokenizer": {"tokenizer": {"model": {"type": "Unigram"}}},
    "tokenizer files.*malformed": {"tokenizer": {"model": {}}},
    "lacks lm_head": {"edit": lambda tensors: tensors.pop("lm_head.weight")},
    "mlp.up_proj.bias.*ignore": {"edit": add("model.layers.0.mlp.up_proj.bias", 1)},
    "model.norm.weight that is not finite": {"edit": add("model.norm.weight", np.nan)},
}


@pytest.mark.parametrize("cause", BAD_CHECKPOINTS)
def test_a_bad_checkpoint_is_refused_and_the_old_output_is_kept(folder, cause):
    tiny_checkpoint(folder, num_hidden_layers=1, **BAD_CHECKPOINTS[cause])
    (output := folder.parent / "out.gguf").write_text("old")
    with pytest.raises(MonokernelError, match=cause):
        convert(folder, output)
    assert output.read_text() == "old"
    assert sorted(folder.parent.iterdir()) == [folder, output]


SHARD = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (SHARD, None, f"lacks {SHARD}"),
        (SHARD, lambda data: data[:-1], "incomplete"),
        (SHARD, lambda data: b"", "incomplete"),
        (SHARD, lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (SHARD, lambda data: data.replace(b"[256]", b"[255]"), "corrupt header"),
        ("model.safetensors.index.json", lambda data: data.replace(b'"model-', b'"../model-'), "own folder"),
        ("config.json", lambda data: data[:-1], "not valid JSON"),
        ("config.json", None, "lacks config.json"),
        ("tokenizer.json", None, "lacks tokenizer.json"),
    ],
)
def test_a_damaged_file_is_named(folder, name, change, cause):
    tiny_checkpoint(folder, shards=2, num_hidden_layers=1)
    path = folder / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(MonokernelError, match=cause):
        loaded(folder)


def test_bad_arguments_are_refused_and_the_source_is_never_overwritten(folder):
    tiny_checkpoint(folder, num_hidden_layers=1)
    for arguments, cause in [
        ((folder, folder / "model.safetensors"), "part of the checkpoint"),
        ((folder, folder), "not a regular file"),
        ((folder / "config.json", folder / "out.gguf"), "is a file"),
        ((folder, folder / "out.gguf", "Q4_K_M"), "llama-quantize"),
    ]:
        with pytest.raises(MonokernelError, match=cause):
            convert(*arguments)
